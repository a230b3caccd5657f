import math
import random

import pytest
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from daod import ops
from daod.ops import BACKGROUND, IGNORED
from tests.ops.support import assert_equal, make_random_boxes


def match_intervals(device, intervals, gt_intervals, labels, allow_low_quality=False):
    """Matches boxes of height 1, given as (x1, x2) intervals, with thresholds 0.25 and 0.75."""
    boxes, gt_boxes = (
        torch.tensor([[x1, 0.0, x2, 1.0] for x1, x2 in x_ranges], device=device).view(1, -1, 4)
        for x_ranges in (intervals, gt_intervals)
    )
    labels = torch.tensor([labels], dtype=torch.int64, device=device)
    arguments = boxes, gt_boxes, labels, 0.25, 0.75, allow_low_quality
    matches = ops.match_boxes(*arguments)
    assert_equal(matches, ops.reference.match_boxes(*arguments))
    return matches[0].tolist()


def test_match_boxes_thresholds_are_inclusive_lower_bounds(kernel_device):
    intervals = [(0, 1), (0, 2), (0, 5), (0, 6), (9, 12)]
    assert match_intervals(kernel_device, intervals, [(0, 8)], [1]) == [
        BACKGROUND,
        IGNORED,
        IGNORED,
        0,
        -1,
    ]


def test_match_boxes_skips_padding_and_breaks_ties_by_index(kernel_device):
    assert match_intervals(kernel_device, [(0, 8)], [(0, 8)] * 3, [0, 4, 2]) == [1]


def test_match_boxes_low_quality_keeps_ties_and_requires_overlap(kernel_device):
    intervals = [(0, 1), (7, 8), (3, 3.5), (20, 30)]
    assert match_intervals(kernel_device, intervals, [(90, 99), (0, 8)], [1, 1], True) == [
        1,
        1,
        -1,
        -1,
    ]


def test_match_boxes_ignore_region_overrides_only_background(kernel_device):
    intervals = [(8, 12), (9, 13), (0, 4), (5, 5)]
    assert match_intervals(kernel_device, intervals, [(0, 10), (0, 4)], [-1, 1]) == [
        IGNORED,
        -1,
        1,
        -1,
    ]
    assert match_intervals(kernel_device, intervals, [(0, 10)], [-1], True) == [
        IGNORED,
        -1,
        IGNORED,
        -1,
    ]


def test_match_boxes_treats_invalid_boxes_as_non_overlapping(kernel_device):
    invalid = [(math.nan, 8), (0, math.nan), (8, 0), (-math.inf, math.inf)]
    assert match_intervals(
        kernel_device, [*invalid, (0, 8)], [*invalid, (0, 8)], [1] * 5, True
    ) == [-1] * 4 + [4]
    assert match_intervals(kernel_device, [(0, 8)], invalid[:3], [-1] * 3) == [BACKGROUND]


@pytest.mark.parametrize(
    ("batch_size", "box_count", "gt_count"), [(0, 3, 2), (2, 0, 2), (2, 3, 0), (2, 3, 2)]
)
def test_match_boxes_returns_background_without_objects(
    kernel_device, batch_size, box_count, gt_count
):
    labels = torch.zeros(batch_size, gt_count, dtype=torch.int64, device=kernel_device)
    boxes, gt_boxes = (
        make_random_boxes(box_count).to(kernel_device),
        torch.zeros(batch_size, gt_count, 4, device=kernel_device),
    )
    matches = ops.match_boxes(boxes, gt_boxes, labels, 0, 0, True)
    assert_equal(matches, torch.full((batch_size, box_count), BACKGROUND))


@pytest.mark.parametrize("seed", range(8))
def test_match_boxes_matches_torchvision(kernel_device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    box_count, gt_count = rng.choice([7, 513, 1300]), rng.randint(1, 9)
    boxes = make_random_boxes(2 * box_count, 300, 40).round() + torch.tensor(
        [0, 0, 1, 1]
    )  # many ties
    boxes = (
        boxes[boxes[:, 0].argsort()].view(box_count, 2, 4).transpose(0, 1)
    )  # sorted, like anchors
    is_shared = seed % 2 == 0
    gt_boxes = boxes[0, torch.randint(box_count, (2, gt_count))] + torch.tensor([-9, -2, 3, 8])
    boxes[1, : min(box_count, 7)] = torch.tensor(
        [-50, -50, 350, 350]
    )  # every object overlaps a box
    low, high = rng.choice([(0.3, 0.7), (0.5, 0.5), (0, 0.4)])
    allow_low_quality = seed % 4 < 3

    labels = torch.ones(2, gt_count, dtype=torch.int64)
    arguments = (x.to(kernel_device) for x in (boxes[0] if is_shared else boxes, gt_boxes, labels))
    matches = ops.match_boxes(*arguments, low, high, allow_low_quality)
    for image in range(2):
        ious = box_iou(gt_boxes[image], boxes[0 if is_shared else image])
        assert_equal(matches[image], Matcher(high, low, allow_low_quality)(ious))


def test_match_boxes_matches_reference_across_thread_counts(device, run_at_thread_counts):
    boxes, gt_boxes = (
        make_random_boxes(9000, 400),
        make_random_boxes(3 * 20, 400, 150).view(3, 20, 4),
    )
    arguments = [x.to(device) for x in (boxes, gt_boxes, torch.randint(-1, 3, (3, 20)))]
    expected = ops.reference.match_boxes(*arguments, 0.3, 0.7, True)
    assert_equal(
        run_at_thread_counts(lambda: ops.match_boxes(*arguments, 0.3, 0.7, True)), [expected] * 3
    )


def test_match_boxes_rejects_invalid_arguments():
    boxes, labels = torch.zeros(2, 3, 4), torch.ones(2, 3, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=r"boxes must have shape \[2, \*, 4\], not \[1, 3, 4\]"):
        ops.match_boxes(boxes[:1], boxes, labels, 0.3, 0.7, True)
    with pytest.raises(RuntimeError, match=r"gt_labels must have shape \[2, 3\]"):
        ops.match_boxes(boxes, boxes, labels.T, 0.3, 0.7, True)
    with pytest.raises(RuntimeError, match="low must not exceed high"):
        ops.match_boxes(boxes, boxes, labels, 0.7, 0.3, True)
