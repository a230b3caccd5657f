import math
import random

import pytest
import torch

from daod import ops
from tests.ops.support import (
    FEATURE_DTYPES,
    LAYOUTS,
    assert_close_within_rounding,
    assert_equal,
    format_test_id,
)


def make_case(shape, output_count, dtype=torch.float32, layout=torch.channels_last):
    batch_size, channels, height, width = shape
    hidden = torch.randn(shape).to(dtype, memory_format=layout)
    weight = torch.randn(output_count, channels) / max(channels, 1) ** 0.5
    sizes = torch.stack([torch.randint(size + 2, (batch_size,)) for size in (height, width)], 1)
    sizes[:1] = torch.tensor([height, width])
    return [
        hidden,
        weight,
        torch.randn(output_count),
        torch.randint(max(output_count, 2), (batch_size,)),
        sizes,
    ]


def run_forward_backward(function, case, device="cpu", dtype=None):
    case = [None if x is None else x.to(device) for x in case]
    if dtype is not None:
        case[:3] = [None if x is None else x.to(dtype) for x in case[:3]]
    case[:3] = [None if x is None else x.detach().requires_grad_() for x in case[:3]]
    loss, means = function(*case)
    mean_weights = torch.arange(means.numel(), device=device).view_as(means) % 3 - 0.5
    total = 1.5 * loss + (mean_weights * means).sum()
    return loss, means, *torch.autograd.grad(total, [x for x in case[:3] if x is not None])


def check_against_reference(device, case):
    actual_results = run_forward_backward(ops.patch_domain_loss, case, device)
    expected_results = run_forward_backward(
        ops.reference.patch_domain_loss, case, dtype=torch.float64
    )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_close_within_rounding(actual, expected)
    return actual_results


def test_patch_loss_binary_matches_closed_form(kernel_device):
    # Logits of log 3 and 0 (after the ReLU) are probabilities of 3/4 and 1/2 for domain 1.
    hidden = torch.tensor([[math.log(3), -7], [math.log(3), 99]], device=kernel_device).view(
        2, 1, 1, 2
    )
    hidden.requires_grad_()
    domains, sizes = (torch.tensor(x, device=kernel_device) for x in ([1, 0], [[1, 2], [1, 1]]))
    loss, means = ops.patch_domain_loss(hidden, hidden.new_ones(1, 1), None, domains, sizes)
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(3 / 4 * 1 / 2 * 1 / 4) / 3)
    assert means.flatten().tolist() == pytest.approx([5 / 8, 3 / 4])
    assert hidden.grad.flatten().tolist() == pytest.approx([-1 / 4 / 3, 0, 3 / 4 / 3, 0])


def test_patch_loss_multiclass_matches_closed_form(kernel_device):
    hidden = torch.ones(1, 1, 1, 1, device=kernel_device)
    bias = torch.tensor([1.0, 2, 5], device=kernel_device).log()
    domains = torch.tensor([1], device=kernel_device)
    loss, means = ops.patch_domain_loss(hidden, hidden.new_ones(3, 1), bias, domains)
    assert loss.item() == pytest.approx(math.log(4))
    assert means[0].tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8])


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=format_test_id)
def test_patch_loss_matches_reference_per_dtype_and_layout(kernel_device, dtype, layout):
    output_count = 1 if layout == torch.channels_last else 2
    loss, means, grad, *_ = check_against_reference(
        kernel_device, make_case((2, 156, 3, 7), output_count, dtype, layout)
    )
    assert loss.dtype == means.dtype == torch.promote_types(dtype, torch.float32)
    assert grad.dtype == dtype
    assert grad.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("seed", range(8))
