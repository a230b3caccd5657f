"""Helpers shared by the ops' Python wrappers, fake kernels and autograd functions."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from daod.ops import _library  # noqa: F401 (defines the ops, before anything is registered)


def get_accumulation_dtype(features: Tensor) -> torch.dtype:
    """Returns the dtype of the kernels' accumulators, weights and boxes for `features`."""
    return torch.float64 if features.dtype == torch.float64 else torch.float32


def is_channels_last(features: Tensor) -> bool:
    """Returns whether the channel dimension of `features` [B, C, H, W] is innermost in memory."""
    return bool(features.stride(1) == 1 and features.stride(3) != 1)


def make_empty_feature_map(prototype: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Allocates a fake kernel's output with the strides that the real kernel produces."""
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(
        shape, dtype=prototype.dtype, device=prototype.device, memory_format=memory_format
    )


def check_same_device(*tensors: Tensor | None) -> None:
    """Raises `RuntimeError` for mixed devices, so that fake kernels fail as the real ones do."""
    devices = {str(tensor.device) for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise RuntimeError(f"All tensors must be on the same device, not on {sorted(devices)}")


def forbid_second_derivative(op_name: str) -> None:
    """Makes differentiating the backward op `op_name` raise. By default torch returns zeros."""

    def backward(*_arguments: Any) -> NoReturn:
        raise NotImplementedError(f"{op_name} cannot be differentiated")

    torch.library.register_autograd(op_name, backward)
