"""Layers that run on daod's fused convolution and linear ops."""

import itertools
from typing import cast

import torch
from torch import Tensor, nn

from daod import ops


class Conv(nn.Conv2d):
    """A convolution with an odd, square kernel and "same" padding."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2)

    def forward(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False) -> Tensor:
        padding = self.kernel_size[0] // 2
        return ops.conv2d(x, self.weight, self.bias, 1, padding, residual=residual, relu=relu)


class Linear(nn.Linear):
    def forward(self, x: Tensor, *, relu: bool = False) -> Tensor:
        return ops.linear(x, self.weight, self.bias, relu=relu)


class FoldedConv(nn.Module):
    """A convolution fused with the frozen batch norm after it.

    The norm's scale is applied on each call, not multiplied into the parameter, so that the
    optimizer takes the same steps as with two separate layers.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        self.stride = conv.stride[0]
        self.weight = nn.Parameter(conv.weight.detach().clone())
        scale = norm.weight.detach() * torch.rsqrt(norm.running_var + norm.eps)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = False) -> Tensor:
        padding = self.weight.shape[-1] // 2
        return ops.conv2d(
            x,
            self.weight,
            self.shift,
            self.stride,
            padding,
            scale=self.scale,
            residual=residual,
            relu=relu,
        )


class ResidualBlock(nn.Module):
    """A timm or torchvision basic or bottleneck block whose batch norms are folded."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.conv_names = [name for name in ("conv1", "conv2", "conv3") if hasattr(block, name)]
        for name in self.conv_names:
            self.add_module(name, block.get_submodule(name))
        self.downsample = cast(nn.Module | None, block.downsample) or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        *convs, last_conv = (getattr(self, name) for name in self.conv_names)
        hidden = x
        for conv in convs:
            hidden = conv(hidden, relu=True)
        return last_conv(hidden, self.downsample(x), relu=True)


def fold_batch_norms(module: nn.Module) -> None:
    """Fold, in place, each batch norm into the convolution registered just before it."""
    children = list(module.named_children())
    for (name, child), (next_name, next_child) in itertools.pairwise(children):
        if isinstance(child, nn.Conv2d) and hasattr(next_child, "running_var"):
            setattr(module, name, FoldedConv(child, cast(nn.BatchNorm2d, next_child)))
            setattr(module, next_name, nn.Identity())
    for child in module.children():
        fold_batch_norms(child)


def init_normal(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, std: float) -> None:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
