import math
import random

import pytest
import torch
import torchvision

from daod import ops
from tests.ops.support import (
    FEATURE_DTYPES,
    LAYOUTS,
    assert_close_within_rounding,
    assert_equal,
    format_test_id,
    make_random_boxes,
)


def make_random_rois(count, batch_size, extent, max_size):
    return torch.cat(
        [torch.randint(batch_size, (count, 1)), make_random_boxes(count, extent, max_size)], 1
    )


def check_pooling(device, maps, pool, reference_pool, grad_layout=torch.channels_last):
    """Compares outputs and gradients. `reference_pool` runs on the CPU in fp32 or fp64."""
    reference_dtype = torch.promote_types(maps[0].dtype, torch.float32)
    inputs = [level.to(device).detach().requires_grad_() for level in maps]
    reference_inputs = [level.to(reference_dtype).detach().requires_grad_() for level in maps]
    pooled, expected = pool(inputs), reference_pool(reference_inputs)
    assert pooled.dtype == maps[0].dtype
    assert_close_within_rounding(pooled, expected)

    grad = torch.randn(pooled.shape).to(pooled.dtype, memory_format=grad_layout)
    grads = torch.autograd.grad(pooled, inputs, grad.to(device))
    expected_grads = torch.autograd.grad(
        expected, reference_inputs, grad.to(reference_dtype), materialize_grads=True
    )
    for actual_grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_close_within_rounding(actual_grad, expected_grad)
    return pooled, grads


def check_single_level(device, features, rois, *settings, reference=torchvision.ops, **options):
    return check_pooling(
        device,
        [features],
        lambda maps: ops.roi_align(maps[0], rois.to(device), *settings),
        lambda maps: reference.roi_align(maps[0], rois.to(maps[0].dtype), *settings),
        **options,
    )


def test_roi_align_samples_linear_ramp_at_bin_centres(kernel_device):
    ramp = (10 * torch.arange(6.0)[:, None] + torch.arange(6.0))[None, None].to(kernel_device)
    box = torch.tensor([[0.0, 1, 1, 5, 3]], device=kernel_device)
    assert ops.roi_align(ramp, box, (1, 2)).flatten().tolist() == [22, 24]
    assert ops.roi_align(ramp, box, (1, 2), aligned=True).flatten().tolist() == [16.5, 18.5]


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=format_test_id)
def test_roi_align_matches_torchvision_per_dtype_and_layout(kernel_device, dtype, layout):
    channels = 156 if layout == torch.channels_last else 75  # leaves a tail at any SIMD width
    features = torch.randn(1, channels, 9, 11).to(dtype, memory_format=layout)
    rois = make_random_rois(3, 1, 40, 40)
    pooled, (grad,) = check_single_level(
        kernel_device, features, rois, (3, 2), 0.25, 2, grad_layout=layout
    )
    assert pooled.is_contiguous(memory_format=layout)
    assert grad.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("seed", range(12))
