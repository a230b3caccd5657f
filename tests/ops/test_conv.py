"""Tests the convolution kernels against torch in fp64."""

import itertools
from collections.abc import Callable
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from daod import ops
from daod.ops import _conv, reference

# Batch size, input channels, output channels, height, width, kernel size, stride, padding.
WINOGRAD_SHAPES = [
    (1, 32, 32, 8, 8, 3, 1, 1),  # whole tiles
    (2, 64, 32, 8, 11, 3, 1, 1),  # two groups of six tiles
    (3, 96, 160, 7, 5, 3, 1, 1),  # a last chunk of channels that is half full
    (1, 32, 64, 3, 25, 3, 1, 1),  # height below the tile size; seven tiles
    (2, 32, 64, 14, 11, 3, 1, 0),  # an output smaller than the input
    (2, 64, 32, 6, 7, 3, 1, 3),  # an output larger than the input
    (5, 64, 96, 23, 18, 3, 1, 1),  # blocks that start inside an image
    (2, 32, 32, 77, 90, 3, 1, 1),  # a weight gradient in several partitions
]
DIRECT_SHAPES = [
    (2, 3, 16, 21, 18, 7, 2, 3),  # window rows shorter than a cache line
    (2, 5, 1, 9, 8, 4, 1, 1),  # no dimension fills a SIMD vector
    (2, 40, 24, 9, 10, 1, 2, 0),  # input pixels that no window covers
    (1, 8, 7, 4, 5, 2, 3, 3),  # windows wholly in the padding
    (1, 300, 270, 5, 7, 1, 1, 0),  # several blocks of depth and of columns
    (1, 1101, 531, 9, 13, 1, 1, 0),  # the same for bf16, whose last word is half full
    (3, 37, 50, 47, 46, 3, 2, 1),  # several row blocks; a depth block ends inside a window row
]

ConvFunction = Callable[..., Tensor]


def make_case(*shape: int) -> list[Tensor]:
    """Returns random input, weight, bias, residual, scale and output gradient tensors."""
    batch_size, in_channels, out_channels, height, width, kernel, stride, padding = shape
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(height * width))
    size = [(input_size + 2 * padding - kernel) // stride + 1 for input_size in (height, width)]
    return [
        randn(batch_size, height, width, in_channels).permute(0, 3, 1, 2),
        randn(out_channels, kernel, kernel, in_channels).permute(0, 3, 1, 2),
        randn(out_channels),
        randn(batch_size, *size, out_channels).permute(0, 3, 1, 2),
        randn(out_channels),
        randn(batch_size, *size, out_channels).permute(0, 3, 1, 2),
    ]


def run_forward_backward(
    convolve: ConvFunction, case: list[Tensor], *conv_args: int
) -> list[Tensor]:
    """Returns the output and the gradients of the input, weight, bias and residual."""
    leaves = [tensor.detach().requires_grad_() for tensor in case[:4]]
    output = convolve(*leaves[:3], *conv_args, residual=leaves[3], scale=case[4])
    return [output.detach(), *torch.autograd.grad(output, leaves, case[5])]


def conv2d_bf16(*arguments, **options) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return ops.conv2d(*arguments, **options)


def to_float64(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.double() for tensor in tensors]


def assert_close_to_fp64(actual: Tensor, expected: Tensor) -> None:
    tolerance = 1e-5 * float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def check_conv2d(case: list[Tensor], *conv_args: int) -> list[Tensor]:
    results = run_forward_backward(ops.conv2d, case, *conv_args)
    for actual, expected in zip(
        results, run_forward_backward(reference.conv2d, to_float64(case), *conv_args), strict=True
    ):
        assert_close_to_fp64(actual, expected)
    return results


def check_function(
    function_under_test: ConvFunction, reference_function: ConvFunction, tensors: list[Tensor]
) -> None:
    def compute_results(function: ConvFunction, tensors: list[Tensor]) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves)
        return [output, *torch.autograd.grad(output.square().sum(), leaves)]

    for pair in zip(
        compute_results(function_under_test, tensors),
        compute_results(reference_function, to_float64(tensors)),
        strict=True,
    ):
        assert_close_to_fp64(*pair)


