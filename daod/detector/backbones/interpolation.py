"""Antialiased bicubic interpolation as two matrix products, for exported graphs.

timm resamples a ViT's position embedding this way, and OpenVINO ignores `antialias` in an ONNX
Resize node.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MatrixInterpolationMode(TorchFunctionMode):
    """Replaces `F.interpolate(x, size, mode="bicubic", antialias=True)` by the same function."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_antialiased = func is F.interpolate and kwargs["antialias"]
        is_replaceable = is_antialiased and kwargs["size"] and not kwargs["align_corners"]
        if not is_replaceable or kwargs["mode"] != "bicubic":
            return func(*args, **kwargs)
        x, (height, width) = args[0], kwargs["size"]
        row_weights = _compute_weights(x.shape[2], height, x.device)
        column_weights = _compute_weights(x.shape[3], width, x.device)
        return row_weights @ x @ column_weights.T


def _compute_weights(input_length: int, output_length: int, device: torch.device) -> Tensor:
    """Return the weights [output_length, input_length] of Keys' cubic kernel with a = -0.5."""
    input_centres = torch.arange(input_length, device=device) + 0.5
    output_centres = torch.arange(output_length, device=device)[:, None] + 0.5
    scale = input_length / (output_centres[-1] + 0.5)  # a tensor, as the length can be symbolic
    distances = (input_centres - output_centres * scale).abs() / scale.clamp(min=1)
    inner_weights = (1.5 * distances - 2.5) * distances * distances + 1
    outer_weights = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = torch.where(distances < 1, inner_weights, outer_weights * (distances < 2))
    return weights / weights.sum(1, keepdim=True)