def test_roi_align_matches_torchvision_on_random_settings(kernel_device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    shape = rng.randint(1, 2), rng.choice([1, 3, 8, 12]), rng.randint(1, 20), rng.randint(1, 20)
    features = torch.randn(shape).contiguous(memory_format=rng.choice(LAYOUTS))
    scale = rng.choice([1, 0.3, 1 / 16])
    rois = make_random_rois(
        rng.randint(1, 12), shape[0], 20 / scale, rng.choice([2, 15, 60]) / scale
    )
    output_size = rng.randint(1, 10), rng.randint(1, 10)
    settings = output_size, scale, rng.choice([-1, 0, 1, 2, 3]), rng.random() < 0.5
    check_single_level(kernel_device, features, rois, *settings, grad_layout=rng.choice(LAYOUTS))


@pytest.mark.parametrize(
    ("size", "count", "output_size"),
    [((4, 150), 4, (1, 2)), ((7, 10), 2, (35, 3)), ((6, 7), 300, 1)],
    ids=["wide_bins", "many_bins", "many_boxes"],
)
def test_roi_align_handles_sizes_exceeding_weight_tables(kernel_device, size, count, output_size):
    features = torch.randn(1, 4, *size).contiguous(memory_format=torch.channels_last)
    rois = make_random_rois(count, 1, min(size), max(size))
    rois[0, 1:] = torch.tensor([0, 0, size[1], size[0]])
    check_single_level(kernel_device, features, rois, output_size)


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
def test_roi_align_accepts_strided_features(kernel_device, layout):
    features = torch.randn(2, 12, 10, 16).contiguous(memory_format=layout)
    rois = make_random_rois(4, 2, 8, 8)
    check_pooling(
        kernel_device,
        [features],
        lambda maps: ops.roi_align(maps[0][:, 1:9, 2:, ::2], rois.to(kernel_device), 2),
        lambda maps: torchvision.ops.roi_align(maps[0][:, 1:9, 2:, ::2], rois, 2),
    )


def test_multiscale_roi_align_assigns_levels_like_torchvision(kernel_device):
    maps = [torch.randn(2, 4, 128 // stride, 128 // stride) for stride in (8, 16, 32)]
    boundaries = torch.tensor([[0, 0, size, size] for size in (31.99, 32, 63.99, 64, 500)])
    boxes = [boundaries, make_random_boxes(10, 128, 100)]
    settings = {"canonical_level": 4, "sampling_ratio": 2}
    pyramid = torchvision.ops.MultiScaleRoIAlign(list("abc"), 3, canonical_scale=32, **settings)
    on_device = [image_boxes.to(kernel_device) for image_boxes in boxes]
    check_pooling(
        kernel_device,
        maps,
        lambda maps: ops.multiscale_roi_align(
            maps, on_device, 3, [1 / 8, 1 / 16, 1 / 32], canonical_size=32, **settings
        ),
        lambda maps: pyramid(dict(zip("abc", maps, strict=True)), boxes, [(128, 128)] * 2),
    )


def test_multiscale_roi_align_uses_explicit_levels(kernel_device):
    maps = [torch.randn(1, 4, size, size, device=kernel_device) for size in (8, 4)]
    rois = torch.tensor([[0.0, 4, 8, 16, 20], [0, 8, 0, 32, 24]], device=kernel_device)
    levels = torch.tensor([0, 1], device=kernel_device)
    pooled = ops.multiscale_roi_align(maps, rois, 3, [1 / 4, 1 / 8], 1, True, levels=levels)
    assert_equal(pooled, torch.stack([maps[0][0, :, 2:5, 1:4], maps[1][0, :, :3, 1:]]))


@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_roi_align_returns_zeros_for_invalid_rois(kernel_device, sampling_ratio):
    nan, inf = math.nan, math.inf
    boxes = [[nan, 0, 4, 4], [0, 0, inf, 4], [0, -inf, 4, 4], [0, 0, 1e30, 4], [-90, 0, -50, 4]]
    rows = [[0, *box] for box in boxes] + [[i, 0, 0, 4, 4] for i in (-1, 2, nan, 1e20, 0, 0)]
    levels = torch.tensor([0] * 9 + [-1, 1], device=kernel_device)
    features = torch.randn(2, 4, 6, 6, device=kernel_device, requires_grad=True)
    rois = torch.tensor(rows, device=kernel_device)
    pooled = ops.multiscale_roi_align([features], rois, 2, [1.0], sampling_ratio, levels=levels)
    pooled.sum().backward()
    assert_equal(pooled, torch.zeros(11, 4, 2, 2))
    assert_equal(features.grad, torch.zeros(2, 4, 6, 6))


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_matches_reference_on_degenerate_boxes(kernel_device, aligned):
    rois = torch.tensor([[0, -3e4, 1, 3e4, 4], [0, 2, 2, 2, 2], [0, 5, 4, 1, 0.5]])
    for sampling_ratio in (-1, 3):
        features = torch.randn(1, 4, 6, 6, dtype=torch.float64)
        check_single_level(
            kernel_device, features, rois, 3, 1, sampling_ratio, aligned, reference=ops.reference
        )


def test_roi_align_confines_infinite_gradient_to_its_bin(kernel_device):
    features = torch.randn(1, 4, 8, 8, device=kernel_device, requires_grad=True)
    box = torch.tensor([[0.0, 0, 0, 8, 8]], device=kernel_device)
    grad = torch.ones(1, 4, 2, 2, device=kernel_device)
    grad[..., 0, 0] = math.inf
    ops.roi_align(features, box, 2, aligned=True).backward(grad)
    assert features.grad[..., :4, :4].isinf().all()
    assert features.grad.isfinite().sum() == 4 * 48


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 4, 5, 5), 0), ((0, 4, 5, 5), 1), ((1, 0, 5, 5), 1), ((1, 4, 0, 5), 1)]
)
def test_roi_align_handles_empty_input(kernel_device, shape, count):
    features = torch.randn(shape, device=kernel_device, requires_grad=True)
    pooled = ops.roi_align(features, make_random_rois(count, 1, 5, 5).to(kernel_device), 2)
    pooled.sum().backward()
    assert_equal(pooled, torch.zeros(count, shape[1], 2, 2))
    assert_equal(features.grad, torch.zeros(shape))