@pytest.fixture(autouse=True)
def use_kernels_for_all_layers(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_conv, "MIN_OUT_CHANNELS", 0)
    monkeypatch.setattr(_conv, "MIN_FAN_IN", 0)
    monkeypatch.setattr(_conv, "_HAS_AMX", False)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("shape", WINOGRAD_SHAPES + DIRECT_SHAPES, ids=str)
def test_conv2d_matches_reference(shape: tuple[int, ...]) -> None:
    for result in check_conv2d(make_case(*shape), *shape[-2:])[:3]:
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.usefixtures("cpu_backend")
def test_conv2d_handles_small_inputs() -> None:
    for height, width, stride in itertools.product([1, 2, 4, 5], [1, 3, 4], [1, 2, 3]):
        check_conv2d(make_case(6, 32, 32, height, width, 3, stride, 1), stride, 1)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("shape", [WINOGRAD_SHAPES[1], DIRECT_SHAPES[0], DIRECT_SHAPES[4]], ids=str)
def test_conv2d_fused_relu_matches_reference_and_propagates_nan(shape: tuple[int, ...]) -> None:
    def with_fused_relu(convolve: ConvFunction) -> ConvFunction:
        return lambda *arguments: convolve(
            *arguments[:3], *shape[-2:], residual=arguments[3], relu=True
        )

    case = make_case(*shape)[:4]
    check_function(with_fused_relu(ops.conv2d), with_fused_relu(reference.conv2d), case)
    case[3][0, 0, 0, 0] = torch.nan
    assert with_fused_relu(ops.conv2d)(*case).isnan().sum() == 1


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", WINOGRAD_SHAPES + DIRECT_SHAPES, ids=str)
def test_conv2d_bf16_rounds_features_once_and_keeps_fp32_gradients(shape, relu) -> None:
    case = [tensor.bfloat16().float() for tensor in make_case(*shape)]
    case[4] = 2 ** case[4].round()  # so that the scaled weights need no rounding either
    case[5] = case[5].bfloat16()
    results = run_forward_backward(partial(conv2d_bf16, relu=relu), case, *shape[-2:])
    assert results[0].dtype == torch.bfloat16

    if relu:  # the sign of a near-zero sum depends on rounding
        case[5] = case[5] * (results[0] > 0)
    expected_results = run_forward_backward(reference.conv2d, to_float64(case), *shape[-2:])
    expected_results[0] = expected_results[0].relu() if relu else expected_results[0]
    for actual, expected, rtol in zip(
        results, expected_results, [2**-8, 2**-8, 0, 0, 0], strict=True
    ):
        atol = 1e-5 * float(expected.abs().max())
        torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("shape", DIRECT_SHAPES, ids=str)
def test_conv2d_bf16_rounds_scaled_weights_to_nearest(shape: tuple[int, ...]) -> None:
    case = make_case(*shape)
    case[5] = case[5].bfloat16()
    rounded = [*case]
    rounded[1], rounded[4] = (case[1] * case[4][:, None, None, None]).bfloat16().float(), None
    actual = run_forward_backward(conv2d_bf16, case, *shape[-2:])[:2]
    expected = run_forward_backward(conv2d_bf16, rounded, *shape[-2:])[:2]
    assert all(map(torch.equal, actual, expected))


@pytest.mark.usefixtures("cpu_backend")
def test_conv2d_bf16_ignores_stale_scratch_memory() -> None:
    case = make_case(1, 33, 35, 3, 5, 1, 1, 0)
    case[5] = case[5].bfloat16()
    run_forward_backward(
        conv2d_bf16, [x * torch.nan for x in make_case(1, 64, 64, 8, 8, 1, 1, 0)], 1, 0
    )
    assert all(result.isfinite().all() for result in run_forward_backward(conv2d_bf16, case, 1, 0))


