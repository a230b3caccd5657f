"""Evaluation on a dataset: metric selection, class matching and the protocol description."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from daod.data import Dataset, Record, match_class_names
from daod.evaluation.coco import MAX_DETECTIONS, compute_coco_ap
from daod.evaluation.detections import (
    EMPTY_DETECTIONS,
    Detections,
    clip_to_image,
    is_object,
    select_top_k_per_class,
)
from daod.evaluation.scores import Scores
from daod.evaluation.voc import RankedDetections, compute_voc_ap, rank_detections
from daod.utils.errors import UserError, build_unknown_name_error

_AP75_INDEX = 5  # of IoU 0.75 among COCO's thresholds


class Metric(NamedTuple):
    """An AP definition. `compute` returns [classes, IoU thresholds], starting at IoU 0.5."""

    title: str
    compute: Callable[[Sequence[Record], Sequence[Detections], Sequence[int]], np.ndarray]
    max_detections: int | None = None  # the standard limit per image and class


METRICS = {
    "coco": Metric("COCO AP50 at IoU 0.5, AP at IoU 0.5:0.95", compute_coco_ap, MAX_DETECTIONS),
    "voc07": Metric("VOC07 11-point AP at IoU 0.5", partial(compute_voc_ap, use_07_metric=True)),
    "voc": Metric("VOC all-point AP at IoU 0.5", partial(compute_voc_ap, use_07_metric=False)),
}


def score(
    dataset: Dataset,
    detections: Sequence[Detections],
    classes: Sequence[str],
    *,
    metric: str | None = None,
    max_detections: int | None = None,
) -> Scores:
    """Compute the average precision of `detections` on `dataset`.

    Args:
        dataset: a labelled dataset.
        detections: one entry per image of `dataset`.
        classes: the class names that the detections' labels index. They match the dataset's
            classes by name. A class without a match or without ground-truth objects is excluded
            from the mean, with a note.
        metric: a key of `METRICS`. The default is `dataset.metric`, or else "coco".
        max_detections: the number of detections per image and class to evaluate. The default is
            the metric's standard limit, or no limit if an image has more objects of one class.

    Raises:
        UserError: if an option is invalid, or no class can be evaluated.
        ValueError: if `detections` does not match the dataset's length or `classes`.
    """
    metric = metric or dataset.metric or "coco"
    dataset_name, image_count = get_dataset_name(dataset), len(dataset)
    if metric not in METRICS:
        raise build_unknown_name_error("metric", metric, METRICS)
    if len(detections) != image_count:
        raise ValueError(f"Expected detections for {image_count} images, got {len(detections)}.")
    if not dataset.labelled:
        raise UserError(
            f"{dataset_name} has no labels to evaluate on. Choose a labelled dataset or split with "
            "--data, and rename its classes with --map old=new if they differ from the detector's."
        )
    if max_detections is not None and (not isinstance(max_detections, int) or max_detections < 1):
        raise UserError(f"--max-detections is {max_detections!r}. Use a positive integer.")
    title, compute_ap, standard_limit = METRICS[metric]

    # As in pycocotools, integer image ids break ties between equal scores.
    image_order = list(range(image_count))
    if all(isinstance(image_id, int) for image_id in dataset.ids):
        image_order.sort(key=dataset.ids.__getitem__)
    records = [dataset[index] for index in image_order]

    object_counts = _count_objects(records, len(dataset.classes))
    label_map = match_classes(classes, dataset)
    labels, class_notes = _select_classes(dataset, classes, label_map, object_counts.any(axis=0))
    max_object_count = int(object_counts[:, labels].max())
    limit, limit_notes = _resolve_limit(max_detections, standard_limit, max_object_count)
    conditions = [f"{dataset_name}, {image_count} {'image' if image_count == 1 else 'images'}"]
    if limit or standard_limit:
        conditions.append(f"{limit or 'all'} detections per image and class")

    label_map[~np.isin(label_map, labels)] = -1
    detections = [remap_labels(detections[index], label_map) for index in image_order]
    if dataset.is_clipped:
        detections = list(map(clip_to_image, detections, records))
        conditions.append("labels and detections clipped to the image")
    detections = [select_top_k_per_class(pred, limit) for pred in detections]

    ap = 100 * compute_ap(records, detections, labels)  # [classes, IoU thresholds]
    has_iou_range = ap.shape[1] > 1
    class_names = [dataset.classes[label] for label in labels]
    return Scores(
        ap50=float(ap[:, 0].mean()),
        ap=float(ap.mean()) if has_iou_range else None,
        ap75=float(ap[:, _AP75_INDEX].mean()) if has_iou_range else None,
        per_class=dict(zip(class_names, ap[:, 0].tolist(), strict=True)),
        protocol="; ".join([title, *conditions]),
        notes=(*class_notes, *limit_notes),
    )


def check_evaluable(dataset: Dataset, classes: Sequence[str], metric: str | None = None) -> None:
    """Raise the errors that `score` would raise for `classes`, before training or inference."""
    score(dataset, [EMPTY_DETECTIONS] * len(dataset), classes, metric=metric)


def get_dataset_name(dataset: Dataset) -> str:
    """Return the dataset's name in the command-line syntax, `NAME` or `NAME:SPLIT`."""
    return f"{dataset.name}:{dataset.split}" if dataset.split else dataset.name


