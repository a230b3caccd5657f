"""The optimizer step: learning rate schedule, gradient clipping and loss scaling."""

import math
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor, nn

from daod.engine.train_module import TrainModule
from daod.utils.settings import Fraction, NonNegativeFloat, PositiveFloat, Settings


class OptimizerConfig(Settings, frozen=True, kw_only=True):
    """The [optimizer] table."""

    kind: Literal["sgd", "adamw"]
    lr: PositiveFloat
    pretrained_lr: PositiveFloat = 1.0  # the factor on `lr` for pretrained layers
    adaptation_lr: PositiveFloat = 1.0  # the factor on `lr` for domain discriminators
    weight_decay: NonNegativeFloat  # of weights, not biases
    momentum: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.9
    clip: PositiveFloat = 10.0  # the maximum gradient norm
    warmup: Fraction = 0.0  # the fraction of the steps with linear warmup
    decay: Literal["cosine", "step", "linear"] = "cosine"
    drop_at: Fraction = 1.0  # the fraction of the steps at which "step" or "linear" decay starts

    def get_learning_rate(self, step: int, steps: int) -> float:
        """Return the learning rate of the 0-based `step` in a schedule of `steps`."""
        learning_rate = self.lr * min((step + 1) / max(self.warmup * steps, 1), 1)
        if self.decay == "cosine":
            return learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        decay_start = round(self.drop_at * steps)
        if step < decay_start:
            return learning_rate
        factor = 0.1 if self.decay == "step" else (steps - step) / (steps - decay_start)
        return learning_rate * factor


def _get_contiguous_view(tensor: Tensor) -> Tensor:
    """View a channels-last tensor as NHWC. The CPU's fused kernel copies non-contiguous tensors."""
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor


class Optimizer:
    """A fused optimizer that skips any step with a non-finite loss or gradient.

    The fused kernel clips, unscales and skips on the device, so a step never synchronizes.

    Args:
        scale_loss: whether to apply dynamic loss scaling, as fp16 needs.
    """

    def __init__(self, *, module: TrainModule, config: OptimizerConfig, scale_loss: bool) -> None:
        self.config = config
        self.scale_loss = scale_loss
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._views = {
            name: _get_contiguous_view(parameter.detach())
            for name, parameter in self.parameters.items()
        }
        groups = self._build_parameter_groups(module)
        self._optimizer: Any
        if config.kind == "sgd":
            self._optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
            buffer_names = ["momentum_buffer"]
        else:
            self._optimizer = torch.optim.AdamW(groups, betas=(config.momentum, 0.999), fused=True)
            buffer_names = ["exp_avg", "exp_avg_sq"]
        device = next(iter(self._views.values())).device
        # Create the state eagerly: a skipped first step would leave SGD's momentum uninitialised.
        for view in self._views.values():
            self._optimizer.state[view] = {name: torch.zeros_like(view) for name in buffer_names}
            if config.kind == "adamw":
                self._optimizer.state[view]["step"] = torch.zeros((), device=device)
        self.loss_scale = torch.full((), 1024.0 if scale_loss else 1.0, device=device)

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def step(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Apply the gradients of `loss`. Return their norm, which is not finite if skipped."""
        for parameter, view in zip(self.parameters.values(), self._views.values(), strict=True):
            view.grad = None if parameter.grad is None else _get_contiguous_view(parameter.grad)
            parameter.grad = None
        gradients = [view.grad for view in self._views.values() if view.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        norm = torch.where(loss.isfinite(), norm, torch.nan)
        is_finite = norm.isfinite()

        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_factor"]
        self._optimizer.found_inf = (~is_finite).float()
        self._optimizer.grad_scale = self.loss_scale * (norm / self.config.clip).clamp(min=1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self.scale_loss:  # halved on overflow, and doubled over 1,000 steps without one
            self.loss_scale.mul_(torch.where(is_finite, 2**0.001, 0.5)).clamp_(1, 2**16)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors to checkpoint, by reference."""
        return {"loss_scale": self.loss_scale} | {
            f"{name}.{key}": tensor
            for name, view in self._views.items()
            for key, tensor in self._optimizer.state[view].items()
        }

    def _build_parameter_groups(self, module: TrainModule) -> list[dict[str, Any]]:
        """Group the parameters by their learning rate factor and weight decay."""
        config = self.config
        lr_factors = {
            "pretrained": config.pretrained_lr,
            "new": 1.0,
            "adaptation": config.adaptation_lr,
        }
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, view in self._views.items():
            lr_factor = lr_factors[module.get_parameter_role(name)]
            weight_decay = config.weight_decay if view.ndim > 1 else 0.0
            groups.setdefault((lr_factor, weight_decay), []).append(view)
        return [
            {"params": views, "lr_factor": lr_factor, "weight_decay": weight_decay}
            for (lr_factor, weight_decay), views in groups.items()
        ]