@pytest.mark.parametrize("compiled", [False, True])
def test_conv2d_autocast_accepts_same_dtypes_as_torch(compiled: bool) -> None:
    input, weight, bias, residual, scale, _ = make_case(*WINOGRAD_SHAPES[1])

    def run_layers(module, convolve):
        bias_bf16 = bias.bfloat16()
        with torch.autocast("cpu", torch.bfloat16):
            x = convolve(input, weight, bias_bf16, 1, 1, scale=scale.half(), residual=residual)
            y = module.conv_transpose2d(x, weight, None, 2)
            return x, y, module.linear(y.permute(0, 2, 3, 1), weight[:, :, 0, 0], bias_bf16)

    run_with_daod = (
        torch.compile(run_layers, fullgraph=True, backend="aot_eager") if compiled else run_layers
    )
    for actual, expected in zip(
        run_with_daod(ops, ops.conv2d), run_layers(F, reference.conv2d), strict=True
    ):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0.02 * float(expected.abs().max())
        )


def test_conv2d_supports_non_square_kernel() -> None:
    input, weight, *_ = make_case(*DIRECT_SHAPES[0])
    check_function(ops.conv2d, F.conv2d, [input, weight[:, :, :2]])


@pytest.mark.parametrize("shape", [WINOGRAD_SHAPES[2], *DIRECT_SHAPES[:3]], ids=str)
def test_conv_transpose2d_matches_torch(shape: tuple[int, ...]) -> None:
    _, weight, _, input, *_ = make_case(*shape)
    conv_args = {"stride": shape[-2], "padding": shape[-1], "output_padding": shape[-2] - 1}
    pair = partial(ops.conv_transpose2d, **conv_args), partial(F.conv_transpose2d, **conv_args)
    check_function(*pair, [input, weight, torch.randn(shape[1])])


@pytest.mark.parametrize("rows", [(), (0,), (7,), (2, 5)], ids=str)
def test_linear_matches_torch(rows: tuple[int, ...]) -> None:
    tensors = [torch.randn(*rows, 70), torch.randn(19, 70), torch.randn(19)]
    check_function(ops.linear, F.linear, tensors)
    check_function(lambda *x: ops.linear(*x).relu_(), lambda *x: F.linear(*x).relu(), tensors)
    check_function(partial(ops.linear, relu=True), lambda *x: F.linear(*x).relu(), tensors)


def test_conv2d_handles_empty_batch() -> None:
    output, _, grad_weight, grad_bias, _ = run_forward_backward(
        ops.conv2d, make_case(0, 32, 64, 5, 5, 3, 1, 1), 1, 1
    )
    assert output.shape == (0, 64, 5, 5)
    assert not grad_weight.any()
    assert not grad_bias.any()


def test_conv2d_accepts_nchw_and_strided_inputs() -> None:
    case = make_case(2, 32, 64, 9, 7, 3, 1, 1)
    output, grad_input, grad_weight, *_ = check_conv2d(
        [tensor.contiguous() for tensor in case], 1, 1
    )
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert grad_input.is_contiguous(memory_format=torch.channels_last)
    assert grad_weight.is_contiguous()

    input, weight, bias, residual, scale, grad = case
    expanded_grad = grad[:, :1].expand(-1, 32, -1, -1)
    check_conv2d(
        [input[:, ::2], weight[::2, :16], bias[::2], residual[:, ::2], scale[::2], expanded_grad],
        1,
        1,
    )


@pytest.mark.parametrize("trainable_indices", [[0], [1], [2], [3], [0, 1], [0, 2], [1, 2]], ids=str)
def test_conv2d_backward_with_frozen_arguments(trainable_indices: list[int]) -> None:
    case = make_case(*WINOGRAD_SHAPES[1])
    expected = run_forward_backward(reference.conv2d, to_float64(case), 1, 1)[1:]
    leaves = [case[index].requires_grad_() for index in trainable_indices]
    output = ops.conv2d(*case[:3], 1, 1, residual=case[3], scale=case[4])
    for index, grad in zip(
        trainable_indices, torch.autograd.grad(output, leaves, case[5]), strict=True
    ):
        assert_close_to_fp64(grad, expected[index])


