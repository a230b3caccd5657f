"""Reading and evaluating a JSON file of detections, in either of two formats.

A COCO results list identifies images and classes by id, so it needs a dataset with COCO ids. The
COCO annotation file that `daod predict` writes identifies them by name, and works with any dataset.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np

from daod.data import Dataset, Record
from daod.data.dataset import rename_classes
from daod.data.formats.markup import read_json
from daod.evaluation.detections import Detections
from daod.evaluation.scores import Scores
from daod.evaluation.scoring import get_dataset_name, match_classes, remap_labels, score
from daod.utils.errors import UserError

_FORMAT_DESCRIPTION = (
    "a JSON list of objects with image_id, category_id, bbox and score, "
    "or the COCO file that `daod predict` writes"
)
_Number = float | None  # None becomes NaN, which is reported with the detection's index
_STANDARD_SCORE_THRESHOLD = 0.05
_MAX_EXPECTED_MIN_SCORE = 0.1  # a small file's lowest score can lie above the threshold
_SKIPPED_IMAGE_INDEX = -1  # an image of the file that is not in the dataset

logger = logging.getLogger(__name__)


class CocoResult(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[_Number, _Number, _Number, _Number]
    score: _Number


class CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: int
    height: int
    file_bytes: int | None = None


class CocoCategory(msgspec.Struct):
    id: int
    name: str


class _CocoFile(msgspec.Struct):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoResult]
    info: Any = None  # free-form in COCO


class _ParsedResults(NamedTuple):
    detections: list[Detections]  # one entry per image of the dataset
    classes: list[str] | None  # the names that the labels index; None for the dataset's classes
    min_score: float | None
    info: dict[str, Any]


def read_results(path: Path, dataset: Dataset) -> list[Detections]:
    """Read a detections file, and warn if it declares other classes than `dataset`.

    Returns:
        One `Detections` per image of `dataset`, with labels that index `dataset.classes`.

    Raises:
        UserError: if the file is malformed, or does not match the images of `dataset`.
    """
    parsed = _parse_results(Path(path), dataset)
    if parsed.classes is None:
        return parsed.detections
    label_map = match_classes(parsed.classes, dataset)
    unmatched = [name for name, label in zip(parsed.classes, label_map, strict=True) if label < 0]
    unmatched += [name for label, name in enumerate(dataset.classes) if label not in label_map]
    if unmatched:
        dataset_name = get_dataset_name(dataset)
        logger.warning("Classes in only one of %s and %s: %s.", path, dataset_name, unmatched)
    return [remap_labels(detections, label_map) for detections in parsed.detections]


def score_results(
    path: Path,
    dataset: Dataset,
    *,
    classes: Sequence[str] | None = None,
    mapping: Mapping[str, str] | None = None,
    metric: str | None = None,
    max_detections: int | None = None,
) -> Scores:
    """Evaluate a detections file on `dataset.with_classes(classes, mapping)`.

    Args:
        dataset: as opened, because merging or dropping classes discards their COCO ids.
        metric: as in `score`.
        max_detections: as in `score`.

    Returns:
        The scores, with the file's score threshold and detection limit in the protocol.
    """
    parsed = _parse_results(Path(path), dataset)
    pred_classes = parsed.classes
    if pred_classes is None:
        pred_classes = rename_classes(dataset.classes, mapping)
    scores = score(
        dataset.with_classes(classes, mapping),
        parsed.detections,
        pred_classes,
        metric=metric,
        max_detections=max_detections,
    )
    return scores.extend_protocol(*_describe_truncation(parsed))


def _describe_truncation(parsed: _ParsedResults) -> tuple[list[str], list[str]]:
    """Return the protocol conditions and notes for a file's score threshold and detection limit."""
    conditions, notes = [], []
    threshold, min_score = parsed.info.get("score_threshold"), parsed.min_score
    if isinstance(threshold, int | float):
        conditions.append(f"file cut at score threshold {threshold:g}")
        if threshold > _STANDARD_SCORE_THRESHOLD:
            notes.append(
                f"The file has no detections below score {threshold:g}, which lowers AP. Evaluate "
                "the run directly, or repeat `daod predict` with --threshold 0."
            )
    elif min_score is not None:
        conditions.append(f"lowest score in the file {min_score:.3g}")
        if min_score > _MAX_EXPECTED_MIN_SCORE:
            notes.append(
                f"The file has no detections below score {min_score:.3g}. If a score threshold "
                "removed them, AP is underestimated. The standard threshold is "
                f"{_STANDARD_SCORE_THRESHOLD}."
            )
    max_detections = parsed.info.get("max_detections")
    if isinstance(max_detections, int):
        conditions.append(f"file cut at {max_detections} detections per image")
    return conditions, notes


