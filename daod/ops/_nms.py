"""Greedy non-maximum suppression.

Shapes: B images with N candidates each. A box suppresses a lower-scoring box if their IoU is
strictly above the threshold. Score ties go to the lower index. A candidate with a NaN score is
dropped, and a box with a NaN coordinate overlaps nothing.
"""

import math

import torch
from torch import Tensor

from daod.ops._shared import check_same_device


def segmented_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    max_output: int,
    score_threshold: float = -math.inf,
) -> tuple[Tensor, Tensor]:
    """Runs NMS on a batch of images, with fixed output shapes and no host sync.

    Args:
        boxes: [B, N, 4], not necessarily sorted.
        scores: [B, N]. Candidates with a score <= `score_threshold` are dropped.
        groups: [B, N] int64, such as FPN levels or classes. Suppression is within each group.
        max_output: the maximum number of boxes kept per image.

    Returns:
        indices: [B, max_output] int64, by descending score over all groups, padded with 0.
        counts: [B] int64, the number of valid indices per image.
    """
    return torch.ops.daod.segmented_nms.default(
        boxes.float(), scores.float(), groups, iou_threshold, max_output, score_threshold
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Returns the kept indices of `boxes` [N, 4] by descending score, as torchvision's `nms`."""
    return _run_single_image_nms(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Runs `nms` within each category of `idxs` [N], as torchvision's `batched_nms`."""
    return _run_single_image_nms(boxes, scores, idxs.long(), iou_threshold)


def _run_single_image_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, iou_threshold: float
) -> Tensor:
    leading_shape = boxes.shape[:1]
    if boxes.shape != (*leading_shape, 4) or scores.shape != leading_shape:
        raise ValueError(
            "nms: boxes and scores must have shapes [N, 4] and [N], "
            f"not {list(boxes.shape)} and {list(scores.shape)}"
        )
    if scores.dtype == torch.float64:  # Use ranks, since distinct fp64 scores can tie in fp32.
        ranks = scores.argsort(descending=True, stable=True).argsort()
        scores = torch.where(scores.isnan(), math.nan, -ranks.float())
    indices, counts = torch.ops.daod.segmented_nms.default(
        boxes.float()[None],
        scores.float()[None],
        None if groups is None else groups[None],
        iou_threshold,
        leading_shape[0],
        None,
    )
    return indices[0].narrow(0, 0, counts.item())


@torch.library.register_fake("daod::segmented_nms")
def _segmented_nms_fake(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    max_output: int,
    score_threshold: float | None,
) -> tuple[Tensor, Tensor]:
    check_same_device(boxes, scores, groups)
    batch_size = boxes.shape[0]
    return (
        boxes.new_empty((batch_size, max_output), dtype=torch.int64),
        boxes.new_empty((batch_size,), dtype=torch.int64),
    )