@pytest.mark.parametrize("layout", LAYOUTS, ids=format_test_id)
def test_roi_align_is_deterministic_across_thread_counts(device, run_at_thread_counts, layout):
    maps = [torch.randn(2, 19, size, size).to(device, memory_format=layout) for size in (70, 35)]
    maps = [level.requires_grad_() for level in maps]
    rois = make_random_rois(200, 2, 280, 250).to(device)
    grad = torch.randn(200, 19, 7, 7, device=device)

    def run():
        pooled = ops.multiscale_roi_align(maps, rois, 7, [1 / 4, 1 / 8])
        return pooled, *torch.autograd.grad(pooled, maps, grad)

    first, *others = run_at_thread_counts(run)
    assert_equal(others, [first, first])
    check_pooling(
        device,
        [level.detach().cpu() for level in maps],
        lambda maps: ops.multiscale_roi_align(maps, rois, 7, [1 / 4, 1 / 8]),
        lambda maps: ops.reference.multiscale_roi_align(maps, rois.cpu(), 7, [1 / 4, 1 / 8]),
    )


def test_roi_align_passes_gradcheck(device):
    maps = [torch.randn(1, 2, n, n, dtype=torch.float64, device=device) for n in (5, 3)]
    rois = make_random_rois(4, 1, 20, 20).to(device)
    levels = torch.tensor([0, 1, 1, 0], device=device)
    assert torch.autograd.gradcheck(
        lambda *maps: ops.multiscale_roi_align(maps, rois, 2, [1 / 4, 1 / 8], levels=levels),
        [level.requires_grad_() for level in maps],
    )


def test_roi_align_rejects_second_derivative():
    features = torch.randn(1, 2, 5, 5, requires_grad=True)
    pooled = ops.roi_align(features, make_random_rois(2, 1, 5, 5), 2)
    (grad,) = torch.autograd.grad(pooled.square().sum(), features, create_graph=True)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        grad.sum().backward()


def test_roi_align_keeps_fp32_boxes_under_autocast(device):
    features = torch.randn(1, 4, 4, 600, device=device).bfloat16()
    box = torch.tensor([[0, 2001.0, 1, 2013, 9]], device=device)  # bf16 spacing is 8 here
    with torch.autocast(device.type, torch.bfloat16):
        pooled = ops.roi_align(features, box, 3, 0.25)
    assert pooled.dtype == torch.bfloat16
    assert_close_within_rounding(
        pooled, torchvision.ops.roi_align(features.cpu().float(), box.cpu(), 3, 0.25)
    )


FEATURE_MAP = torch.zeros(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": []}, "one or more tensors"),
        ({"features": [FEATURE_MAP[0]]}, r"\[B, C, H, W\]"),
        ({"features": [FEATURE_MAP.long()]}, "features must be float32"),
        (
            {"features": [FEATURE_MAP, FEATURE_MAP[:, :1]], "scales": [1, 1]},
            r"shape \[1, 2, \*, \*\]",
        ),
        ({"features": [FEATURE_MAP, FEATURE_MAP.half()], "scales": [1, 1]}, "type Float, not Half"),
        ({"features": [FEATURE_MAP] * 9, "scales": [1] * 9}, "1 to 8"),
        ({"boxes": torch.zeros(3, 4)}, r"boxes must have shape \[\*, 5\], not \[3, 4\]"),
        ({"boxes": [torch.zeros(3, 5)]}, r"\[k, 4\]"),
        ({"boxes": [torch.zeros(3, 4)] * 2}, "2 tensors, but the batch size is 1"),
        ({"output_size": 0}, "output_size must be positive"),
        ({"scales": [1, 1]}, "one entry per feature map"),
        ({"scales": [0]}, "scales must be positive"),
        ({"sampling_ratio": 10**6}, "at most 1024"),
        ({"levels": torch.zeros(2, dtype=torch.int64)}, r"levels must have shape \[3\]"),
    ],
)
def test_roi_align_rejects_invalid_arguments(overrides, message):
    arguments = {
        "features": [FEATURE_MAP],
        "boxes": torch.zeros(3, 5),
        "output_size": 2,
        "scales": [1],
    }
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.multiscale_roi_align(**arguments | overrides)
