"""PASCAL VOC average precision, with 11-point (2007) or all-point (2010 onward) interpolation.

Shapes: D detections of one image, K classes, R ranked detections and G objects of one class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daod.data import Kind, Record
from daod.evaluation.detections import Detections, compute_overlaps, is_object


class DetectionCounts(NamedTuple):
    """The outcome of a score threshold. A ratio is None if its denominator is 0."""

    true_positive_count: int
    detection_count: int
    object_count: int

    @property
    def precision(self) -> float | None:
        return self.true_positive_count / self.detection_count if self.detection_count else None

    @property
    def recall(self) -> float | None:
        return self.true_positive_count / self.object_count if self.object_count else None


class RankedDetections(NamedTuple):
    """One class's non-ignored detections in descending score order, and its ground truth."""

    is_true_positive: np.ndarray  # [R] bool
    image_indices: np.ndarray  # [R] the image index of each detection
    gt_image_indices: np.ndarray  # [G] the image index of each ground-truth object
    scores: np.ndarray = np.zeros(0)  # [R]; AP does not need them

    def compute_precision_envelope(self) -> np.ndarray:
        """Return [R] the maximum precision at each detection's recall or higher."""
        precision = np.cumsum(self.is_true_positive) / np.arange(1, len(self.is_true_positive) + 1)
        return np.maximum.accumulate(precision[::-1])[::-1]

    def interpolate_precision(self, interval_count: int) -> np.ndarray:
        """Return the interpolated precision at `interval_count + 1` equally spaced recalls.

        The recalls span [0, 1]. The precision is 0 at a recall that is never reached.
        """
        # Recalls are scaled to integers, because 3 / 10 < 3 * 0.1 in floating point.
        recall_thresholds = np.arange(interval_count + 1) * len(self.gt_image_indices)
        recalls = interval_count * self.is_true_positive.cumsum()
        envelope = np.append(self.compute_precision_envelope(), 0)
        return envelope[np.searchsorted(recalls, recall_thresholds)]

    def count_at_threshold(self, score_threshold: float) -> "DetectionCounts":
        """Count the detections whose score is at least `score_threshold`."""
        is_kept = self.scores >= score_threshold
        true_positive_count = int(self.is_true_positive[is_kept].sum())
        return DetectionCounts(true_positive_count, int(is_kept.sum()), len(self.gt_image_indices))

    def compute_ap(self) -> float:
        """Return the all-point AP: the area under the precision envelope."""
        return float(
            self.compute_precision_envelope()[self.is_true_positive].sum()
            / len(self.gt_image_indices)
        )


def compute_voc_ap(
    records: Sequence[Record],
    detections: Sequence[Detections],
    labels: Sequence[int],
    *,
    use_07_metric: bool,
    iou_threshold: float = 0.5,
) -> np.ndarray:
    """Compute per-class AP at one IoU threshold.

    Args:
        records: the ground truth of each image.
        detections: one entry per record.
        labels: the K classes to evaluate. Each must have a ground-truth object.
        use_07_metric: use 11-point interpolation instead of all-point interpolation.

    Returns:
        [K, 1] AP in [0, 1].
    """
    rankings = rank_detections(records, detections, labels, iou_threshold)
    if use_07_metric:
        return np.array([[ranking.interpolate_precision(10).mean()] for ranking in rankings])
    return np.array([[ranking.compute_ap()] for ranking in rankings])


def rank_detections(
    records: Sequence[Record],
    detections: Sequence[Detections],
    labels: Sequence[int],
    iou_threshold: float = 0.5,
) -> list[RankedDetections]:
    """Match `detections` to the ground truth, and rank them for each of `labels`."""
    matches = [
        match_detections(pred, record, iou_threshold)
        for pred, record in zip(detections, records, strict=True)
    ]
    is_true_positive, is_ignored = np.concatenate(matches, axis=1)
    scores = np.concatenate([pred.scores for pred in detections])
    order = np.argsort(-scores, kind="stable")
    order = order[~is_ignored[order]]
    is_true_positive, scores = is_true_positive[order], scores[order]
    pred_labels_per_image = [pred.labels for pred in detections]
    pred_labels, pred_image_indices = _flatten_labels(pred_labels_per_image)[:, order]
    gt_labels_per_image = [record.labels[is_object(record)] for record in records]
    gt_labels, gt_image_indices = _flatten_labels(gt_labels_per_image)
    return [
        RankedDetections(
            is_true_positive[pred_labels == label],
            pred_image_indices[pred_labels == label],
            gt_image_indices[gt_labels == label],
            scores[pred_labels == label],
        )
        for label in labels
    ]


def _flatten_labels(labels_per_image: Sequence[np.ndarray]) -> np.ndarray:
    """Return [2, N]: the concatenated labels, and the image index of each label."""
    label_counts = [len(labels) for labels in labels_per_image]
    image_indices = np.repeat(np.arange(len(labels_per_image)), label_counts)
    return np.stack([np.concatenate(labels_per_image), image_indices])


def match_detections(detections: Detections, record: Record, iou_threshold: float) -> np.ndarray:
    """Return [2, D]: the masks of the true positives and of the ignored detections.

    Each detection is assigned to the ground-truth box with the highest IoU, even if a detection
    with a higher score has matched that box. Crowd regions apply only to the detections that are
    not true positives, so that an object inside a crowd region can still be detected.
    """
    is_true_positive = np.zeros(len(detections.scores), bool)
    if not len(record.boxes):
        return np.zeros((2, len(detections.scores)), bool)
    overlaps = compute_overlaps(detections, record)
    is_crowd = record.kinds == Kind.CROWD
    matches_crowd = (overlaps[:, is_crowd] >= iou_threshold).any(axis=1)
    overlaps[:, is_crowd] = 0
    gt_indices = overlaps.argmax(axis=1)
    is_matched = overlaps.max(axis=1) >= iou_threshold
    matches_object = is_matched & is_object(record)[gt_indices]

    # The highest-scoring match of each object is a true positive; the others are duplicates.
    candidates = np.flatnonzero(matches_object)
    candidates = candidates[np.argsort(-detections.scores[candidates], kind="stable")]
    _, first_indices = np.unique(gt_indices[candidates], return_index=True)
    is_true_positive[candidates[first_indices]] = True
    is_ignored = ~is_true_positive & (matches_crowd | (is_matched & ~matches_object))
    return np.stack([is_true_positive, is_ignored])
