"""KITTI's object labels: a text file for each image, with a class and 14 numbers a line."""

import os
import re
from dataclasses import replace
from functools import partial

from daod.data.files import get_file_name, get_parent_directory, read_file_header
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.parsing import parse_numbers, parse_optional_number
from daod.data.formats.sidecar import SidecarReader, parse_rows, read_rows
from daod.data.formats.voc import find_image_sets
from daod.utils.errors import UserError

_ROW = re.compile(rb"[A-Za-z][^\n:]*?([ \t]+-?[0-9][0-9.e+-]*){14,15}[ \t]*(\n|$)")
_MAX_SAMPLED_FILES = 50  # for format detection, if the directory names are not conclusive


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    if not source.path.is_dir():
        return None
    text_files = source.list_root_files(".txt")
    images, labels = (
        _filter_by_directory(source.images, "image_2"),
        _filter_by_directory(text_files, "label_2"),
    )
    if not images and not labels:
        sample = text_files[:: len(text_files) // _MAX_SAMPLED_FILES + 1]
        directories = {
            get_parent_directory(file) for file in sample if _ROW.match(read_file_header(file, 512))
        }
        if not directories:
            return None
        names = set(map(get_file_name, directories))
        labels = [file for file in text_files if get_file_name(get_parent_directory(file)) in names]
    images = images or source.images
    layout = SidecarReader(images, labels, _parse_file).build_layout(source)

    # Third parties divide `training` with lists, whose numbers start again in `testing`.
    lists = {name: files for name, files in find_image_sets(source).items() if name != "test"}
    training = [image for image in images if f"{os.sep}testing{os.sep}" not in image]
    read_list = SidecarReader(training, labels, _parse_file).read_list
    splits, is_official = dict(layout.splits), "training" in layout.splits
    for name, files in lists.items() if is_official else ():
        splits[name] = partial(read_list, file=min(files.values()))
    return replace(layout, splits=splits, has_image_list=is_official, allows_extra_images=True)


def _filter_by_directory(paths: list[str], directory: str) -> list[str]:
    return [path for path in paths if f"{os.sep}{directory}{os.sep}" in path]


def _parse_file(builder: DatasetBuilder, image: int, file: str) -> None:
    def add_row(fields: list[str]) -> None:
        name_length = 1  # exporters write class names with spaces as they are
        while name_length < len(fields) - 14 and fields[name_length][0].isalpha():
            name_length += 1
        if len(fields) - name_length not in (14, 15):  # the 15th is a score
            raise UserError(f"a KITTI line has 15 fields, and this has {len(fields)}")
        box = parse_numbers(fields[name_length + 3 : name_length + 7])
        score = parse_optional_number(fields[-1]) if len(fields) - name_length == 15 else None
        builder.add_box(
            image, builder.get_or_add_label(" ".join(fields[:name_length])), box, score=score
        )

    parse_rows(builder, file, read_rows(file), add_row)
