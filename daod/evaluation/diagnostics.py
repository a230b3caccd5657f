"""Where a detector fails: AP50 by object size, and its individual worst errors.

The detections have the dataset's labels, as `align_detections` returns them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from daod.data import Record
from daod.evaluation.coco import compute_coco_ap
from daod.evaluation.detections import Detections, compute_box_areas, compute_overlaps, is_object
from daod.evaluation.voc import match_detections

AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}  # COCO's

_MATCH_IOU = 0.5
_BACKGROUND_IOU = 0.1

ErrorKind = Literal["duplicate", "wrong class", "mislocalised", "background", "missed"]


class SizeScore(NamedTuple):
    ap50: float  # in percent, over the classes that have an object of this size
    object_count: int


class DetectionError(NamedTuple):
    """A false positive or a missed object."""

    kind: ErrorKind
    image_index: int
    box: np.ndarray  # [4]
    label: int
    severity: float  # a false positive's score, or the fraction of the image that an object covers


def compute_ap_by_size(
    records: Sequence[Record], detections: Sequence[Detections], labels: Sequence[int]
) -> dict[str, SizeScore]:
    """Return COCO's AP50 over `labels`, for each of `AREA_RANGES` that has an object."""
    boxes = [record.boxes[is_object(record) & np.isin(record.labels, labels)] for record in records]
    areas = compute_box_areas(np.concatenate(boxes))
    scores = {}
    for name, (min_area, max_area) in AREA_RANGES.items():
        if object_count := int(((areas >= min_area) & (areas <= max_area)).sum()):
            ap50 = compute_coco_ap(records, detections, labels, (min_area, max_area))[:, 0]
            scores[name] = SizeScore(100 * float(ap50[ap50 >= 0].mean()), object_count)
    return scores


def find_worst_errors(
    records: Sequence[Record],
    detections: Sequence[Detections],
    thresholds: Mapping[int, float],
    count: int,
) -> list[DetectionError]:
    """Return the most confident false positives, and then the largest missed objects.

    Args:
        thresholds: the score threshold of each label to consider.
        count: the maximum of each of the two. An image contributes at most one of each.
    """
    false_positives: list[DetectionError] = []
    misses: list[DetectionError] = []
    label_thresholds = np.full(max(thresholds) + 1, np.inf)
    label_thresholds[list(thresholds)] = list(thresholds.values())
    for index, (record, image_detections) in enumerate(zip(records, detections, strict=True)):
        kept = image_detections.select(np.isin(image_detections.labels, list(thresholds)))
        kept = kept.filter_by_score(label_thresholds.tolist())
        false_positives += _find_false_positive(index, record, kept)
        misses += _find_miss(index, record, kept, list(thresholds))
    return [
        error
        for errors in (false_positives, misses)
        for error in sorted(errors, key=lambda error: -error.severity)[:count]
    ]


def _find_false_positive(
    image_index: int, record: Record, detections: Detections
) -> Iterator[DetectionError]:
    """Yield the image's false positive with the highest score, if it has any."""
    errors = detections.select(~match_detections(detections, record, _MATCH_IOU).any(axis=0))
    if not len(errors.scores):
        return
    worst = errors.select(errors.scores.argmax(keepdims=True))
    label = int(worst.labels[0])
    class_agnostic_record = replace(record, labels=np.full_like(record.labels, label))
    ious = compute_overlaps(worst, class_agnostic_record)[0] * is_object(record)
    same_class_iou = ious[record.labels == label].max(initial=0)
    kind: ErrorKind = "background"
    if same_class_iou >= _MATCH_IOU:
        kind = "duplicate"
    elif ious.max(initial=0) >= _MATCH_IOU:
        kind = "wrong class"
    elif same_class_iou >= _BACKGROUND_IOU:
        kind = "mislocalised"
    yield DetectionError(kind, image_index, worst.boxes[0], label, float(worst.scores[0]))


def _find_miss(
    image_index: int, record: Record, detections: Detections, labels: Sequence[int]
) -> Iterator[DetectionError]:
    """Yield the image's largest object that no detection of its class overlaps, if it has any."""
    is_missed = compute_overlaps(detections, record).max(axis=0, initial=0) < _MATCH_IOU
    is_missed &= is_object(record) & np.isin(record.labels, labels)
    if is_missed.any():
        areas = compute_box_areas(record.boxes)
        index = np.where(is_missed, areas, -1).argmax()
        fraction = float(areas[index]) / max(record.width * record.height, 1)
        label = int(record.labels[index])
        yield DetectionError("missed", image_index, record.boxes[index], label, fraction)