@pytest.mark.parametrize("stride", [1, 2])
def test_conv2d_supports_gradient_penalty(stride: int) -> None:
    def compute_penalty_gradient(convolve: ConvFunction, dtype: torch.dtype) -> Tensor:
        input, weight, _, _, scale, _ = (
            tensor.to(dtype) for tensor in make_case(*WINOGRAD_SHAPES[1])
        )
        leaves = input.requires_grad_(), weight.requires_grad_()
        output = convolve(*leaves, None, stride, 1, scale=scale)
        (grad_input,) = torch.autograd.grad(output.square().sum(), input, create_graph=True)
        return torch.autograd.grad(grad_input.square().sum(), weight)[0]

    expected = compute_penalty_gradient(reference.conv2d, torch.float64)
    assert_close_to_fp64(compute_penalty_gradient(ops.conv2d, torch.float32), expected)


@pytest.mark.parametrize("convolve", [ops.conv2d, conv2d_bf16])
@pytest.mark.parametrize("shape", WINOGRAD_SHAPES[-2:] + DIRECT_SHAPES[-3:], ids=str)
def test_conv2d_is_deterministic_across_thread_counts(
    run_at_thread_counts, shape, convolve
) -> None:
    case = make_case(*shape)
    first, *others = run_at_thread_counts(lambda: run_forward_backward(convolve, case, *shape[-2:]))
    for result in others:
        assert all(map(torch.equal, result, first))


def test_conv2d_dispatches_unsupported_cases_to_torch(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.undo()
    input, weight, *_ = make_case(*WINOGRAD_SHAPES[0])
    for arguments in [
        (input[0], weight),
        (input.double(), weight.double()),
        (input, weight[:5]),
        (input[:, :3], weight[:, :3]),
    ]:
        assert torch.equal(ops.conv2d(*arguments), F.conv2d(*arguments))
    for dtype, has_amx in ((torch.float16, False), (torch.bfloat16, True)):
        monkeypatch.setattr(_conv, "_HAS_AMX", has_amx)
        with torch.autocast("cpu", dtype):
            assert torch.equal(ops.conv2d(input, weight), F.conv2d(input, weight))

    class Layers(torch.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return ops.linear(ops.conv2d(x, weight, relu=True).flatten(1), torch.ones(32, 32 * 36))

    assert "ops.daod" not in torch.export.export(Layers(), (input,)).graph_module.code


def test_conv2d_rejects_invalid_arguments() -> None:
    input, weight, bias, residual, *_ = make_case(*WINOGRAD_SHAPES[0])
    for overrides, message in [
        ({"weight": weight[:, :2]}, "weight must have shape"),
        ({"weight": weight[:0]}, "must be positive"),
        ({"bias": bias[:4]}, "bias must have shape"),
        ({"scale": bias.double()}, "scale must be of type"),
        ({"residual": residual}, "residual must have shape"),
        ({"stride": 0}, "stride must be positive"),
        ({"input": input[:, :, :2]}, "are inconsistent"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.conv2d(**{"input": input, "weight": weight} | overrides)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_conv_ops_pass_opcheck(dtype: torch.dtype) -> None:
    input, weight, bias, residual, scale, grad = make_case(1, 8, 16, 5, 6, 3, 2, 1)
    input, residual, grad = (tensor.to(dtype) for tensor in (input, residual, grad))
    torch.library.opcheck(torch.ops.daod.conv_gradients, (grad, input, scale, 3, 3, 2, 1, True))
    for tensor in (input, weight, bias, residual, grad):
        tensor.requires_grad_()
    conv = partial(torch.library.opcheck, torch.ops.daod.conv)
    conv((input, weight, scale, bias, residual, 3, 3, 2, 1, False, True))
    conv((grad, weight, None, None, None, 5, 6, 2, 1, True, False))
