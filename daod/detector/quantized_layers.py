"""Subclasses of torch's layers that use daod's ops for inference on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from daod import ops

# For smaller layers, quantizing the input takes longer than it saves.
_MIN_OUT_CHANNELS = 32
_MIN_FAN_IN = 64
_QUANTIZED_LAYERS = ops.WeightCache[ops.QuantizedLayer]()


class QuantizingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not ops.can_quantize(input):
            return super().forward(input)
        return ops.quantized_linear(input, _get_quantized_layer(self))


class QuantizingConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not ops.can_quantize(input) or not input.is_contiguous(
            memory_format=torch.channels_last
        ):
            return super().forward(input)
        stride, padding = self.stride[0], int(self.padding[0])
        if uses_winograd(self):
            return ops.conv2d(input, self.weight, self.bias, stride, padding)
        return ops.quantized_conv2d(input, _get_quantized_layer(self), stride, padding)


def enable_quantized_layers(model: nn.Module) -> None:
    """Change the class of the large linear layers and convolutions of `model`, in place."""
    for layer in model.modules():
        if type(layer) is nn.Linear and _is_large(layer.weight):
            layer.__class__ = QuantizingLinear
        elif type(layer) is nn.Conv2d and _is_large(layer.weight) and can_run_convolution(layer):
            layer.__class__ = QuantizingConv2d


def can_run_convolution(layer: Any) -> bool:
    """Return whether `layer` is a convolution whose options daod's ops implement."""
    return (
        type(layer) in (nn.Conv2d, QuantizingConv2d)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    )


def uses_winograd(conv: nn.Conv2d) -> bool:
    """Return whether `ops.conv2d` uses Winograd for `conv`, which is faster than int16."""
    is_aligned = conv.in_channels % 32 == 0 and conv.out_channels % 32 == 0
    return conv.kernel_size == (3, 3) and conv.stride == (1, 1) and is_aligned


def _is_large(weight: Tensor) -> bool:
    return len(weight) >= _MIN_OUT_CHANNELS and weight.numel() >= _MIN_FAN_IN * len(weight)


def _get_quantized_layer(layer: nn.Linear | nn.Conv2d) -> ops.QuantizedLayer:
    return _QUANTIZED_LAYERS.get_value(
        layer, layer.parameters(), lambda: ops.quantize_layer(layer.weight, layer.bias)
    )