def match_classes(classes: Sequence[str], dataset: Dataset) -> np.ndarray:
    """Return the index in `dataset.classes` of each of `classes`, or -1 if it has no match.

    Raises:
        UserError: if no class matches.
    """
    label_map = np.array(match_class_names(classes, dataset.classes), np.int64)
    if (label_map < 0).all():
        raise UserError(
            f"The detector's classes ({_format_names(classes)}) and those of "
            f"{get_dataset_name(dataset)} ({_format_names(dataset.classes)}) have no name in "
            "common. Rename the dataset's classes with --map old=new."
        )
    return label_map


def remap_labels(detections: Detections, label_map: np.ndarray) -> Detections:
    """Replace each label by `label_map[label]`, and drop the detections that map to -1."""
    labels = np.asarray(detections.labels, np.int64)
    is_invalid = (labels < 0) | (labels >= len(label_map))
    if is_invalid.any():
        raise ValueError(
            f"Labels must be class indices in [0, {len(label_map)}), got {labels[is_invalid][0]}."
        )
    boxes = np.asarray(detections.boxes, np.float64).reshape(-1, 4)
    remapped = Detections(boxes, np.asarray(detections.scores, np.float64), label_map[labels])
    return remapped.select(remapped.labels >= 0)


def align_detections(
    dataset: Dataset, detections: Sequence[Detections], classes: Sequence[str]
) -> list[Detections]:
    """Return `detections` with the labels of `dataset`, and clipped if its boxes are."""
    label_map = match_classes(classes, dataset)
    aligned = [remap_labels(image_detections, label_map) for image_detections in detections]
    return list(map(clip_to_image, aligned, dataset)) if dataset.is_clipped else aligned


def rank_by_class(
    dataset: Dataset, detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, RankedDetections]:
    """Match `detections` at IoU 0.5, and rank them for each of `classes` that `dataset` has."""
    pairs = zip(classes, match_classes(classes, dataset).tolist(), strict=True)
    labels = {name: label for name, label in pairs if label >= 0}
    aligned = align_detections(dataset, detections, classes)
    rankings = rank_detections(list(dataset), aligned, list(labels.values()))
    return dict(zip(labels, rankings, strict=True))


def _count_objects(records: Sequence[Record], class_count: int) -> np.ndarray:
    """Return the number of ground-truth objects as [images, classes]."""
    counts = np.zeros((len(records), class_count), np.int32)
    for index, record in enumerate(records):
        counts[index] = np.bincount(record.labels[is_object(record)], minlength=class_count)
    return counts


def _select_classes(
    dataset: Dataset, classes: Sequence[str], label_map: np.ndarray, has_objects: np.ndarray
) -> tuple[list[int], list[str]]:
    """Return the dataset labels to average over, and notes on the excluded classes."""
    dataset_classes = np.array(dataset.classes, object)
    is_matched = np.isin(np.arange(len(dataset_classes)), label_map)
    labels = np.flatnonzero(is_matched & has_objects).tolist()
    if not labels:
        raise UserError(
            f"{get_dataset_name(dataset)} has no objects of the detector's classes "
            f"({_format_names(dataset_classes[is_matched])}). Choose another split with --data, "
            "or rename the dataset's classes with --map old=new."
        )
    excluded_by_reason = {
        "that are not in the dataset": np.array(classes, object)[label_map < 0],
        "that are not in the detector": dataset_classes[~is_matched],
        "without ground-truth objects": dataset_classes[is_matched & ~has_objects],
    }
    notes = [
        f"Excluded classes {reason}: {_format_names(names)}."
        for reason, names in excluded_by_reason.items()
        if len(names)
    ]
    return labels, notes


def _resolve_limit(
    requested_limit: int | None, standard_limit: int | None, max_object_count: int
) -> tuple[int | None, list[str]]:
    """Return the limit on detections per image and class (None for no limit), and notes on it."""
    limit = requested_limit or standard_limit
    if limit is None or max_object_count <= limit:
        return limit, []
    cause = f"An image has {max_object_count} objects of one class"
    if requested_limit:
        return limit, [f"{cause}, so --max-detections {limit} caps AP below 100."]
    return None, [f"{cause}, so the standard limit of {limit} per image and class is not applied."]


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
