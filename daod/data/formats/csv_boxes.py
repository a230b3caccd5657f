"""CSV with a row for each box, in pixels, as TensorFlow, Roboflow and keras-retinanet use it."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property, partial

from daod.data.files import (
    MAX_INDEX_BYTES,
    get_file_name,
    get_parent_directory,
    get_stem,
    read_file_header,
    read_text,
)
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.csv_table import Schema, find_schema, split_rows
from daod.data.formats.image_list import build_list_layout
from daod.data.formats.image_matching import strip_image_suffix
from daod.data.formats.index_file import add_images, find_index_files
from daod.data.formats.layout import OTHER_SPLIT, DatasetLayout, DatasetLocation
from daod.data.formats.parsing import parse_numbers
from daod.data.formats.shapes import Box, enclose_polygon
from daod.data.formats.signatures import identify_format
from daod.data.images import is_image
from daod.data.path_names import find_split_word, is_split_name, normalize_file_name
from daod.data.record import Kind
from daod.utils.errors import UserError, build_unknown_name_error

_MAX_BYTES = MAX_INDEX_BYTES // 8  # rows take many times the size of their file
_BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
_DEFAULT_CLASS = "object"
_ROBOFLOW_FILE = "_annotations.csv"
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL = re.compile(r"-?\d*([.,])\d+")

_Row = tuple[int, list[str]]  # its line number and its fields


@dataclass(frozen=True)
class _Table:
    file: str
    schema: Schema
    rows: list[_Row]

    def get_field(self, fields: list[str], key: str) -> str:
        """Return a row's value for a key of `Schema.columns`, or "" if it has none."""
        index = self.schema.columns.get(key, len(fields))
        return fields[index] if index < len(fields) else ""

    def parse_number(self, field: str) -> float:
        """Parse a number with a decimal point or a decimal comma.

        Raises:
            UserError: `field` is not a number, or its one separator could mark thousands.
        """
        if match := _THOUSANDS.fullmatch(field):
            usual_marks = {".", ","} if self.schema.delimiter == ";" else {"."}
            if match[1] not in (self._decimal_marks or usual_marks):
                raise UserError(
                    f"{field!r} could be a decimal or have a thousands separator. "
                    "Save the numbers without thousands separators, and with decimal points"
                )
        return parse_numbers([field.replace(",", ".") if field.count(",") == 1 else field])[0]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks of the coordinates that cannot have a thousands separator."""
        fields = (row[i] for _, row in self.rows for i in self.schema.box_columns if i < len(row))
        decimals = (
            _DECIMAL.fullmatch(field) for field in fields if not _THOUSANDS.fullmatch(field)
        )
        return {match[1] for match in decimals if match}


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    files = [*find_index_files(source, ".csv"), *find_index_files(source, ".tsv")]
    schemas = {
        file: find_schema(read_file_header(file).decode(errors="replace"))
        for file in files
        if not identify_format(file)
    }
    # Roboflow's file is matched by name, so that a corrupt one is reported.
    files = [
        file
        for file, schema in schemas.items()
        if schema or get_file_name(file) == _ROBOFLOW_FILE or not source.path.is_dir()
    ]
    if not files:
        return None
    layout = build_list_layout(source, files, partial(_read_file, files), options=("bbox",))
    if len(files) == 1 and (schema := schemas[files[0]]) and "split" in schema.columns:
        tables = _group_by_split(_load_table(files[0]))
        if len(tables) > 1 and any(map(is_split_name, tables)):
            splits = {name: partial(_read_table, source, table) for name, table in tables.items()}
            return replace(layout, splits=splits)
    return layout


def _load_table(file: str) -> _Table:
    text = read_text(file, _MAX_BYTES)
    schema = find_schema(text)
    if schema is None:
        raise UserError(
            f"{file}: found no header that names an image and a box. Start the file with one, such "
            "as filename,class,xmin,ymin,xmax,ymax or filename,class,x,y,w,h."
        )
    try:
        rows = [
            (line, fields)
            for line, fields in split_rows(text, schema.delimiter)
            if line > schema.header_line and fields != schema.header
        ]
    except UserError as error:
        raise UserError(f"{file}: {error}.") from error
    return _Table(file, schema, rows)


def _group_by_split(table: _Table) -> dict[str, _Table]:
    groups: dict[str, list[_Row]] = {}
    for row in table.rows:
        groups.setdefault(table.get_field(row[1], "split").lower() or OTHER_SPLIT, []).append(row)
    return {name: replace(table, rows=rows) for name, rows in groups.items()}


def _read_file(
    files: list[str],
    selected_paths: Container[str] | None,
    source: DatasetLocation,
    file: str,
    builder: DatasetBuilder,
) -> None:
    first_image = len(builder.paths)
    _read_table(source, _load_table(file), builder, selected_paths)

    # An image without objects has no row, so a directory's only table also covers unlisted images.
    table_directory = get_parent_directory(file)
    if not source.path.is_dir() or find_split_word(get_stem(file)):
        return
    if (
        sum(f"{get_parent_directory(other)}/".startswith(f"{table_directory}/") for other in files)
        > 1
    ):
        return
    listed_paths = set(builder.paths[first_image:])
    directories = {
        path
        for path in map(get_parent_directory, listed_paths)
        if f"{path}/".startswith(f"{table_directory}/")
    }
    for path in source.images:
        if get_parent_directory(path) in directories and path not in listed_paths:
            builder.add_image(path, file)
            if builder.read_labels:
                builder.add_note("images without a row, treated as background", path)


def _read_table(
    source: DatasetLocation,
    table: _Table,
    builder: DatasetBuilder,
    selected_paths: Container[str] | None = None,
) -> None:
    rows_by_image: dict[str, list[_Row]] = {}
    for line, fields in table.rows:
        if name := table.get_field(fields, "image"):
            rows_by_image.setdefault(name, []).append((line, fields))
        else:
            builder.add_error(f"{table.file}:{line}", "the row names no image")
    has_extensions = any(map(is_image, rows_by_image))
    images = add_images(
        builder,
        source,
        table.file,
        list(rows_by_image),
        image_directories=("{}", "images/{}"),
        key=normalize_file_name
        if has_extensions
        else lambda name: normalize_file_name(strip_image_suffix(name)),
        selected_paths=selected_paths,
    )
    if not builder.read_labels:
        return
    builder.mark_split_labelled()
    builder.drops_duplicates = True
    box_format = _get_box_format(table, source.options.get("bbox"))
    if "class" not in table.schema.columns:
        builder.add_note(f"tables with no class column, read as `{_DEFAULT_CLASS}`", table.file)
    for image, rows in zip(images, rows_by_image.values(), strict=True):
        if image is None:
            continue
        for line, fields in rows:
            try:
                _add_row(builder, image, table, fields, box_format)
            except UserError as error:
                builder.add_error(f"{table.file}:{line}", error)


def _get_box_format(table: _Table, option: str | None) -> str:
    box_format = option or table.schema.box_format
    if box_format is None:
        raise UserError(
            f"{table.file}: the column bbox has an unknown coordinate format. Add "
            ",bbox=xywh, ,bbox=xyxy or ,bbox=cxcywh to the DATA string."
        )
    if box_format not in _BOX_FORMATS:
        raise build_unknown_name_error("value of ,bbox=", box_format, _BOX_FORMATS)
    if option is None and not table.schema.header:
        for line, fields in table.rows:
            values = [table.parse_number(x) for x in fields[1:5] if re.fullmatch(r"[\d.]+", x)]
            if len(values) == 4 and (values[2] < values[0] or values[3] < values[1]):
                raise UserError(
                    f"{table.file}:{line}: without a header a row is image, x1, y1, x2, y2, class, "
                    "but here x2 or y2 is smaller. Add a header, or ,bbox=xywh or ,bbox=xyxy to "
                    "the DATA string."
                )
    return box_format


def _add_row(
    builder: DatasetBuilder, image: int, table: _Table, fields: list[str], box_format: str
) -> None:
    schema = table.schema
    column_count = len(schema.header) or 6
    if any(fields[column_count:]) or 1 < len(fields) <= max(schema.box_columns):
        raise UserError(f"the table has {column_count} columns, and this row has {len(fields)}")

    def parse_column(key: str) -> float | None:
        field = table.get_field(fields, key).lower()
        field = {"true": "1", "false": "0"}.get(field, field)
        return table.parse_number(field) if field else None

    coordinates = [fields[index] for index in schema.box_columns if index < len(fields)]
    if schema.box_format is None:
        coordinates = re.findall(r"[^\s,;()\[\]]+", "".join(coordinates))
    if not any(coordinates):  # an image without objects
        if table.get_field(fields, "class"):
            builder.add_note("rows with a class but no box, skipped", builder.paths[image])
        return
    if parse_column("rotation"):
        raise UserError(
            "the box is rotated, and CSV has no convention for the angle's unit and pivot. "
            "Export the labels as COCO, CVAT XML or YOLO oriented boxes"
        )
    builder.set_declared_size(image, parse_column("image_width"), parse_column("image_height"))
    name = table.get_field(fields, "class") if "class" in schema.columns else _DEFAULT_CLASS
    kind = Kind.DIFFICULT if parse_column("difficult") else Kind.OBJECT
    builder.add_box(
        image,
        builder.get_or_add_label(name),
        _convert_to_corners(list(map(table.parse_number, coordinates)), box_format),
        Kind.CROWD if parse_column("iscrowd") else kind,
        score=parse_column("score"),
    )


def _convert_to_corners(values: list[float], box_format: str) -> Box:
    if len(values) == 8:
        return enclose_polygon(values)
    if len(values) != 4:
        raise UserError(f"a box has 4 numbers, and this has {len(values)}")
    x, y, third, fourth = values
    if box_format == "xywh":
        return x, y, x + third, y + fourth
    if box_format == "cxcywh":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return x, y, third, fourth
