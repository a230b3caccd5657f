"""LabelMe JSON: a file for each image. X-AnyLabeling writes the same format."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from daod.data.files import get_stem
from daod.data.formats.builder import DatasetBuilder, check_box_count
from daod.data.formats.image_matching import strip_image_suffix
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.markup import read_json
from daod.data.formats.parsing import parse_numbers, parse_optional_number
from daod.data.formats.shapes import SKIPPED_SHAPES, Box, enclose_polygon
from daod.data.formats.sidecar import SidecarReader
from daod.data.formats.signatures import LABELME, identify_format
from daod.data.record import ANY_CLASS, Kind
from daod.utils.errors import UserError, build_unknown_name_error

_RECTANGLES = ("rectangle", "rotation", "oriented_rectangle")  # the last two list four corners
_AREA_TYPES = (*_RECTANGLES, "polygon", "circle", "mask", "quadrilateral", "cuboid")
_LINE_TYPES = ("point", "points", "line", "linestrip")
_IGNORE_LABEL, _BACKGROUND_LABEL = "__ignore__", "_background_"
_MAX_SAMPLED_FILES = 50


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None
    score: Any = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: Any = None
    image_height: Any = None


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    files = source.list_label_files(".json")
    sample = files[:: len(files) // _MAX_SAMPLED_FILES + 1]
    if not any(identify_format(file) == LABELME for file in sample):
        return None
    if not source.path.is_dir():
        raise UserError(f"{source.path} is the LabelMe file of one image. Pass its directory.")
    stems = set(map(get_stem, source.images))
    labels = [
        file
        for file in files
        if strip_image_suffix(get_stem(file)) in stems or identify_format(file) == LABELME
    ]
    return SidecarReader(
        source.images, labels, _parse_file, read_image_name=_read_image_path
    ).build_layout(source)


def _load_file(file: str) -> _File:
    content: _File = read_json(file, _File, "a LabelMe file")
    check_box_count(len(content.shapes), file)
    return content


def _read_image_path(file: str) -> str:
    with suppress(UserError):  # reported when the file is read for its boxes
        return _load_file(file).image_path or ""
    return ""


def _parse_file(builder: DatasetBuilder, image: int, file: str) -> None:
    content = _load_file(file)
    builder.drops_duplicates = True
    builder.set_declared_size(image, content.image_width, content.image_height)

    # Polygons and masks with one label and one group_id are the visible parts of one object.
    objects: dict[object, list[int]] = {}
    for index, shape in enumerate(content.shapes):
        if shape.shape_type in _LINE_TYPES:
            builder.add_note(SKIPPED_SHAPES, file)
        elif shape.label != _BACKGROUND_LABEL:
            is_object_part = shape.group_id is not None and shape.shape_type not in _RECTANGLES
            objects.setdefault(
                (shape.label, shape.group_id) if is_object_part else index, []
            ).append(index)
    for indices in objects.values():
        try:
            _add_object(builder, image, [content.shapes[index] for index in indices])
        except UserError as error:
            builder.add_error(f"{file}: shapes[{indices[0]}]", error)


def _add_object(builder: DatasetBuilder, image: int, parts: list[_Shape]) -> None:
    box = enclose_polygon([value for part in parts for value in _enclose_shape(part)])
    first = parts[0]
    label = (
        ANY_CLASS if first.label == _IGNORE_LABEL else builder.get_or_add_label(str(first.label))
    )
    kind = Kind.DIFFICULT if first.difficult else Kind.OBJECT
    builder.add_box(image, label, box, kind, score=parse_optional_number(first.score))


def _enclose_shape(shape: _Shape) -> Box:
    shape_type = shape.shape_type or "polygon"
    if shape_type not in _AREA_TYPES:
        raise build_unknown_name_error("shape_type", shape_type, [*_AREA_TYPES, *_LINE_TYPES])
    values = parse_numbers(str(value) for point in shape.points for value in point)
    if len(values) < 4 or (shape_type == "circle" and len(values) != 4):
        raise UserError(f"a {shape_type} cannot have {len(shape.points)} points")
    if shape_type == "circle":  # its center, and a point on it
        x, y, radius = values[0], values[1], math.dist(values[:2], values[2:])
        return x - radius, y - radius, x + radius, y + radius
    x1, y1, x2, y2 = enclose_polygon(values)
    return (x1, y1, x2 + 1, y2 + 1) if shape_type == "mask" else (x1, y1, x2, y2)
