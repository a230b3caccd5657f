"""Which of a detector's classes are the user's, learned on labelled images and not from names."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from daod.data import Dataset, Kind, Record
from daod.evaluation import Detections
from daod.evaluation.detections import compute_overlaps, is_object
from daod.evaluation.voc import rank_detections
from daod.inference.tta import fuse_detections

_MAX_CANDIDATE_COUNT = 8  # of the detector's classes, for one of the user's
_MIN_AP_GAIN = 0.005  # for a further class to be included
_MIN_IOU = 0.5
_MIN_SCORE = 0.5


class ClassMatch(NamedTuple):
    indices: tuple[int, ...]  # of the detector's classes
    ap: float  # the AP50 in 0..1 of their merged detections


def sample_class_balanced(dataset: Dataset, image_count: int) -> Dataset:
    """Return about `image_count` evenly spaced images, with an equal number for each class."""
    class_count = len(dataset.classes)
    is_sampled = np.zeros(len(dataset), bool)
    for label in range(class_count):
        is_class = (dataset.labels == label) & (dataset.kinds == Kind.OBJECT)
        candidates = np.unique(dataset.box_image_indices[is_class])
        candidates = candidates[~is_sampled[candidates]]
        count = min(-(-image_count // class_count), len(candidates))
        is_sampled[candidates[np.arange(count) * len(candidates) // max(count, 1)]] = True
    return dataset.select(np.flatnonzero(is_sampled))


def learn_class_correspondence(
    detections: Sequence[Detections], labelled: Dataset
) -> list[ClassMatch]:
    """Return, for each class of `labelled`, the detector's classes whose union detects it best.

    Classes are added greedily while the AP rises, so car, truck and bus can all become a vehicle,
    and one of the detector's classes can serve several of the user's. A detector that gives an
    unfamiliar object an arbitrary class would reach a high AP in that way. So the AP is
    cross-validated, and counts only confident detections.
    """
    records = list(labelled)
    confident = [item.select(item.scores >= _MIN_SCORE) for item in detections]
    matches = []
    for label in range(len(labelled.classes)):
        has_class = [(is_object(record) & (record.labels == label)).any() for record in records]
        # Each of the two folds gets every other image with the class, and without it.
        folds = np.argsort(np.argsort(has_class, kind="stable")) % 2
        fold_indices = [
            _select_classes(
                list(compress(confident, folds != fold)),
                list(compress(records, folds != fold)),
                label,
            )
            for fold in (0, 1)
        ]
        held_out = [
            _merge_classes(item, fold_indices[fold], label)
            for item, fold in zip(confident, folds, strict=True)
        ]
        indices = _select_classes(confident, records, label)
        matches.append(ClassMatch(indices, _compute_ap(held_out, records, label)))
    # One coincidence on a few images must not add a class that is the best match of another.
    best_indices = {match.indices[0] for match in matches if match.indices}
    return [
        ClassMatch((*indices[:1], *(x for x in indices[1:] if x not in best_indices)), ap)
        for indices, ap in matches
    ]


def compute_merged_ap(
    detections: Sequence[Detections], records: Sequence[Record], indices: Sequence[int], label: int
) -> float:
    """Return the AP50 in 0..1 of the detector's classes `indices`, taken as the class `label`."""
    merged = [_merge_classes(item, indices, label) for item in detections]
    return _compute_ap(merged, records, label)


def _select_classes(
    detections: Sequence[Detections], records: Sequence[Record], label: int
) -> tuple[int, ...]:
    best = ClassMatch((), 0.0)
    for index in _list_overlapping_classes(detections, records, label):
        indices = (*best.indices, index)
        ap = compute_merged_ap(detections, records, indices, label)
        if ap > best.ap + _MIN_AP_GAIN:
            best = ClassMatch(indices, ap)
    return best.indices


def _merge_classes(detections: Detections, indices: Sequence[int], label: int) -> Detections:
    selected = detections.select(np.isin(detections.labels, indices))
    return fuse_detections([_set_label(selected, label)])


def _compute_ap(detections: Sequence[Detections], records: Sequence[Record], label: int) -> float:
    [ranking] = rank_detections(records, detections, [label])
    return ranking.compute_ap() if len(ranking.gt_image_indices) else 0.0


def _list_overlapping_classes(
    detections: Sequence[Detections], records: Sequence[Record], label: int
) -> list[int]:
    """Return the detector's classes by their total score on the objects of class `label`."""
    labels, scores = [np.zeros(0, np.int64)], [np.zeros(0)]
    for image_detections, record in zip(detections, records, strict=True):
        is_class = is_object(record) & (record.labels == label)
        overlaps = compute_overlaps(_set_label(image_detections, label), record)[:, is_class]
        is_matched = (overlaps >= _MIN_IOU).any(1)
        labels.append(image_detections.labels[is_matched])
        scores.append(image_detections.scores[is_matched])
    votes = np.bincount(np.concatenate(labels), np.concatenate(scores))
    order = np.argsort(-votes, kind="stable")[:_MAX_CANDIDATE_COUNT]
    return [int(index) for index in order if votes[index] > 0]


def _set_label(detections: Detections, label: int) -> Detections:
    return detections._replace(labels=np.full_like(detections.labels, label))