def _parse_results(path: Path, dataset: Dataset) -> _ParsedResults:
    """Read a detections file and group its detections by the images of `dataset`."""
    content = read_json(str(path), list[CocoResult] | _CocoFile, _FORMAT_DESCRIPTION)
    dataset_name = get_dataset_name(dataset)
    if isinstance(content, _CocoFile):
        results, id_source = content.annotations, "the file"
        classes = [category.name for category in content.categories]
        category_ids: Sequence[int] = [category.id for category in content.categories]
        index_by_id = _match_images_by_name(path, content.images, dataset)
        if len(index_by_id) < len(content.images) or len(set(category_ids)) < len(category_ids):
            raise UserError(f"{path}: duplicate image id or category id. Make the ids unique.")
        info = content.info if isinstance(content.info, dict) else {}
    elif dataset.category_ids is None:
        raise UserError(
            f"{path} identifies images and classes by id, but {dataset_name} has no COCO ids. "
            "Pass its COCO annotation file as --data, or use the file that `daod predict` writes, "
            "which identifies them by name."
        )
    else:
        results, id_source, classes, info = content, dataset_name, None, {}
        category_ids = dataset.category_ids
        index_by_id = {str(image_id): index for index, image_id in enumerate(dataset.ids)}

    label_by_id = {category_id: label for label, category_id in enumerate(category_ids)}
    try:
        image_indices = np.array([index_by_id[str(row.image_id)] for row in results], np.int64)
        labels = np.array([label_by_id[row.category_id] for row in results], np.int64)
    except KeyError as error:
        (unknown_id,) = error.args
        field = "image_id" if isinstance(unknown_id, str) else "category_id"
        raise UserError(
            f"{path}: {field} {unknown_id} is not defined in {id_source}. Check that --data is "
            "the dataset and split that the detections were computed on."
        ) from error

    detections = Detections(*parse_boxes_and_scores(path, results), labels)
    return _ParsedResults(
        detections=group_by_image(detections, image_indices, len(dataset)),
        classes=classes,
        min_score=float(detections.scores.min()) if results else None,
        info=info,
    )


def group_by_image(
    detections: Detections, image_indices: np.ndarray, image_count: int
) -> list[Detections]:
    """Split `detections` by their `image_indices`, and drop those with a negative index."""
    order = np.argsort(image_indices, kind="stable")
    image_offsets = np.searchsorted(image_indices[order], np.arange(image_count))
    return [detections.select(rows) for rows in np.split(order, image_offsets)[1:]]


def parse_boxes_and_scores(
    path: Path, results: Sequence[CocoResult]
) -> tuple[np.ndarray, np.ndarray]:
    """Validate `results`, and return their xyxy boxes [N, 4] and scores [N]."""
    boxes = np.array([result.bbox for result in results], np.float64).reshape(-1, 4)
    scores = np.array([result.score for result in results], np.float64)
    is_finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    is_valid = is_finite & (boxes[:, 2:] >= 0).all(axis=1)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise UserError(
            f"{path}: the detection at index {index} has bbox {boxes[index].tolist()} and score "
            f"{scores[index]}. Use finite numbers, and the bbox format x, y, width, height."
        )
    boxes[:, 2:] += boxes[:, :2]
    return boxes, scores


def _match_images_by_name(
    path: Path, images: Sequence[CocoImage], dataset: Dataset
) -> dict[str, int]:
    """Map each image id of the file to the index of the record whose path ends in its file_name."""
    image_by_parts = {PurePosixPath(image.file_name).parts: image for image in images}
    if len(image_by_parts) < len(images):
        raise UserError(f"{path}: duplicate file_name. Use a unique relative path for each image.")
    index_by_id = {str(image.id): _SKIPPED_IMAGE_INDEX for image in images}
    hint = "Run `daod predict` on one directory that contains all the images of --data."
    for index, record in enumerate(dataset):
        parts = record.path.absolute().parts
        suffixes = (parts[start:] for start in range(len(parts)))  # longest first
        image = next((image_by_parts[key] for key in suffixes if key in image_by_parts), None)
        if image is None:
            raise UserError(f"{path} does not list the image {record.path}. {hint}")
        previous_index = index_by_id[str(image.id)]
        if previous_index != _SKIPPED_IMAGE_INDEX:
            raise UserError(
                f"{path}: file_name {image.file_name} matches both "
                f"{dataset.paths[previous_index]} and {record.path}. {hint}"
            )
        if has_size_mismatch(image, record):
            raise UserError(
                f"{path}: file_name {image.file_name} matches {record.path}, but the size "
                f"differs. {hint}"
            )
        index_by_id[str(image.id)] = index
    return index_by_id


def has_size_mismatch(image: CocoImage, record: Record) -> bool:
    """Compare the file or image sizes, to distinguish train/1.jpg from val/1.jpg."""
    if image.file_bytes is not None and record.path.is_file():
        return image.file_bytes != record.path.stat().st_size
    return record.width > 0 and (image.width, image.height) != (record.width, record.height)
