"""In-place changes to the layers of any timm model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from daod import ops
from daod.detector.layers import Linear


class _DenseConv(nn.Conv2d):
    """An `nn.Conv2d` that `_is_dense_conv` accepts, on daod's convolution op."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride[0], int(self.padding[0]))


def _is_dense_conv(layer: nn.Module) -> bool:
    """Return whether `ops.conv2d` computes `layer`. A subclass may compute something else."""
    return (
        type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and all(y == x for y, x in (layer.kernel_size, layer.stride, layer.padding))
    )


def use_fast_layers(model: nn.Module) -> None:
    """Run the plain convolutions and linear layers on daod's ops, with the same parameters."""
    for layer in model.modules():
        if _is_dense_conv(layer):
            layer.__class__ = _DenseConv
        elif type(layer) is nn.Linear:
            layer.__class__ = Linear


def set_deterministic_mode(model: nn.Module) -> None:
    """Turn off batch statistics, dropout, stochastic depth and caches of parameter values."""
    model.eval()
    for layer in model.modules():
        if hasattr(layer, "attention_bias_cache"):  # used in eval mode, and stale after an update
            layer.training = True


def get_batch_norms(model: nn.Module) -> list[Any]:
    """Return the layers with running statistics, including timm's norms with an activation."""
    return [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]


@torch.no_grad()
def calibrate_batch_norms(model: nn.Module, run_forward: Callable[[], object]) -> None:
    """Set each batch norm's variance to the mean square of its input during `run_forward`.

    timm's random initialization relies on batch statistics. With the default running statistics,
    the activations of a deep network vanish or overflow.
    """

    def set_variance(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        mean_square = inputs[0].square().mean()
        norm.running_var.fill_(mean_square if mean_square > norm.eps else 1.0)

    handles = [norm.register_forward_pre_hook(set_variance) for norm in get_batch_norms(model)]
    if handles:
        run_forward()
    for handle in handles:
        handle.remove()


def freeze_unused_parameters(model: nn.Module, outputs: Iterable[Tensor]) -> None:
    """Freeze the parameters that `outputs` do not depend on. DistributedDataParallel needs that."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    visited: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [input_node for input_node, _ in node.next_functions]
    used_parameters = {node.variable for node in visited if hasattr(node, "variable")}
    for parameter in model.parameters():
        if parameter not in used_parameters:
            parameter.requires_grad_(False)
