"""The forward pass of a timm ResNet with frozen batch norms, on daod's fused CPU convolutions."""

from typing import Any

import torch
from torch import Tensor, nn

from daod import ops
from daod.detector.quantized_layers import can_run_convolution, uses_winograd

_STEM_NAMES = ["conv1", "bn1", "act1", "maxpool"]
_FROZEN_NORM_EPSILON = 1e-5  # of transformers' frozen batch norms, which do not expose it
_QUANTIZED_LAYERS = ops.WeightCache[ops.QuantizedLayer]()


def is_fusable_resnet(model: Any) -> bool:
    """Return whether `run_resnet(model, images)` equals `model(images)`."""
    if type(model).__name__ != "FeatureListNet" or list(model)[:4] != _STEM_NAMES:
        return False
    stages = list(model.values())[4:]
    return (
        _is_conv_norm(model.conv1, model.bn1)
        and type(model.act1) is nn.ReLU
        and "act1" not in model.return_layers
        and all(type(stage) is nn.Sequential for stage in stages)
        and all(_is_fusable_block(block) for stage in stages for block in stage)
    )


def run_resnet(model: Any, images: Tensor) -> list[Tensor]:
    """Return the channels-last feature maps of `model`, for which `is_fusable_resnet` is true."""
    x = model.maxpool(_run_conv_norm(model.conv1, model.bn1, images))
    outputs = []
    for name, stage in list(model.items())[4:]:
        for block in stage:
            shortcut = x
            if block.downsample is not None:
                shortcut = _run_conv_norm(block.downsample[0], block.downsample[1], x, relu=False)
            *layers, last_layer = _list_conv_norms(block)
            for conv, norm in layers:
                x = _run_conv_norm(conv, norm, x)
            x = _run_conv_norm(*last_layer, x, shortcut)
        if name in model.return_layers:
            outputs.append(x)
    return outputs


def _list_conv_norms(block: Any) -> list[tuple[Any, Any]]:
    indices = (1, 2, 3) if hasattr(block, "conv3") else (1, 2)
    return [(getattr(block, f"conv{index}"), getattr(block, f"bn{index}")) for index in indices]


def _is_fusable_block(block: Any) -> bool:
    from timm.models.resnet import BasicBlock, Bottleneck

    if type(block) not in (BasicBlock, Bottleneck):
        return False
    layers = _list_conv_norms(block)
    if block.downsample is not None:
        layers.append(tuple(block.downsample))
    return all(len(layer) == 2 and _is_conv_norm(*layer) for layer in layers) and all(
        type(child) is (nn.ReLU if name.startswith("act") else nn.Identity)
        for name, child in block.named_children()
        if not name.startswith(("conv", "bn", "downsample"))
    )


def _is_conv_norm(conv: Any, norm: Any) -> bool:
    return (
        can_run_convolution(conv)
        and conv.bias is None
        and type(norm).__name__.endswith("FrozenBatchNorm2d")
    )


def _run_conv_norm(
    conv: Any, norm: Any, x: Tensor, residual: Tensor | None = None, *, relu: bool = True
) -> Tensor:
    stride, padding = conv.stride[0], conv.padding[0]
    if uses_winograd(conv) or not ops.can_quantize(x):
        scale, shift = _fold_norm(norm)
        return ops.conv2d(
            x, conv.weight, shift, stride, padding, scale=scale, residual=residual, relu=relu
        )

    def quantize_conv_norm() -> ops.QuantizedLayer:
        scale, shift = _fold_norm(norm)
        return ops.quantize_layer(conv.weight * scale.view(-1, 1, 1, 1), shift)

    layer = _QUANTIZED_LAYERS.get_value(conv, (conv.weight, *norm.buffers()), quantize_conv_norm)
    return ops.quantized_conv2d(
        x, layer, stride, padding, residual=residual, activation="relu" if relu else "none"
    )


def _fold_norm(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift that a frozen batch norm applies."""
    scale = norm.weight * torch.rsqrt(norm.running_var + _FROZEN_NORM_EPSILON)
    return scale, norm.bias - norm.running_mean * scale
