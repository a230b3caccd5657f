import math
import random

import pytest
import torch
import torchvision

from daod import ops
from tests.ops.support import FEATURE_DTYPES, assert_equal, format_test_id, make_random_boxes


def run_nms(device, boxes, scores, iou_threshold=0.5):
    boxes, scores = (torch.tensor(x, dtype=torch.float32, device=device) for x in (boxes, scores))
    return ops.nms(boxes, scores, iou_threshold).tolist()


def run_groupwise_nms(boxes, scores, groups, iou_threshold):
    """Runs torchvision's `nms` per group, and sorts the kept indices by score, then by index."""
    is_kept = torch.zeros(len(boxes), dtype=torch.bool)
    for group in groups.unique():
        members = torch.where(groups == group)[0]
        is_kept[members[torchvision.ops.nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


def check_segmented_nms(device, boxes, scores, groups, iou_threshold, max_output, score_threshold):
    on_device = (x.to(device) for x in (boxes, scores, groups))
    indices, counts = ops.segmented_nms(*on_device, iou_threshold, max_output, score_threshold)
    assert indices.shape == (len(boxes), max_output)
    for image in range(len(boxes)):
        candidates = torch.where(scores[image] > score_threshold)[0]
        kept_indices = run_groupwise_nms(
            *(x[image, candidates] for x in (boxes, scores, groups)), iou_threshold
        )
        expected = candidates[kept_indices][:max_output].tolist()
        assert counts[image] == len(expected)
        assert indices[image].tolist() == expected + [0] * (max_output - len(expected))


def test_nms_suppressed_box_does_not_suppress(kernel_device):
    chain = [[x, 0, x + 10, 10] for x in range(0, 3 * 150, 3)]  # each overlaps only the next
    assert run_nms(kernel_device, chain, range(150, 0, -1)) == list(range(0, 150, 2))


def test_nms_breaks_ties_by_index(kernel_device):
    assert run_nms(kernel_device, [[0, 0, 4, 4]] * 2 + [[9, 9, 12, 12]] * 2, [1, 1, -0.0, 0.0]) == [
        0,
        2,
    ]


def test_nms_iou_threshold_is_strict(kernel_device):
    half_overlapping = [[0, 0, 4, 4], [0, 0, 4, 2]]
    assert run_nms(kernel_device, half_overlapping, [2, 1], 0.5) == [0, 1]
    assert run_nms(kernel_device, half_overlapping, [2, 1], 0.5 - 1e-12) == [0]


@pytest.mark.parametrize("iou_threshold", [-0.1, 0, 0.3, 0.5, 0.7, 1])
def test_nms_matches_torchvision_with_ties(kernel_device, iou_threshold):
    boxes = make_random_boxes(300, 20, 8).round()
    boxes[:, 2:] += 1
    scores = torch.randint(-5, 5, (300,)).float()
    actual = ops.nms(boxes.to(kernel_device), scores.to(kernel_device), iou_threshold)
    assert_equal(actual, torchvision.ops.nms(boxes, scores, iou_threshold))


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=format_test_id)
def test_nms_computes_in_fp32_for_all_dtypes(kernel_device, dtype):
    boxes = make_random_boxes(100, 900, 800).to(dtype)  # areas overflow fp16
    scores = torch.rand(100).to(dtype)
    actual = ops.nms(boxes.to(kernel_device), scores.to(kernel_device), 0.5)
    assert_equal(actual, torchvision.ops.nms(boxes.float(), scores.float(), 0.5))


def test_nms_preserves_fp64_score_order():
    scores = torch.tensor([1, 1 + 1e-12, math.nan], dtype=torch.float64)
    assert ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 3).double(), scores, 0.5).tolist() == [1]


def test_batched_nms_accepts_any_int64_category(kernel_device):
    boxes, scores = make_random_boxes(400) - 200, torch.rand(400)  # and coordinates may be negative
    groups = torch.tensor([0, 128, -1, 2**32, -(2**63)])[torch.randint(5, (400,))]
    actual = ops.batched_nms(
        boxes.to(kernel_device), scores.to(kernel_device), groups.to(kernel_device), 0.3
    )
    assert_equal(actual, run_groupwise_nms(boxes, scores, groups, 0.3))