def test_patch_loss_matches_reference_on_random_shapes(kernel_device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape = rng.randint(1, 4), rng.choice([1, 7, 24, 35]), rng.randint(1, 9), rng.randint(1, 9)
    case = make_case(shape, [1, 2, 5, 11][seed % 4], layout=rng.choice(LAYOUTS))
    for optional_index in (2, 4):
        case[optional_index] = rng.choice([None, case[optional_index]])
    check_against_reference(kernel_device, case)


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
@pytest.mark.parametrize("shape", [(40, 16, 1, 1), (1, 4, 19, 17)], ids=["instances", "one_map"])
def test_patch_loss_handles_many_patches(kernel_device, shape, layout):
    check_against_reference(kernel_device, make_case(shape, 1, layout=layout))


@pytest.mark.parametrize("output_count", [1, 3])
def test_patch_loss_is_finite_for_saturated_logits(kernel_device, output_count):
    case = make_case((2, 4, 2, 2), output_count)
    case[0] *= 1e4
    loss, means = ops.patch_domain_loss(*(x.to(kernel_device) for x in case))
    for actual, expected in zip((loss, means), ops.reference.patch_domain_loss(*case), strict=True):
        assert_close_within_rounding(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
def test_patch_loss_ignores_padding(kernel_device, layout):
    case = make_case((1, 20, 5, 5), 2, layout=layout)
    case[4] = torch.tensor([[4, 3]])
    expected = run_forward_backward(ops.patch_domain_loss, case, kernel_device)
    case[0][:, :, 4:] = case[0][:, :, :, 3:] = math.nan
    assert_equal(run_forward_backward(ops.patch_domain_loss, case, kernel_device), expected)


@pytest.mark.parametrize("shape", [(0, 4, 2, 2), (2, 4, 0, 2), (2, 0, 2, 2), (2, 4, 2, 2)])
def test_patch_loss_is_zero_without_valid_patches(kernel_device, shape):
    case = make_case(shape, 2)
    case[4] = -case[4]
    for result in run_forward_backward(ops.patch_domain_loss, case, kernel_device):
        assert_equal(result, torch.zeros_like(result))


@pytest.mark.parametrize(
    ("output_count", "domain", "value"), [(1, 2, 1), (3, -1, 1), (1, 0, math.nan)]
)
def test_patch_loss_is_nan_for_invalid_domain_or_nan_feature(
    kernel_device, output_count, domain, value
):
    case = make_case((1, 20, 1, 1), output_count)
    case[0][0, 0], case[3][0] = value, domain
    assert ops.patch_domain_loss(*(x.to(kernel_device) for x in case))[0].isnan()


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
def test_patch_loss_is_deterministic_across_thread_counts(device, run_at_thread_counts, layout):
    case = make_case((3, 64, 50, 60), 3, layout=layout)
    first, *others = run_at_thread_counts(lambda: check_against_reference(device, case))
    assert_equal(others, [first, first])


@pytest.mark.parametrize("output_count", [1, 3])
def test_patch_loss_passes_gradcheck(device, output_count):
    *parameters, domains, sizes = (x.to(device) for x in make_case((2, 3, 2, 3), output_count))
    assert torch.autograd.gradcheck(
        lambda *parameters: ops.patch_domain_loss(*parameters, domains, sizes),
        [x.double().requires_grad_() for x in parameters],
    )


def test_patch_loss_stays_fp32_under_autocast(device):
    case = [x.to(device) for x in make_case((2, 8, 3, 3), 1, torch.bfloat16)]
    with torch.autocast(device.type, torch.bfloat16):
        results = ops.patch_domain_loss(*case)
    assert_equal(results, ops.patch_domain_loss(*case))


@pytest.mark.parametrize(
    ("argument_index", "value", "message"),
    [
        (0, torch.zeros(2, 4), r"hidden must have shape \[B, C, H, W\]"),
        (1, torch.zeros(1, 5), r"weight must have shape \[\*, 4\], not \[1, 5\]"),
        (1, torch.zeros(0, 4), "at least one row"),
        (2, torch.zeros(2), r"bias must have shape \[1\]"),
        (3, torch.zeros(2), "domains must be of type Long"),
        (4, torch.zeros(2).long(), r"sizes must have shape \[2, 2\]"),
    ],
)
def test_patch_loss_rejects_invalid_arguments(argument_index, value, message):
    case = make_case((2, 4, 3, 3), 1)
    case[argument_index] = value
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.patch_domain_loss(*case)
