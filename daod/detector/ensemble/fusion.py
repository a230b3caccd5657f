"""Weighted box fusion on padded detections.

Shape letters are those of `daod.detector.structures`, with V inputs and N fused objects.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from daod import ops
from daod.detector.boxes import gather_rows
from daod.detector.structures import PaddedDetections

IOU_THRESHOLD = 0.5
_EPSILON = 1e-9
_MAX_PAIRS_PER_CHUNK = 1 << 20  # of detections and objects, to bound the memory on dense images


def compute_pairwise_ious(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoUs [B, D, N] of the boxes `first` [B, D, 4] and `second` [B, N, 4]."""
    top_left = torch.maximum(first[:, :, None, :2], second[:, None, :, :2])
    bottom_right = torch.minimum(first[:, :, None, 2:], second[:, None, :, 2:])
    intersections = _compute_areas((bottom_right - top_left).clamp(min=0))
    first_areas = _compute_areas(first[..., 2:] - first[..., :2])
    second_areas = _compute_areas(second[..., 2:] - second[..., :2])
    unions = first_areas[:, :, None] + second_areas[:, None] - intersections
    return intersections / unions.clamp(min=_EPSILON)


def _compute_areas(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def get_masked_scores(detections: PaddedDetections) -> Tensor:
    """Return the scores [B, D], with 0 for the padding."""
    return torch.where(detections.compute_valid_mask(), detections.scores, 0)


def suppress_detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, *, max_detections: int, score_threshold: float
) -> PaddedDetections:
    """Apply per-class NMS to candidates in any order. The result's padding has a score of 0."""
    keep, counts = ops.segmented_nms(
        boxes, scores, labels, IOU_THRESHOLD, max_detections, score_threshold
    )
    kept = PaddedDetections(
        gather_rows(boxes, keep), scores.gather(1, keep), labels.gather(1, keep), counts
    )
    return kept._replace(scores=get_masked_scores(kept))


def fuse_padded_detections(
    inputs: Sequence[PaddedDetections],
    max_detections: int,
    *,
    class_weights: Tensor | None = None,
    size_ranges: Tensor | None = None,
) -> PaddedDetections:
    """Return each object's mean score and its score-weighted mean box, by descending score.

    An input that missed an object counts as 0, so an error of one input gets a low score.

    Args:
        inputs: detections of the same images, in the same coordinates.
        class_weights: [V, L], each input's weight for each label. By default all are equal.
        size_ranges: [V, 2], the minimum and maximum square root of the area of an object that each
            input can detect. An object's score is the mean over the inputs whose range contains
            its size, or else that of the nearest range. By default every input counts.
    """
    boxes = torch.cat([detections.boxes for detections in inputs], 1)
    labels = torch.cat([detections.labels for detections in inputs], 1)
    input_scores = [get_masked_scores(detections) for detections in inputs]
    if class_weights is not None:
        triples = zip(input_scores, class_weights, inputs, strict=True)
        input_scores = [scores * weights[item.labels] for scores, weights, item in triples]
    scores = torch.cat(input_scores, 1)
    objects = suppress_detections(
        boxes, scores, labels, max_detections=max_detections, score_threshold=0
    )

    pairs = zip(inputs, input_scores, strict=True)
    votes = [_collect_votes(item._replace(scores=scores), objects) for item, scores in pairs]
    sums = torch.stack([box_sums for box_sums, _ in votes]).sum(0)
    fused_boxes = sums[..., :4] / sums[..., 4:].clamp(min=_EPSILON)
    object_scores = torch.stack([max_scores for _, max_scores in votes])  # [V, B, N]
    is_counted = torch.ones_like(object_scores)
    if size_ranges is not None:
        is_counted = is_counted * _find_nearest_ranges(fused_boxes, size_ranges)
    weights = is_counted if class_weights is None else is_counted * class_weights[:, objects.labels]
    fused_scores = (object_scores * is_counted).sum(0) / weights.sum(0).clamp(min=_EPSILON)
    fused_scores, order = fused_scores.topk(max_detections, 1)
    return PaddedDetections(
        gather_rows(fused_boxes, order),
        fused_scores,
        objects.labels.gather(1, order),
        (fused_scores > 0).sum(1),
    )


def _collect_votes(
    detections: PaddedDetections, objects: PaddedDetections
) -> tuple[Tensor, Tensor]:
    """Assign each detection to the object of its class that it overlaps most.

    Returns:
        For each object, the score-weighted sum [B, N, 5] of its detections' coordinates and of 1,
        and their maximum score [B, N].
    """
    object_indices = torch.arange(objects.scores.shape[1], device=objects.scores.device)
    chunk_size = max(_MAX_PAIRS_PER_CHUNK // objects.scores.shape[1], 1)
    sums, max_scores = objects.boxes.new_zeros(1), torch.zeros_like(objects.scores)
    chunks = (field.split(chunk_size, 1) for field in detections[:3])
    for boxes, scores, labels in zip(*chunks, strict=True):
        is_candidate = labels[:, :, None] == objects.labels[:, None]
        is_candidate = is_candidate & objects.compute_valid_mask()[:, None]
        ious = compute_pairwise_ious(boxes, objects.boxes) * is_candidate
        is_assigned = (ious.argmax(2, keepdim=True) == object_indices) & (ious > IOU_THRESHOLD)
        votes = scores[:, :, None] * is_assigned  # [B, D, N]
        with torch.autocast(boxes.device.type, enabled=False):
            sums = sums + votes.transpose(1, 2) @ F.pad(boxes, (0, 1), value=1)
        max_scores = torch.maximum(max_scores, votes.amax(1))
    return sums, max_scores


def _find_nearest_ranges(boxes: Tensor, size_ranges: Tensor) -> Tensor:
    """Return a mask [V, B, N] of the `size_ranges` [V, 2] nearest to each of `boxes` [B, N, 4]."""
    sizes = _compute_areas(boxes[..., 2:] - boxes[..., :2]).clamp(min=_EPSILON).sqrt()
    min_sizes, max_sizes = size_ranges.T[..., None, None]
    size_ratios = torch.maximum(min_sizes / sizes, sizes / max_sizes).clamp(min=1)
    return size_ratios <= size_ratios.amin(0)
