"""Tests the int16 inference ops against torch in fp64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from daod import ops

ACTIVATIONS = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu}
# Batch size, input channels, output channels, height, width, kernel size, stride, padding.
CONV_SHAPES = [
    (1, 1, 1, 1, 1, 1, 1, 0),
    (2, 3, 16, 21, 18, 7, 2, 3),  # an odd fan-in
    (2, 40, 24, 9, 10, 1, 2, 0),  # input pixels that no window covers
    (1, 8, 7, 4, 5, 2, 3, 3),  # windows wholly in the padding
    (1, 8, 7, 4, 5, 1, 1, 1),  # a pointwise kernel with padding
    (1, 301, 270, 5, 7, 1, 1, 0),  # several column groups
    (3, 9, 50, 23, 22, 3, 2, 1),  # several row blocks
]
# Batch size, queries, keys, heads, head size.
ATTENTION_SHAPES = [(1, 1, 1, 1, 1), (2, 50, 50, 3, 64), (1, 13, 131, 2, 32), (2, 7, 33, 2, 21)]


def assert_rows_close(actual, expected, tolerance=1e-3):
    """Compares the relative L2 error of each vector along the last dimension."""
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1) + 1e-12).all()


def run_reference_attention(query, key, value, key_bias=None, scale=None):
    heads = [tensor.double().transpose(1, 2) for tensor in (query, key, value)]
    mask = None if key_bias is None else key_bias.double()[:, None, None]
    return F.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(1, 2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", CONV_SHAPES, ids=str)
def test_conv_matches_torch(cpu_backend, shape, activation):
    batch_size, in_channels, out_channels, height, width, kernel_size, stride, padding = shape
    input = torch.randn(batch_size, in_channels, height, width)
    weight = torch.randn(out_channels, in_channels, kernel_size, kernel_size)
    weight /= weight[0].numel() ** 0.5
    bias = torch.randn(out_channels)
    expected = F.conv2d(input.double(), weight.double(), bias.double(), stride, padding)
    residual = torch.randn(expected.shape)
    layer = ops.quantize_layer(weight, bias)
    actual = ops.quantized_conv2d(
        input, layer, stride, padding, residual=residual, activation=activation
    )
    expected = ACTIVATIONS[activation](expected + residual).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1.5e-3)


def test_linear_applies_layer_norm(cpu_backend):
    input = (torch.randn(2, 5, 75) + 100) * torch.logspace(-4, 3, 5)[:, None]
    input[0, 0] = 0
    weight = torch.randn(33, 75)
    actual = ops.quantized_linear(input, ops.quantize_layer(weight), norm_epsilon=1e-5)
    assert_rows_close(actual, F.layer_norm(input.double(), [75], eps=1e-5) @ weight.double().T)


@pytest.mark.parametrize("depth", [2, 384, 4099])
def test_linear_does_not_overflow_for_parallel_vectors(cpu_backend, depth):
    one_hot = F.one_hot(torch.tensor(1), depth)
    rows = torch.stack([torch.ones(depth), -torch.ones(depth), one_hot, torch.randn(depth)])
    rows = torch.cat([rows * 1e-6, rows * 1e6])
    actual = ops.quantized_linear(rows, ops.quantize_layer(rows))
    norms = rows.double().norm(dim=1)
    errors = (actual - rows.double() @ rows.double().T) / norms.outer(norms)
    assert errors.abs().max() < 2e-3


def test_gelu_matches_torch(cpu_backend):
    bias = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e30, 1e30, torch.nan])])
    layer = ops.quantize_layer(torch.zeros(len(bias), 2), bias)
    actual = ops.quantized_linear(torch.ones(2), layer, activation="gelu")
    expected = F.gelu(bias.double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_input_affects_only_its_row(cpu_backend, value):
    input, layer = torch.randn(7, 40), ops.quantize_layer(torch.randn(9, 40))
    input[2, 3] = value
    output = ops.quantized_linear(input, layer, activation="relu")
    assert output.isnan().sum(1).tolist() == [0, 0, 9, 0, 0, 0, 0]

    tokens = torch.randn(3, 2, 5, 1, 8)
    for index in range(3):
        corrupt = tokens.clone()
        corrupt[index, 0, 1, 0, 0] = value
        output = ops.quantized_attention(*corrupt)
        assert output[0].isnan().any()
        assert output[1].isfinite().all()


@pytest.mark.parametrize("shape", ATTENTION_SHAPES, ids=str)
@pytest.mark.parametrize("scale", [None, 1.0])
def test_attention_matches_torch(cpu_backend, shape, scale):
    batch_size, query_count, key_count, head_count, head_size = shape
    query = torch.randn(batch_size, head_count, query_count, head_size).transpose(1, 2)
    key, value = torch.randn(batch_size, key_count, 2, head_count, head_size).unbind(2)
    key_bias = torch.randn(batch_size, key_count)
    key_bias[:, 1::3] = -torch.inf
    key_bias[:, 2::5] = torch.finfo(torch.float32).min
    for bias in (None, key_bias):
        actual = ops.quantized_attention(query, key, value, bias, scale)
        assert_rows_close(actual, run_reference_attention(query, key, value, bias, scale), 2e-3)


def test_results_are_independent_of_batch_and_thread_count(cpu_backend, run_at_thread_counts):
    tokens, layer = torch.randn(3, 67, 128), ops.quantize_layer(torch.randn(384, 128))

    def run_layer(tokens):
        qkv = ops.quantized_linear(tokens, layer, norm_epsilon=1e-6, activation="gelu")
        return ops.quantized_attention(*qkv.unflatten(2, (3, 2, 64)).unbind(2))

    expected = run_layer(tokens)
    for batch in (slice(0, 3), slice(1, 2), slice(0, 0)):
        for actual in run_at_thread_counts(lambda batch=batch: run_layer(tokens[batch])):
            assert torch.equal(actual, expected[batch])


def test_invalid_arguments_raise():
    layer, tokens = ops.quantize_layer(torch.randn(4, 6, 3, 3)), torch.randn(1, 2, 3, 4)
    with pytest.raises(ValueError, match="weight must be"):
        ops.quantize_layer(torch.randn(4, 6, 3, 1))
    with pytest.raises(ValueError, match="bias must be"):
        ops.quantize_layer(torch.randn(4, 6), torch.randn(3))
    with pytest.raises(RuntimeError, match="words"):
        ops.quantized_conv2d(torch.randn(1, 8, 5, 5), layer)
    with pytest.raises(RuntimeError, match="kernel_size"):
        ops.quantized_conv2d(torch.randn(1, 6, 2, 5), layer)
    with pytest.raises(RuntimeError, match="residual"):
        ops.quantized_conv2d(torch.randn(1, 6, 5, 5), layer, residual=torch.randn(1, 4, 5, 5))
    with pytest.raises(RuntimeError, match="value"):
        ops.quantized_attention(tokens, tokens, tokens[:, :1])
    with pytest.raises(RuntimeError, match="key count"):
        ops.quantized_attention(tokens, tokens[:, :0], tokens[:, :0])
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        ops.quantized_attention(tokens.requires_grad_(), tokens, tokens).sum().backward()


def test_fake_kernels_match_real_kernels():
    weight, tokens = torch.randn(35, 27), torch.randn(2, 5, 6, 3)
    layer = ops.quantize_layer(weight)
    for name, arguments in {
        "quantize_weight": (weight,),
        "quantized_conv": (tokens, *layer[:3], None, 3, 2, 1, None, 1),
        "quantized_attention": (tokens, tokens, tokens, None, 1.0),
    }.items():
        op = getattr(torch.ops.daod, name)
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_weight_cache_rebuilds_only_after_a_weight_changes():
    cache, module = ops.WeightCache(), nn.Linear(3, 2)

    def get_value(module):
        return cache.get_value(module, module.parameters(), module.weight.detach().clone)

    previous = get_value(module)
    assert get_value(module) is previous
    for modify in (
        lambda: module.weight.detach().mul_(2),
        lambda: module.load_state_dict(nn.Linear(3, 2).state_dict()),
        lambda: module.load_state_dict(nn.Linear(3, 2).state_dict(), assign=True),
        lambda: module.half().float(),
    ):
        modify()
        assert torch.equal(get_value(module), module.weight)
    with torch.inference_mode():
        duplicate = copy.deepcopy(module)
        assert torch.equal(get_value(duplicate), module.weight)
