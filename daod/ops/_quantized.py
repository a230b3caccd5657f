"""Inference ops for the CPU that multiply in int16, with fp32 inputs and outputs.

Shapes: B images of H x W pixels, C input channels, K output channels, an h x h kernel.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from daod.ops._library import native
from daod.ops._shared import check_same_device, forbid_second_derivative

type Activation = Literal["none", "relu", "gelu"]

_ACTIVATION_CODES = {"none": 0, "relu": 1, "gelu": 2}
_PANEL_WIDTH = 16  # kQuantizedPanelWidth in csrc/common/quantized.h


class QuantizedLayer(NamedTuple):
    """A linear layer or a convolution whose weight is quantized and packed."""

    words: Tensor
    scales: Tensor
    bias: Tensor
    kernel_size: int


def can_quantize(input: Tensor) -> bool:
    """Returns whether the quantized ops may replace torch's for `input` in the current mode."""
    return (
        not torch.compiler.is_compiling()  # also true during export
        and not torch.jit.is_tracing()
        and input.is_cpu
        and input.dtype == torch.float32
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
        and native.instruction_set() != "baseline"
        and os.environ.get("DAOD_QUANTIZE") != "0"
    )


@torch.no_grad()
def quantize_layer(weight: Tensor, bias: Tensor | None = None) -> QuantizedLayer:
    """Quantizes a linear layer's `weight` [K, C] or a convolution's [K, C, h, h], with `bias`."""
    if weight.dim() != 2 and (weight.dim() != 4 or weight.shape[2] != weight.shape[3]):
        raise ValueError(f"weight must be [K, C] or [K, C, h, h], not {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{len(weight)}], not {list(bias.shape)}")
    words, scales = torch.ops.daod.quantize_weight.default(weight.movedim(1, -1).flatten(1))
    bias = weight.new_zeros(len(weight)) if bias is None else bias.clone()
    return QuantizedLayer(words, scales, bias, weight.shape[2] if weight.dim() == 4 else 1)


def quantized_linear(
    input: Tensor,
    layer: QuantizedLayer,
    *,
    norm_epsilon: float | None = None,
    residual: Tensor | None = None,
    activation: Activation = "none",
) -> Tensor:
    """Computes `activation(F.linear(input, weight, bias) + residual)` for `input` [..., C].

    If `norm_epsilon` is set, `input` first passes through a layer norm without affine parameters.
    """
    out_channels = len(layer.bias)
    output = torch.ops.daod.quantized_conv.default(
        input.reshape(-1, 1, 1, input.shape[-1]),
        layer.words,
        layer.scales,
        layer.bias,
        None if residual is None else residual.reshape(-1, 1, 1, out_channels),
        layer.kernel_size,
        1,
        0,
        norm_epsilon,
        _ACTIVATION_CODES[activation],
    )
    return output.view(*input.shape[:-1], out_channels)


def quantized_conv2d(
    input: Tensor,
    layer: QuantizedLayer,
    stride: int = 1,
    padding: int = 0,
    *,
    residual: Tensor | None = None,
    activation: Activation = "none",
) -> Tensor:
    """Computes `activation(F.conv2d(input, weight, bias, stride, padding) + residual)`.

    `input` [B, C, H, W] and `residual` are copied unless they are channels-last, as the output is.
    """
    output = torch.ops.daod.quantized_conv.default(
        input.permute(0, 2, 3, 1),
        layer.words,
        layer.scales,
        layer.bias,
        None if residual is None else residual.permute(0, 2, 3, 1),
        layer.kernel_size,
        stride,
        padding,
        None,
        _ACTIVATION_CODES[activation],
    )
    return output.permute(0, 3, 1, 2)


def quantized_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Computes `F.scaled_dot_product_attention` on [B, tokens, heads, head size] tensors.

    `key_bias` [B, keys] is added to the logits; -inf masks a key. A query whose keys are all
    masked gives NaN. `scale` defaults to 1 / sqrt(head size).
    """
    if scale is None:
        scale = query.shape[-1] ** -0.5
    return torch.ops.daod.quantized_attention.default(query, key, value, key_bias, scale)


class WeightCache[Value]:
    """Holds a value derived from each module's weights, outside the module and its state dict.

    An entry is rebuilt after a weight is replaced or modified in place. torch does not record a
    modification through `.data`, or of a tensor created in inference mode.
    """

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[
            torch.nn.Module, tuple[list[tuple[int, int]], list[Tensor], Value]
        ] = weakref.WeakKeyDictionary()

    def get_value(
        self, module: torch.nn.Module, weights: Iterable[Tensor], build_value: Callable[[], Value]
    ) -> Value:
        """Returns the cached `build_value()` of `module`, which must depend only on `weights`."""
        weights = list(weights)
        versions = [
            (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
            for weight in weights
        ]
        entry = self._entries.get(module)
        if entry is None or entry[0] != versions:
            # The aliases keep a replaced weight's address from being reused by its replacement.
            aliases = [weight.detach() for weight in weights]
            entry = self._entries[module] = versions, aliases, build_value()
        return entry[2]


@torch.library.register_fake("daod::quantize_weight")
def _quantize_weight_fake(weight: Tensor) -> tuple[Tensor, Tensor]:
    out_channels, depth = weight.shape
    panel_count = (out_channels + 2 * _PANEL_WIDTH - 1) // (2 * _PANEL_WIDTH) * 2
    words = weight.new_empty((panel_count, (depth + 1) // 2, _PANEL_WIDTH), dtype=torch.int32)
    return words, weight.new_empty(panel_count * _PANEL_WIDTH)


@torch.library.register_fake("daod::quantized_conv")
def _quantized_conv_fake(
    input: Tensor,
    words: Tensor,
    scales: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    kernel_size: int,
    stride: int,
    padding: int,
    norm_epsilon: float | None,
    activation: int,
) -> Tensor:
    check_same_device(input, words, scales, bias, residual)
    output_size = [(input.shape[i] + 2 * padding - kernel_size) // stride + 1 for i in (1, 2)]
    return input.new_empty((input.shape[0], *output_size, bias.shape[0]))


@torch.library.register_fake("daod::quantized_attention")
def _quantized_attention_fake(
    query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None, scale: float
) -> Tensor:
    check_same_device(query, key, value, key_bias)
    return query.new_empty(query.shape)


forbid_second_derivative("daod::quantized_conv")
forbid_second_derivative("daod::quantized_attention")
