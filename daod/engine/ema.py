"""The exponential moving average (EMA) of a module's weights."""

import copy
from typing import Any

import torch
from torch import nn


class ModelEMA:
    """An EMA of the trainable parameters, with decay = 1 - 1 / (1 + `window_fraction` * step).

    The window grows with the step, so it scales with the schedule and soon excludes the initial
    weights.

    Args:
        steps: if given, it replaces the step in that formula, so the decay is constant.
    """

    def __init__(
        self, *, module: nn.Module, window_fraction: float, steps: int | None = None
    ) -> None:
        self.window_fraction, self.steps = window_fraction, steps
        self._module = module
        self._ema_modules: dict[nn.Module, Any] = {}
        parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._module_weights = [parameter.detach() for parameter in parameters.values()]
        self.weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    def update(self, step: int) -> None:
        update_weight = 1 / (1 + self.window_fraction * (self.steps or step))
        torch._foreach_lerp_(list(self.weights.values()), self._module_weights, update_weight)

    def get_module[M: nn.Module](self, submodule: M) -> M:
        """Return a copy of `submodule` in eval mode that shares its weights with the EMA."""
        if submodule not in self._ema_modules:
            tensors = *submodule.parameters(), *submodule.buffers()
            memo: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
            for name, parameter in self._module.named_parameters():
                if name in self.weights:
                    memo[id(parameter)] = nn.Parameter(self.weights[name], requires_grad=False)
            self._ema_modules[submodule] = copy.deepcopy(submodule, memo).eval()
        return self._ema_modules[submodule]

    def copy_to_module(self) -> None:
        """Overwrite the module's weights with the EMA."""
        torch._foreach_copy_(self._module_weights, list(self.weights.values()))
