"""A directory of YOLO text files with a score column, as Ultralytics' `save_conf` writes them."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from daod.data import Dataset
from daod.data.files import get_parent_directory, get_suffix, has_prediction_output, walk_directory
from daod.data.formats.image_matching import match_label_files
from daod.data.formats.parsing import parse_numbers
from daod.data.formats.sidecar import read_rows
from daod.data.formats.yolo import find_name_list, select_label_files
from daod.data.formats.yolo_manifest import find_manifest
from daod.data.formats.yolo_rows import (
    ROW_FORMS,
    RowLayout,
    infer_row_layout,
    parse_shape,
    resembles_boxes,
)
from daod.data.path_names import is_dataset_subdirectory
from daod.evaluation import Detections
from daod.inference.prediction_files.table import (
    LABELS_HINT,
    PredictionTable,
    build_no_common_image_error,
    is_in_other_split,
    read_yolo_names,
)
from daod.utils.errors import UserError, build_unknown_name_error

OPTIONS = ("names", "rows")

_MAX_SAMPLED_FILES = 50  # to infer the row layout
_SCORED_BOX_FIELD_COUNT = 6


def read_table(directory: Path, options: Mapping[str, str], images: Dataset) -> PredictionTable:
    """Read the text files under `directory` that are named after an image of `images`."""
    if has_prediction_output(directory) or has_prediction_output(directory.parent):
        raise UserError(
            f"{directory}: `daod predict` writes no scores in the YOLO format. Pass the run itself "
            "as --teacher, or repeat `daod predict` with --format coco."
        )
    form = options.get("rows")
    if form not in (None, *ROW_FORMS):
        raise build_unknown_name_error("value of ,rows=", str(form), ROW_FORMS)
    file_by_index = _match_files(directory, images)
    files = list(file_by_index.values())

    @functools.cache
    def sample_resembles_boxes() -> bool:
        sample = files[:: len(files) // _MAX_SAMPLED_FILES + 1]
        return resembles_boxes([fields for file in sample for fields in read_rows(file).values()])

    tables = []
    for file in files:
        rows = read_rows(file)
        try:
            layout = (
                RowLayout(form)
                if form
                else infer_row_layout(list(rows.values()), sample_resembles_boxes)
            )
        except UserError as error:
            raise UserError(f"{file}:{min(rows)}: {error}.") from error
        tables.append(np.array(list(_parse_rows(file, rows, layout))).reshape(-1, 6))

    names_file = (
        Path(options["names"]) if "names" in options else _find_names_file(directory, files)
    )
    if names_file.suffix.lower() == ".json":
        raise UserError(
            f",names={names_file}: COCO categories do not define YOLO class indices. Pass the "
            "detector's data.yaml, or a text file of one class name per line."
        )
    names = read_yolo_names(names_file, files)
    class_ids = np.array(sorted(names))
    table = np.concatenate(tables)
    image_indices = np.repeat(list(file_by_index), list(map(len, tables)))
    is_known = np.isin(table[:, 5], class_ids)
    if not is_known.all():
        row = int(is_known.argmin())
        raise UserError(
            f"{file_by_index[image_indices[row]]}: the class id {table[row, 5]:g} is not among the "
            f"{len(names)} in {names_file}. Add the detector's own names with ,names=FILE."
        )
    boxes = table[:, :4] * np.tile(images.sizes[image_indices], 2)
    return PredictionTable(
        detections=Detections(boxes, table[:, 4], np.searchsorted(class_ids, table[:, 5])),
        image_indices=image_indices,
        is_covered=np.isin(np.arange(len(images)), list(file_by_index)),
        names=[names[class_id] for class_id in sorted(names)],
    )


def _match_files(directory: Path, images: Dataset) -> dict[int, str]:
    """Return the text file of each image that has one, by image index."""
    text_files = [file for file in walk_directory(directory) if get_suffix(file) == ".txt"]
    files = select_label_files(text_files, list(images.paths))
    if not files:
        raise UserError(
            f"{directory} contains no YOLO text files. Pass a directory of them, or a JSON file."
        )
    file_by_path = match_label_files(images.paths, files)
    file_by_index = {
        index: file_by_path[path]
        for index, path in enumerate(images.paths)
        if path in file_by_path
        and not is_in_other_split(
            path, Path(file_by_path[path]).relative_to(directory).parts[-3:-1], directory
        )
    }
    if not file_by_index:
        raise build_no_common_image_error(directory, files[0], images)
    return file_by_index


def _parse_rows(
    file: str, rows: dict[int, list[str]], layout: RowLayout
) -> Iterator[tuple[float, ...]]:
    """Yield the normalized xyxy box, the score and the class id of each row."""
    for line_number, fields in rows.items():
        try:
            box, score = parse_shape(fields, layout)
            class_id, last_value = parse_numbers([fields[0], fields[-1]])
        except UserError as error:
            raise UserError(f"{file}:{line_number}: {error}.") from error
        if len(fields) == _SCORED_BOX_FIELD_COUNT:
            score = last_value  # `parse_shape` reads the score 1 as a track id
        if score is None:
            raise UserError(
                f"{file}:{line_number}: the row has no score. A prediction is `class x y width "
                f"height score`, which Ultralytics writes with save_conf=True. {LABELS_HINT}"
            )
        if box[2] < box[0] or box[3] < box[1]:
            raise UserError(f"{file}:{line_number}: the width or height is negative. Correct it.")
        yield (*box, score, class_id)


def _find_names_file(directory: Path, files: list[str]) -> Path:
    """Return the manifest or name list that is nearest to the common directory of `files`."""
    current = Path(os.path.commonpath(list(map(get_parent_directory, files))))
    while not (file := find_manifest(current) or find_name_list(current)):
        if not (directory in current.parents or is_dataset_subdirectory(current)):
            raise UserError(
                f"{directory} has class ids but no class names. Append ,names=FILE to the "
                "--teacher path, where FILE is the detector's data.yaml, or a text file of one "
                "class name per line."
            )
        current = current.parent
    return file
