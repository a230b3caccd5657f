"""Benchmarks `conv2d` against torch on the layer shapes of the three backbones."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import PRECISION
from daod import ops
from daod.runtime.device import DTYPES, autocast, resolve_precision

# Model, batch size, input channels, height, width, output channels, kernel size, stride.
LAYERS = [
    ("r18", 2, 64, 64, 88, 64, 3, 1),
    ("r18", 2, 64, 32, 44, 64, 3, 1),
    ("r18", 2, 128, 32, 44, 128, 3, 1),
    ("r18", 2, 256, 16, 22, 256, 3, 1),
    ("r18", 2, 512, 8, 11, 512, 3, 1),
    ("r18", 4, 512, 8, 11, 512, 3, 1),
    ("r50", 2, 256, 125, 250, 256, 3, 1),
    ("r50", 2, 512, 16, 32, 512, 3, 1),
    ("vgg16", 2, 64, 500, 1000, 64, 3, 1),
    ("vgg16", 2, 512, 62, 125, 512, 3, 1),
    ("direct", 4, 3, 256, 352, 64, 7, 2),
    ("direct", 4, 64, 64, 88, 128, 3, 2),
    ("direct", 4, 256, 16, 22, 512, 3, 2),
    ("direct", 2, 512, 48, 96, 128, 1, 1),
    ("direct", 2, 256, 24, 48, 1024, 1, 1),
]


@pytest.mark.parametrize("passes", ["forward", "both"])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda row: "{}-{}x{}x{}x{}-{}k{}s{}".format(*row))
def test_conv(compare: Callable[..., None], layer: tuple, passes: str) -> None:
    _, batch_size, in_channels, height, width, out_channels, kernel_size, stride = layer
    torch.manual_seed(0)
    input = torch.randn(batch_size, height, width, in_channels).permute(0, 3, 1, 2)
    weight = torch.randn(out_channels, kernel_size, kernel_size, in_channels).permute(0, 3, 1, 2)
    grad = torch.randn(batch_size, height // stride, width // stride, out_channels).permute(
        0, 3, 1, 2
    )
    dtype = DTYPES[resolve_precision(PRECISION, input.device)]
    input, grad = input.to(dtype), grad.to(dtype)

    def run_step(
        convolve: Callable[..., Tensor], input: Tensor, weight: Tensor, grad: Tensor
    ) -> Tensor:
        trainable = (weight,) if in_channels == 3 else (input, weight)  # an image needs no gradient
        leaves = [tensor.requires_grad_(passes == "both") for tensor in trainable]
        with autocast(input.device, PRECISION):
            output = convolve(input, weight, None, stride, kernel_size // 2)
        if passes == "both":
            torch.autograd.grad(output, leaves, grad)
        return output

    nhwc = input, weight, grad
    nchw = [tensor.contiguous() for tensor in nhwc]
    baselines = {
        "NHWC": partial(run_step, F.conv2d, *nhwc),
        "NCHW": partial(run_step, F.conv2d, *nchw),
    }
    compare(partial(run_step, ops.conv2d, *nhwc), **baselines)
