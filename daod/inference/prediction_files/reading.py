"""Selecting a predictions file's reader, validating its detections, and matching its classes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daod.data import NO_MATCH, Dataset, match_class_names
from daod.data.dataset import rename_classes
from daod.data.discovery.spec import format_spec, parse_spec
from daod.data.files import make_absolute, path_exists
from daod.data.formats.builder import check_box_count
from daod.data.formats.yolo_manifest import find_manifest
from daod.evaluation import Detections
from daod.evaluation.results import group_by_image
from daod.inference.prediction_files import coco, yolo
from daod.inference.prediction_files.table import LABELS_HINT, PredictionTable
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.text import escape_unprintable

_MAX_LISTED_NAMES = 20
_MAX_OVERSHOOT = 0.1  # of the image's side, by which an unclipped box may cross the border
_MAX_OUTSIDE_FRACTION = 0.2
_MIN_OUTSIDE_COUNT = 3

logger = logging.getLogger(__name__)


class Predictions(NamedTuple):
    """A predictions file's detections on N images, for the user's C classes.

    Attributes:
        detections: for each image, boxes clipped to it, with labels that index the user's classes.
            None if the file does not list the image. Results lists and Ultralytics' text files
            omit the images without detections, so those are None too.
        is_declared: [C] whether the file has the class.
        names: the file's class names, before the mapping.
    """

    detections: list[Detections | None]
    is_declared: np.ndarray
    names: tuple[str, ...]


def read_predictions(
    spec: str, images: Dataset, classes: Sequence[str], mapping: Mapping[str, str]
) -> Predictions:
    """Read a detector's scored predictions on `images`, whose own labels are not used.

    Args:
        spec: a COCO JSON file, the output directory of `daod predict`, or a directory of YOLO text
            files or its data.yaml, with optional `,names=FILE`, `,first_id=` and `,rows=`.
        classes: the user's classes. Detections of other classes are dropped.
        mapping: renames the file's classes before they are matched to `classes`.

    Raises:
        UserError: if the file is malformed, lacks scores or class names, or has no image or no
            class in common with the target.
    """
    try:
        path, options = _parse_predictions_spec(spec)
        table = _read_table(path, options, images)
        _check_scores(path, table.detections.scores)
        is_matched = table.image_indices != NO_MATCH
        detections, image_indices = (
            table.detections.select(is_matched),
            table.image_indices[is_matched],
        )
        sizes: np.ndarray = np.tile(images.sizes[image_indices], 2)
        _check_boxes(path, detections.boxes, sizes)
        check_box_count(int(np.bincount(image_indices).max(initial=0)), str(path))
        label_map = _match_classes(path, table.names, detections.labels, classes, mapping)
    except UserError as error:  # the message may quote the file's contents
        raise UserError(escape_unprintable(str(error))) from error

    boxes: np.ndarray = detections.boxes.clip(0, sizes)
    detections = Detections(boxes, detections.scores, label_map[detections.labels])
    is_kept = (detections.labels != NO_MATCH) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    groups = group_by_image(detections.select(is_kept), image_indices[is_kept], len(images))
    return Predictions(
        detections=[
            group if is_covered else None
            for group, is_covered in zip(groups, table.is_covered, strict=True)
        ],
        is_declared=np.isin(np.arange(len(classes)), label_map),
        names=tuple(table.names),
    )


def resolve_predictions_spec(spec: str) -> str:
    """Return `spec` with absolute paths, so that it is independent of the working directory."""
    return format_spec(*_parse_predictions_spec(spec))


def _parse_predictions_spec(spec: str) -> tuple[Path, dict[str, str]]:
    parsed = parse_spec(spec)
    path, options = make_absolute(parsed.base), dict(parsed.options)
    if not path_exists(path):
        raise UserError(f"{parsed.base}: no such file or directory. Check the --teacher path.")
    if parsed.split:
        raise UserError(f"{spec}: --teacher takes no split. Remove :{parsed.split}.")
    if "names" in options:
        names_file = make_absolute(options["names"])
        if not (path_exists(names_file) and names_file.is_file()):
            raise UserError(f",names={options['names']}: no such file. Check the path.")
        options["names"] = str(names_file)
    return path, options


def _read_table(path: Path, options: dict[str, str], images: Dataset) -> PredictionTable:
    if path_exists(path / "annotations.json"):
        path /= "annotations.json"
    elif not path.is_dir() and find_manifest(path):
        path, options = path.parent, {"names": str(path), **options}
    elif not path.is_dir() and path.suffix.lower() != ".json":
        raise UserError(
            f"{path} is not a predictions file. Pass a COCO JSON file, or a directory of YOLO "
            "text files."
        )
    reader = yolo if path.is_dir() else coco
    for key in options:
        if key not in reader.OPTIONS:
            raise UserError(f"{path}: {build_unknown_name_error('option', key, reader.OPTIONS)}")
    return reader.read_table(path, options, images)


def _check_scores(path: Path, scores: np.ndarray) -> None:
    if not len(scores):
        raise UserError(f"{path} has no detections. Lower the detector's score threshold.")
    # Exporters fill a mandatory score field of ground-truth labels with 1, 0 or -1.
    if scores.min() == scores.max() and scores[0] in (1, 0, -1):
        raise UserError(f"{path}: every score is {scores[0]:g}, a placeholder. {LABELS_HINT}")
    if len(invalid_scores := scores[(scores < 0) | (scores > 1)]):
        raise UserError(
            f"{path}: a detection has the score {invalid_scores[0]:g}, which is not from 0 to 1. "
            "Write probabilities, not percentages or logits."
        )


def _check_boxes(path: Path, boxes: np.ndarray, sizes: np.ndarray) -> None:
    """Reject [D, 4] `boxes` whose units or layout do not fit their images' [D, 4] `sizes`."""
    hint = (
        "A COCO bbox is x, y, width, height in pixels of the original image, and a YOLO row is "
        "`class x_center y_center width height score` in fractions of the image."
    )
    if len(boxes) and boxes.max() <= 2 < sizes.min():
        raise UserError(f"{path}: every box lies within the first 2 pixels. {hint}")
    is_outside = (abs(boxes / sizes.clip(1) - 0.5) > 0.5 + _MAX_OVERSHOOT).any(axis=1)
    outside_count = int(is_outside.sum())
    if outside_count >= max(_MIN_OUTSIDE_COUNT, _MAX_OUTSIDE_FRACTION * len(boxes)):
        raise UserError(
            f"{path}: {outside_count:,} of {len(boxes):,} boxes extend far outside their image. "
            f"{hint}"
        )


def _match_classes(
    path: Path,
    names: Sequence[str],
    labels: np.ndarray,
    classes: Sequence[str],
    mapping: Mapping[str, str],
) -> np.ndarray:
    """Return the index in `classes` of each of `names`, and warn about the unmatched classes."""
    label_map = np.array(match_class_names(rename_classes(names, mapping), classes), np.int64)
    if (label_map == NO_MATCH).all():
        raise UserError(
            f"The classes of {path} ({_format_names(names)}) and the training classes "
            f"({_format_names(classes)}) have no name in common. Rename the file's classes with "
            "--map old=new."
        )
    dropped = [names[label] for label in np.unique(labels) if label_map[label] == NO_MATCH]
    undeclared = [name for label, name in enumerate(classes) if label not in label_map]
    sentences = []
    if dropped:
        sentences.append(f"Detections of other classes are dropped: {_format_names(dropped)}.")
    if undeclared:
        sentences.append(f"Training classes that it lacks: {_format_names(undeclared)}.")
    if sentences:
        message = f"{path}: {' '.join(sentences)} --map old=new renames its classes."
        logger.warning("%s", escape_unprintable(message))
    return label_map


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