def test_nms_non_finite_values_do_not_affect_other_boxes(kernel_device):
    nan, inf = math.nan, math.inf
    box = [0, 0, 4, 4]
    boxes = [box, [nan, 0, 4, 4], [0, 0, 4, nan], [-inf, 0, inf, 4], [4, 4, 0, 0], box, box]
    assert run_nms(kernel_device, boxes, [nan, inf, 5, 4, 3, 2, 1]) == [1, 2, 3, 4, 5]
    assert run_nms(kernel_device, [box], [-inf]) == [0]


@pytest.mark.parametrize("seed", range(10))
def test_segmented_nms_matches_torchvision_per_image(kernel_device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    batch_size, box_count = rng.randint(1, 3), rng.choice([1, 63, 64, 65, 200, 450])
    boxes = make_random_boxes(batch_size * box_count, 100, rng.choice([10, 60])).view(
        batch_size, box_count, 4
    )
    scores = torch.randn(batch_size, box_count)
    scores[torch.rand(batch_size, box_count) < 0.1] = rng.choice([math.nan, -math.inf])
    groups = torch.randint(rng.choice([1, 5, 90]), (batch_size, box_count))
    options = rng.random(), rng.choice([1, 30, 500]), rng.choice([-math.inf, 0.5])
    check_segmented_nms(kernel_device, boxes, scores, groups, *options)


def test_segmented_nms_spans_multiple_chunks(kernel_device):
    box_count = 4096 + 300  # more than one chunk of the CUDA kernel
    boxes = make_random_boxes(box_count, 300, 60)[None]
    check_segmented_nms(
        kernel_device,
        boxes,
        torch.rand(1, box_count),
        torch.randint(2, (1, box_count)),
        0.4,
        3000,
        0,
    )


@pytest.mark.parametrize("max_output", [50, 6000])
def test_segmented_nms_handles_rpn_sized_batch(device, max_output):
    boxes = make_random_boxes(2 * 13000, 500, 90).view(2, -1, 4)
    scores = torch.rand(2, 13000) - torch.tensor([[0], [0.6]])
    check_segmented_nms(device, boxes, scores, torch.randint(3, (2, 13000)), 0.5, max_output, 0)


@pytest.mark.parametrize(
    ("batch_size", "box_count", "max_output"), [(0, 5, 3), (2, 0, 3), (2, 5, 0), (2, 5, 3)]
)
def test_segmented_nms_returns_zeros_when_nothing_is_kept(
    kernel_device, batch_size, box_count, max_output
):
    boxes = torch.zeros(batch_size, box_count, 4, device=kernel_device)
    scores = torch.full((batch_size, box_count), -math.inf, device=kernel_device)
    zeros = torch.zeros(batch_size, max_output + 1, dtype=torch.int64)
    assert_equal(
        ops.segmented_nms(boxes, scores, None, 0.5, max_output), (zeros[:, 1:], zeros[:, 0])
    )


def test_nms_handles_empty_input(kernel_device):
    boxes = torch.zeros(0, 4, device=kernel_device)
    assert_equal(ops.nms(boxes, boxes[:, 0], 0.5), torch.zeros(0, dtype=torch.int64))


def test_segmented_nms_accepts_strided_inputs(kernel_device):
    detections = (
        torch.cat([make_random_boxes(120), torch.rand(120, 1)], 1).view(60, 2, 5).transpose(0, 1)
    )
    groups = torch.arange(60).remainder(2).expand(2, -1)
    on_device = detections.to(kernel_device)
    assert_equal(
        ops.segmented_nms(
            on_device[..., :4], on_device[..., 4], groups.to(kernel_device), 0.3, 40, 0.2
        ),
        ops.reference.segmented_nms(detections[..., :4], detections[..., 4], groups, 0.3, 40, 0.2),
    )


def test_nms_rejects_invalid_arguments():
    boxes, scores = torch.zeros(1, 3, 4), torch.zeros(1, 3)
    with pytest.raises(ValueError, match=r"not \[3, 4\] and \[2\]"):
        ops.nms(boxes[0], scores[0, :2], 0.5)
    with pytest.raises(RuntimeError, match=r"scores must have shape \[1, 3\], not \[3\]"):
        ops.segmented_nms(boxes, scores[0], None, 0.5, 1)
    with pytest.raises(RuntimeError, match="groups must be of type Long"):
        ops.segmented_nms(boxes, scores, scores, 0.5, 1)
    with pytest.raises(RuntimeError, match="max_output must not be negative"):
        ops.segmented_nms(boxes, scores, None, 0.5, -1)
    with pytest.raises(RuntimeError, match="iou_threshold must not be NaN"):
        ops.segmented_nms(boxes, scores, None, math.nan, 1)
