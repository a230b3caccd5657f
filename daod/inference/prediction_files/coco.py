"""Predictions as JSON: a COCO file with scored annotations, or a COCO results list.

A results list defines neither its image ids nor its category ids. They are resolved by a COCO file
(detectron2, MMDetection), or are file stems and indices into a list of names (Ultralytics).
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from daod.data import NO_MATCH, Dataset
from daod.data.discovery.spec import parse_spec
from daod.data.files import get_file_name, get_stem, get_suffix
from daod.data.formats.coco import find_coco_files
from daod.data.formats.layout import DatasetLocation
from daod.data.formats.markup import read_json
from daod.evaluation import Detections
from daod.evaluation.results import (
    CocoCategory,
    CocoImage,
    CocoResult,
    has_size_mismatch,
    parse_boxes_and_scores,
)
from daod.inference.prediction_files.image_names import match_image_names
from daod.inference.prediction_files.table import LABELS_HINT, PredictionTable, read_yolo_names
from daod.utils.errors import UserError, build_unknown_name_error

OPTIONS = ("names", "first_id")

_FORMAT_DESCRIPTION = "a COCO file, or a list of objects with image_id, category_id, bbox and score"
_NAMES_HINT = (
    "Append ,names=FILE to the --teacher path, where FILE is the COCO file that the detector was "
    "evaluated on, its data.yaml, or a text file of one class name per line."
)

logger = logging.getLogger(__name__)


class _Result(CocoResult, gc=False):
    score: float | None = None
    confidence: float | None = None
    file_name: str | None = None  # Ultralytics
    category_name: str | None = None  # SAHI


class _Image(CocoImage):
    width: int = 0
    height: int = 0


class _Index(msgspec.Struct):
    """A COCO file without its annotations, which the decoder skips."""

    images: list[_Image]
    categories: list[CocoCategory] = []


class _File(_Index):
    annotations: list[_Result] = []


def read_table(path: Path, options: Mapping[str, str], images: Dataset) -> PredictionTable:
    """Read the JSON file `path`, and match its images to `images`."""
    content = read_json(str(path), list[_Result] | _File, _FORMAT_DESCRIPTION)
    results = content.annotations if isinstance(content, _File) else content
    if not results:
        raise UserError(f"{path} has no detections. Lower the detector's score threshold.")
    for index, result in enumerate(results):
        result.score = result.confidence if result.score is None else result.score
        if result.score is None:
            raise UserError(f"{path}: the detection at index {index} has no score. {LABELS_HINT}")
    boxes, scores = parse_boxes_and_scores(path, results)
    if isinstance(content, _File) and options:
        raise UserError(f"{path} names its own categories. Remove ,{next(iter(options))}= from it.")

    index_path, coco_index = (
        (path, content)
        if isinstance(content, _File)
        else _find_index(path, results, options, images)
    )
    if coco_index and (isinstance(content, _File) or not results[0].file_name):
        keys = [str(result.image_id) for result in results]
        image_keys = [str(image.id) for image in coco_index.images]
        image_names = [image.file_name for image in coco_index.images]
    else:
        keys = [result.file_name or str(result.image_id) for result in results]
        image_keys = image_names = list(dict.fromkeys(keys))
    name_indices = _look_up_ids(path, "image_id", keys, image_keys, index_path)

    category_ids = [result.category_id for result in results]
    if "names" in options and coco_index is None:
        index_path = Path(options["names"])
        categories = _number_categories(
            path, set(category_ids), index_path, options.get("first_id")
        )
    elif "first_id" in options:
        raise UserError(f"{path}: ,first_id= needs ,names= with a data.yaml or a list of names.")
    elif coco_index and coco_index.categories and (options or not results[0].category_name):
        categories = [(category.id, category.name) for category in coco_index.categories]
    elif all(result.category_name for result in results):
        index_path = path
        categories = sorted({(result.category_id, str(result.category_name)) for result in results})
    elif index_path == path and coco_index:
        raise UserError(f"{path} has no `categories`. Add the id and name of each class.")
    else:
        raise UserError(f"{path} has category ids but no class names. {_NAMES_HINT}")
    known_ids = [category_id for category_id, _ in categories]
    labels = _look_up_ids(path, "category_id", category_ids, known_ids, index_path)

    matches = match_image_names(path, image_names, images)
    covered_indices = image_indices = matches[name_indices]
    if isinstance(content, _File):
        _check_image_sizes(path, content.images, matches, images)
        covered_indices = matches
    return PredictionTable(
        detections=Detections(boxes, scores, labels),
        image_indices=image_indices,
        is_covered=np.isin(np.arange(len(images)), covered_indices),
        names=[name for _, name in categories],
    )


def _find_index(
    path: Path, results: Sequence[_Result], options: Mapping[str, str], images: Dataset
) -> tuple[Path, _Index | None]:
    """Return the COCO file that defines the ids of a results list, or `path` and None."""
    names_file = options.get("names", "")
    if get_suffix(names_file) == ".json":
        return Path(names_file), _read_index(names_file)
    if results[0].file_name or images.format != "coco":
        return path, None

    image_ids = {str(result.image_id) for result in results}
    name_by_id = {
        str(image_id): get_file_name(image_path)
        for image_id, image_path in zip(images.ids, images.paths, strict=True)
    }
    if names_file:
        if image_ids <= name_by_id.keys() and any(
            get_stem(name_by_id[key]).lstrip("0") != key.lstrip("0") for key in image_ids
        ):
            raise UserError(
                f"{path}: image_id could be a file stem or an id of the target's COCO file. Pass "
                "that COCO file as ,names=FILE, or add a file_name to each detection."
            )
        return path, None
    if image_ids.isdisjoint(name_by_id) or not images.spec:
        return path, None
    for file in find_coco_files(DatasetLocation(Path(parse_spec(images.spec).base))):
        coco_index = _read_index(file)
        entries = {
            (str(image.id), PureWindowsPath(image.file_name).name) for image in coco_index.images
        }
        if entries >= name_by_id.items():
            logger.info("%s: using the image ids and category ids of %s.", path, file)
            return Path(file), coco_index
    return path, None


def _read_index(file: str) -> _Index:
    return read_json(file, _Index, "a COCO file with images and categories")


def _number_categories(
    path: Path, used_ids: set[int], names_file: Path, first_id: str | None
) -> list[tuple[int, str]]:
    """Return the category id and name of each class of a YOLO manifest or name list.

    Ultralytics counts category ids from 0 or from 1, depending on its version.

    Raises:
        UserError: if `first_id` is None and `used_ids` fit both.
    """
    names = read_yolo_names(names_file)
    if first_id is None:
        offsets = [
            offset
            for offset in (0, 1)
            if all(category_id - offset in names for category_id in used_ids)
        ]
        if len(offsets) == 2:
            category_id = min(used_ids)
            raise UserError(
                f"{path}: category_id {category_id} is {names[category_id]!r} if the ids count "
                f"from 0, and {names[category_id - 1]!r} if they count from 1. Append ,first_id=0 "
                "or ,first_id=1 to the --teacher path. Current Ultralytics counts from 1."
            )
        offset = offsets[0] if offsets else int(0 not in used_ids)  # the look-up reports the error
    elif first_id in ("0", "1"):
        offset = int(first_id)
    else:
        raise build_unknown_name_error("value of ,first_id=", first_id, ("0", "1"))
    return [(index + offset, name) for index, name in names.items()]


def _look_up_ids(
    path: Path, field: str, ids: Sequence[Any], known_ids: Sequence[Any], index_path: Path
) -> np.ndarray:
    """Return the index in `known_ids`, which `index_path` defines, of each of `ids`."""
    index_by_id = {key: index for index, key in enumerate(known_ids)}
    if len(index_by_id) < len(known_ids):
        raise UserError(f"{index_path} defines the same {field} twice. Make the ids unique.")
    try:
        return np.array([index_by_id[key] for key in ids], np.int64)
    except KeyError as error:
        hint = "Add its entry." if index_path == path else _NAMES_HINT
        raise UserError(
            f"{path}: {field} {error.args[0]} is not defined in {index_path}. {hint}"
        ) from error


def _check_image_sizes(
    path: Path, entries: Sequence[_Image], matches: np.ndarray, images: Dataset
) -> None:
    """Raise `UserError` if an entry describes another image than the one that it matches."""
    for entry, image_index in zip(entries, matches.tolist(), strict=True):
        if (
            image_index != NO_MATCH
            and entry.width
            and has_size_mismatch(entry, images[image_index])
        ):
            raise UserError(
                f"{path}: file_name {entry.file_name} matches {images.paths[image_index]}, but the "
                "size differs. Run the detector on the images of --tgt."
            )
