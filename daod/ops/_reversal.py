"""The gradient reversal layer (Ganin and Lempitsky, 2015): identity with a negated gradient."""

from typing import Any

import torch
from torch import Tensor

from daod.ops._shared import check_same_device, get_accumulation_dtype


def grad_reverse(x: Tensor, coefficient: float | Tensor = 1.0) -> Tensor:
    """Returns a view of `x` whose backward pass multiplies the gradient by `-coefficient`."""
    return grad_fork(x, coefficient)[1]


def grad_fork(x: Tensor, coefficient: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Returns two views of `x`: one for the detector, and one for a domain discriminator.

    The gradient of `x` is grad_detector - coefficient * grad_domain, computed by one kernel. A
    tensor `coefficient` is read on the device, so scheduling it needs no host sync; it is not
    differentiable. Neither view may be modified in place.
    """
    if not isinstance(coefficient, Tensor):
        coefficient = torch.full((), coefficient, dtype=get_accumulation_dtype(x), device=x.device)
    elif coefficient.numel() != 1:
        raise ValueError(f"coefficient must have one element, not shape {list(coefficient.shape)}")
    coefficient = coefficient.detach().to(x.device, get_accumulation_dtype(x)).reshape(())
    return _GradFork.apply(x, coefficient)


class _GradFork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, coefficient: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(coefficient)
        return x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        grad_detector, grad_domain = grads
        if grad_domain is None:
            return grad_detector, None
        return torch.ops.daod.reverse_gradient.default(
            grad_detector, grad_domain, *ctx.saved_tensors
        ), None


@torch.library.register_fake("daod::reverse_gradient")
def _reverse_gradient_fake(detector: Tensor | None, domain: Tensor, coefficient: Tensor) -> Tensor:
    check_same_device(detector, domain, coefficient)
    return torch.empty_like(domain if detector is None else detector)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
    reversed_grad = torch.ops.daod.reverse_gradient.default(None, grad, *ctx.saved_tensors)
    return grad if ctx.needs_input_grad[0] else None, reversed_grad, None


torch.library.register_autograd("daod::reverse_gradient", _backward, setup_context=_setup_context)
