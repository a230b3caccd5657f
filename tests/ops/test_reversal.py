import math

import pytest
import torch

from daod import ops
from tests.ops.support import FEATURE_DTYPES, assert_equal, format_test_id


def compute_fork_gradient(device, grad_detector, grad_domain, coefficient):
    x = torch.zeros(grad_domain.shape, dtype=grad_domain.dtype, device=device, requires_grad=True)
    grads = grad_detector.to(device), grad_domain.to(device)
    return torch.autograd.grad(ops.grad_fork(x, coefficient), x, grads)[0]


@pytest.mark.parametrize("count", [1, 1203, 2048])
@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=format_test_id)
def test_grad_fork_combines_gradients_with_one_rounding(kernel_device, dtype, count):
    grad_detector, grad_domain = torch.randn(2, count).to(dtype)
    accumulation_dtype = torch.promote_types(dtype, torch.float32)
    expected = (grad_detector.to(accumulation_dtype) - 0.3 * grad_domain.to(accumulation_dtype)).to(
        dtype
    )
    assert_equal(compute_fork_gradient(kernel_device, grad_detector, grad_domain, 0.3), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=format_test_id)
def test_grad_fork_rounds_extreme_values(kernel_device, dtype):
    info = torch.finfo(dtype)
    extremes = [math.nan, math.inf, -math.inf, info.max, -info.max, info.tiny, 1 + info.eps, 0]
    values = torch.tensor(extremes * 4).to(dtype)
    expected = (values.float() + 0.5 * values.float()).to(dtype)
    assert_equal(compute_fork_gradient(kernel_device, values, values, -0.5), expected)


def test_grad_fork_accepts_mixed_layouts(kernel_device):
    nchw = torch.randn(2, 4, 3, 5)
    grads = [
        nchw,
        nchw.contiguous(memory_format=torch.channels_last),
        torch.randn(5, 3, 4, 2).permute(3, 2, 1, 0),
        torch.randn(2, 4, 3, 10)[..., ::2],
        torch.randn(1).expand(2, 4, 3, 5),
    ]
    for grad_detector in grads:
        for grad_domain in grads[:2] + grads[3:]:
            assert_equal(
                compute_fork_gradient(kernel_device, grad_detector, grad_domain, 2),
                grad_detector - 2 * grad_domain,
            )


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 1, 2, 2)])
def test_grad_fork_backpropagates_single_branch(kernel_device, shape):
    x = torch.randn(shape, device=kernel_device, requires_grad=True)
    grad = torch.randn(shape, device=kernel_device)
    assert_equal(torch.autograd.grad(ops.grad_fork(x, 2)[0], x, grad)[0], grad)
    assert_equal(torch.autograd.grad(ops.grad_reverse(x, 2), x, grad)[0], -2 * grad)


def test_grad_fork_forward_returns_views():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    for view in (*ops.grad_fork(x), ops.grad_reverse(x)):
        assert (view.data_ptr(), view.shape, view.stride()) == (x.data_ptr(), x.shape, x.stride())


def test_grad_reverse_negates_only_input_gradient(device):
    x = torch.tensor(3.0, device=device, requires_grad=True)
    weight = torch.tensor(5.0, device=device, requires_grad=True)
    coefficient = torch.tensor([0.5], device=device, requires_grad=True)
    (weight * ops.grad_reverse(x, coefficient)).backward()
    assert (x.grad, weight.grad, coefficient.grad) == (-2.5, 3, None)


def test_reverse_gradient_passes_gradcheck(device):
    x, y = (torch.randn(7, dtype=torch.float64, device=device, requires_grad=True) for _ in "xy")
    coefficient = torch.tensor(0.3, dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(torch.ops.daod.reverse_gradient, (x, y, coefficient))
    # Two reversals whose coefficients multiply to 1 have a true gradient.
    assert torch.autograd.gradcheck(lambda x: ops.grad_reverse(ops.grad_reverse(x, 4), 0.25), x)


def test_grad_fork_is_deterministic_across_thread_counts(run_at_thread_counts):
    grad_detector, grad_domain = torch.randn(2, 1_200_001)
    results = run_at_thread_counts(
        lambda: compute_fork_gradient("cpu", grad_detector, grad_domain, 0.3)
    )
    assert_equal(results, [grad_detector - 0.3 * grad_domain] * 3)


def test_grad_reverse_rejects_non_scalar_coefficient():
    with pytest.raises(ValueError, match=r"one element, not shape \[2\]"):
        ops.grad_reverse(torch.zeros(2), torch.ones(2))
