"""Error analysis and proposal quality, as in DA Faster R-CNN and Diversify and Match."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daod.data import Dataset, Record
from daod.evaluation.detections import Detections, compute_overlaps, is_object
from daod.evaluation.scoring import match_classes, remap_labels

_CORRECT_IOU_THRESHOLD = 0.5


class ErrorProtocol(NamedTuple):
    """The parameters of one paper's error analysis."""

    top_k: int  # the number of highest-scoring detections to analyse, over the whole dataset
    background_iou_threshold: float  # a detection with a lower IoU is a background error


ERROR_PROTOCOLS = {"daf": ErrorProtocol(20_000, 0.3), "divmatch": ErrorProtocol(1_000, 0.1)}


def count_errors(
    dataset: Dataset,
    detections: Sequence[Detections],
    classes: Sequence[str],
    protocol: ErrorProtocol,
) -> dict[str, int]:
    """Categorize the top-k detections by their highest IoU with a ground-truth box of their class.

    Incorrect detections that match an ignore region are removed before the top k are selected.

    Args:
        detections: one entry per image of `dataset`.
        classes: the class names that the detections' labels index.

    Returns:
        The number of "correct", "mislocalised" and "background" detections.
    """
    label_map = match_classes(classes, dataset)
    scores, ious = [], []
    for record, image_detections in zip(dataset, detections, strict=True):
        image_detections = remap_labels(image_detections, label_map)
        overlaps = compute_overlaps(image_detections, record)
        object_mask = is_object(record)
        object_ious = overlaps[:, object_mask].max(1, initial=0)
        ignore_overlaps = overlaps[:, ~object_mask].max(1, initial=0)
        keep = (object_ious > _CORRECT_IOU_THRESHOLD) | (ignore_overlaps < _CORRECT_IOU_THRESHOLD)
        scores.append(image_detections.scores[keep])
        ious.append(object_ious[keep])

    order = np.argsort(-np.concatenate(scores), kind="stable")
    top_ious = np.concatenate(ious)[order[: protocol.top_k]]
    correct_count = int((top_ious > _CORRECT_IOU_THRESHOLD).sum())
    background_count = int((top_ious < protocol.background_iou_threshold).sum())
    return {
        "correct": correct_count,
        "mislocalised": len(top_ious) - correct_count - background_count,
        "background": background_count,
    }


def compute_best_overlaps(record: Record, proposals: np.ndarray) -> np.ndarray:
    """Return each ground-truth object's highest class-agnostic IoU with `proposals` [P, 4]."""
    detections = Detections(proposals, np.ones(len(proposals)), np.zeros(len(proposals), np.int64))
    class_agnostic_record = replace(record, labels=np.zeros_like(record.labels))
    overlaps = compute_overlaps(detections, class_agnostic_record)
    return overlaps[:, is_object(record)].max(0, initial=0)
