"""Convolutions and linear layers, dispatched to daod's CPU kernels or to torch.

Shapes: B images of H x W pixels, C input channels, K output channels, an h x w kernel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.ops import reference
from daod.ops._shared import check_same_device, forbid_second_derivative, make_empty_feature_map

# For smaller layers, the im2col overhead makes daod's kernels slower than torch's.
MIN_OUT_CHANNELS = 32
MIN_FAN_IN = 64
# With AMX, torch's bf16 convolution uses the tile units; daod's kernels use only SIMD.
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Computes `relu(F.conv2d(input, weight * scale, bias, stride, padding) + residual)`, fused.

    Args:
        input: [B, C, H, W]. Copied unless it is channels-last.
        weight: [K, C, h, w]. Copied unless it is channels-last.
        bias: [K].
        scale: [K], a constant factor per filter, such as a frozen batch norm's. Not differentiable.
        residual: [B, K, H', W'], added before the ReLU.
        relu: whether to apply the ReLU.

    Returns:
        [B, K, H', W'], channels-last if daod's kernel ran or an argument is channels-last. Under
        autocast, the input and the residual are cast to the autocast dtype, as is the output.
    """
    if input.dim() != 4 or not _can_use_cpu_kernels(input, weight):
        return reference.conv2d(
            input, weight, bias, stride, padding, scale=scale, residual=residual, relu=relu
        )
    output_size = [
        (input.shape[i] + 2 * padding - weight.shape[i]) // max(stride, 1) + 1 for i in (2, 3)
    ]
    arguments = _prepare_arguments(input, weight, scale, bias, residual)
    return torch.ops.daod.conv.default(*arguments, *output_size, stride, padding, False, relu)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
) -> Tensor:
    """Computes `F.conv_transpose2d`. `weight` is [C, K, h, w]; memory formats follow `conv2d`."""
    if input.dim() != 4 or not _can_use_cpu_kernels(input, weight):
        return F.conv_transpose2d(input, weight, bias, stride, padding, output_padding)
    size_offset = output_padding - 2 * padding
    output_size = [(input.shape[i] - 1) * stride + weight.shape[i] + size_offset for i in (2, 3)]
    arguments = _prepare_arguments(input, weight, None, bias, None)
    return torch.ops.daod.conv.default(*arguments, *output_size, stride, padding, True, False)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False
) -> Tensor:
    """Computes `F.linear` with an optional fused ReLU. `input` is [..., C], `weight` is [K, C]."""
    if not _can_use_cpu_kernels(input, weight) or not input.numel():
        output = F.linear(input, weight, bias)
        return output.relu_() if relu else output
    pixels = input.reshape(-1, input.shape[-1], 1, 1)
    output = conv2d(pixels, weight.view(*weight.shape, 1, 1), bias, relu=relu)
    return output.view(*input.shape[:-1], len(weight))


def _can_use_cpu_kernels(input: Tensor, weight: Tensor) -> bool:
    """Returns whether daod's CPU kernels handle this device, dtype and layer size."""
    input_dtypes = [torch.float32]
    if torch.is_autocast_enabled("cpu"):
        is_supported = torch.get_autocast_dtype("cpu") == torch.bfloat16 and not _HAS_AMX
        input_dtypes = [torch.float32, torch.bfloat16] if is_supported else []
    return (
        input.is_cpu
        and weight.is_cpu
        and input.dtype in input_dtypes
        and weight.dtype == torch.float32
        and weight.shape[0] >= MIN_OUT_CHANNELS
        and weight.numel() >= MIN_FAN_IN * weight.shape[0]
        and not torch.compiler.is_exporting()
        and not torch.onnx.is_in_onnx_export()
    )


def _cast_under_autocast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor.to(dtype) if tensor is not None and torch.is_autocast_enabled("cpu") else tensor


def _prepare_arguments(
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Returns the tensor arguments of `daod::conv`: under autocast, bf16 features, fp32 others."""
    return (
        _cast_under_autocast(_to_channels_last(input), torch.bfloat16),
        weight,
        _cast_under_autocast(scale, torch.float32),
        _cast_under_autocast(bias, torch.float32),
        _cast_under_autocast(residual, torch.bfloat16),
    )


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@torch.library.register_fake("daod::conv")
def _conv_fake(
    input: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    height: int,
    width: int,
    stride: int,
    padding: int,
    transposed: bool,
    relu: bool,
) -> Tensor:
    check_same_device(input, weight, scale, bias, residual)
    output_shape = input.shape[0], weight.shape[int(transposed)], height, width
    return make_empty_feature_map(input, output_shape, channels_last=True)


@torch.library.register_fake("daod::conv_gradients")
def _conv_gradients_fake(
    grad: Tensor,
    input: Tensor,
    scale: Tensor | None,
    height: int,
    width: int,
    stride: int,
    padding: int,
    bias: bool,
) -> tuple[Tensor, Tensor]:
    check_same_device(grad, input, scale)
    out_channels = grad.shape[1]
    grad_bias = grad.new_empty(out_channels if bias else 0, dtype=torch.float32)
    weight_shape = out_channels, input.shape[1], height, width
    return make_empty_feature_map(grad_bias, weight_shape, channels_last=True), grad_bias


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, scale, *_, stride, padding, ctx.transposed, relu = inputs
    ctx.input_size = input.shape[2:]
    ctx.stride_and_padding = stride, padding
    ctx.save_for_backward(
        input if weight.requires_grad else None, weight, scale, output if relu else None
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, scale, relu_output = ctx.saved_tensors
    needs_input, needs_weight, _, needs_bias, needs_residual = ctx.needs_input_grad[:5]
    if relu_output is not None:
        grad = torch.ops.aten.threshold_backward(grad, relu_output, 0)
    grad = _to_channels_last(grad)
    grad_input = grad_weight = grad_bias = None
    fuses_bias_grad = needs_bias and needs_weight and not ctx.transposed
    if needs_weight:
        operands = (input, grad) if ctx.transposed else (grad, input)
        grad_weight, fused_grad_bias = torch.ops.daod.conv_gradients.default(
            *operands, scale, *weight.shape[2:], *ctx.stride_and_padding, fuses_bias_grad
        )
        if weight.is_contiguous():
            grad_weight = grad_weight.contiguous()
    if needs_bias:
        grad_bias = fused_grad_bias if fuses_bias_grad else grad.sum((0, 2, 3), dtype=torch.float32)
    if needs_input:
        grad_input = torch.ops.daod.conv.default(
            grad,
            weight,
            scale,
            None,
            None,
            *ctx.input_size,
            *ctx.stride_and_padding,
            not ctx.transposed,
            False,
        )
    grad_residual = grad if needs_residual else None
    return grad_input, grad_weight, None, grad_bias, grad_residual, *[None] * 6


torch.library.register_autograd("daod::conv", _backward, setup_context=_setup_context)
forbid_second_derivative("daod::conv_gradients")
