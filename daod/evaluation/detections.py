"""The detections of one image, and their overlaps with its ground truth.

Shapes: D detections, G ground-truth boxes (objects and ignore regions).
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from daod.data import ANY_CLASS, Kind, Record

_MAX_PAIRS_PER_CHUNK = 1 << 20  # bounds the memory of `compute_overlaps` on dense images


class Detections(NamedTuple):
    """The detections of one image."""

    boxes: np.ndarray  # [D, 4] (x1, y1, x2, y2) in pixels of the original image
    scores: np.ndarray  # [D] confidence scores
    labels: np.ndarray  # [D] 0-based class indices

    def select(self, index: np.ndarray) -> "Detections":
        """Return the subset at `index`, a boolean mask or an array of indices."""
        return Detections(self.boxes[index], self.scores[index], self.labels[index])

    def filter_by_score(self, class_thresholds: Sequence[float]) -> "Detections":
        """Return the detections whose score is at least the threshold of their label."""
        return self.select(self.scores >= np.asarray(class_thresholds)[self.labels])


EMPTY_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64))


def concatenate_detections(parts: Iterable[Detections]) -> Detections:
    """Concatenate one or more `Detections` field by field."""
    return Detections(*map(np.concatenate, zip(*parts, strict=True)))


def clip_to_image(detections: Detections, record: Record) -> Detections:
    """Clip the boxes to the image of `record`, if its size is known, and drop those outside it."""
    if not (record.width and record.height):
        return detections
    clipped_boxes = detections.boxes.clip(0, [record.width, record.height] * 2)
    is_outside = (compute_box_areas(detections.boxes) > 0) & (compute_box_areas(clipped_boxes) == 0)
    return detections._replace(boxes=clipped_boxes).select(~is_outside)


def select_top_k_per_class(detections: Detections, k: int | None) -> Detections:
    """Return the `k` highest-scoring detections of each class, or all if `k` is None."""
    if k is None or len(detections.scores) <= k:
        return detections
    detections = detections.select(np.lexsort((-detections.scores, detections.labels)))
    class_offsets = np.searchsorted(detections.labels, detections.labels)
    ranks_in_class = np.arange(len(class_offsets)) - class_offsets
    return detections.select(ranks_in_class < k)


def is_object(record: Record) -> np.ndarray:
    """Return a [G] mask that is true for ground-truth objects and false for ignore regions."""
    return (record.kinds == Kind.OBJECT) & (record.labels != ANY_CLASS)


def compute_overlaps(detections: Detections, record: Record) -> np.ndarray:
    """Compute the pairwise overlaps of `detections` and the ground-truth boxes of `record`.

    Returns:
        [D, G] IoU, or for a crowd region the intersection over the detection's area. The overlap
        is 0 where the classes differ. A box labelled `ANY_CLASS` matches every class.
    """
    detection_count = len(detections.boxes)
    chunk_size = max(_MAX_PAIRS_PER_CHUNK // max(len(record.boxes), 1), 1)
    if detection_count > chunk_size:
        chunk_starts = range(chunk_size, detection_count, chunk_size)
        chunks = map(detections.select, np.split(np.arange(detection_count), chunk_starts))
        return np.concatenate([compute_overlaps(chunk, record) for chunk in chunks])

    pred_boxes, gt_boxes = detections.boxes[:, None], record.boxes[None]
    top_left = np.maximum(pred_boxes[..., :2], gt_boxes[..., :2])
    bottom_right = np.minimum(pred_boxes[..., 2:], gt_boxes[..., 2:])
    intersections = _compute_areas(bottom_right - top_left)
    pred_areas = compute_box_areas(pred_boxes)
    unions = pred_areas + compute_box_areas(gt_boxes) - intersections
    denominators = np.where(record.kinds == Kind.CROWD, pred_areas, unions)
    is_same_class = (detections.labels[:, None] == record.labels) | (record.labels == ANY_CLASS)
    is_nonzero = is_same_class & (intersections > 0)
    overlaps = np.zeros_like(intersections)
    return np.divide(intersections, denominators, out=overlaps, where=is_nonzero)


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return _compute_areas(boxes[..., 2:] - boxes[..., :2])


def _compute_areas(sizes: np.ndarray) -> np.ndarray:
    """Return the areas of (width, height) pairs [..., 2], with negative sides clamped to 0."""
    clamped_sizes: np.ndarray = np.maximum(sizes, 0)
    return clamped_sizes[..., 0] * clamped_sizes[..., 1]
