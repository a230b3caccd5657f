"""Splitting a CSV file into rows, and inferring its schema."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from daod.data.images import is_image
from daod.utils.errors import UserError

_DELIMITERS = ",;\t"
_MAX_HEADER_ROW = 20  # spreadsheets may have a title above the header

# Header names in order of precedence, in lower case and without spaces or punctuation.
_COLUMN_NAMES = {
    "image": "filename file filepath imagefilename imagename imagepath imagefile imgname imgpath "
    "fname path image img imageid imgid frame name id",
    "class": "classname labelname categoryname class label category classes labels name "
    "classid labelid categoryid cls objectclass objectname objecttype species tag type",
    "image_width": "imagewidth imgwidth imgw width",
    "image_height": "imageheight imgheight imgh height",
    "score": "score scores confidence confidencescore conf probability prob",
    "rotation": "rotation angle",
    "split": "split subset set",
    "iscrowd": "iscrowd",
    "difficult": "difficult",
}
_ORIGINS = ("xmin ymin", "x1 y1", "left top", "xtl ytl", "x0 y0", "minx miny", "x y")
_CENTERS = ("xcenter ycenter", "centerx centery", "xcentre ycentre", "cx cy", "xc yc")
_SIZES = ("w h", "width height")
_CORNERS = (
    "x1 y1 x2 y2 x3 y3 x4 y4",
    "xmin ymin xmax ymax",
    "x1 y1 x2 y2",
    "x0 y0 x1 y1",
    "left top right bottom",
    "xtl ytl xbr ybr",
    "minx miny maxx maxy",
)
_BOX_COLUMNS = [
    *(("xyxy", corners) for corners in _CORNERS),
    *(("xywh", f"{origin} {size}") for origin in _ORIGINS for size in _SIZES),
    *(("cxcywh", f"{center} {size}") for center in _CENTERS for size in _SIZES),
]


@dataclass(frozen=True)
class Schema:
    """The meaning of a table's columns.

    Attributes:
        header: the header's fields, or none for a table in the keras-retinanet order.
        header_line: the number of the line on which the header ends; 0 without one.
        columns: the index of the column for each key of `_COLUMN_NAMES` that the table has.
        box_columns: the indices of the coordinates, or of the one column that holds them all.
        box_format: "xyxy", "xywh" or "cxcywh", or None if the header does not determine it.
    """

    delimiter: str
    header: list[str]
    header_line: int
    columns: dict[str, int]
    box_columns: list[int]
    box_format: str | None


def find_schema(text: str) -> Schema | None:
    """Return the schema of the table that `text` starts, or None if it is not a table of boxes."""
    for delimiter in _DELIMITERS:
        try:
            rows = list(islice(split_rows(text, delimiter), _MAX_HEADER_ROW))
        except UserError:
            continue
        for line, fields in rows:
            if schema := _parse_header(fields, delimiter, line):
                return schema
        if rows and _is_headerless([fields for _, fields in rows[:-1] or rows]):
            return Schema(delimiter, [], 0, {"image": 0, "class": 5}, [1, 2, 3, 4], "xyxy")
    return None


def split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped fields of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(fields := [field.strip() for field in row]):
                yield reader.line_num, fields
    except csv.Error as error:
        raise UserError(f"line {reader.line_num} is not valid CSV ({error})") from error


def _parse_header(fields: list[str], delimiter: str, line: int) -> Schema | None:
    names = [re.sub(r"[\W_]|\(px\)", "", field.lower()) for field in fields]
    box = _find_box_columns(names)
    if box is None:
        return None
    box_format, box_columns = box
    unused = {name: i for i, name in reversed(list(enumerate(names))) if i not in box_columns}
    columns = {}
    for key, aliases in _COLUMN_NAMES.items():
        if name := next((alias for alias in aliases.split() if alias in unused), None):
            columns[key] = unused.pop(name)
    if "image" not in columns:
        return None
    return Schema(delimiter, fields, line, columns, box_columns, box_format)


def _find_box_columns(names: list[str]) -> tuple[str | None, list[int]] | None:
    for prefix in ("bbox", "box", ""):
        for box_format, box_names in _BOX_COLUMNS:
            if all(prefix + name in names for name in box_names.split()):
                return box_format, [names.index(prefix + name) for name in box_names.split()]
    return (None, [names.index("bbox")]) if "bbox" in names else None


def _is_headerless(rows: list[list[str]]) -> bool:
    """Return whether each row is `image, x1, y1, x2, y2, class`, with a non-numeric class."""

    def is_number(field: str) -> bool:
        return bool(re.fullmatch(r"-?[\d.,]+", field))

    box_rows = [row for row in rows if any(row[1:])]
    return all(len(row) == 6 and is_image(row[0]) for row in rows) and all(
        all(map(is_number, row[1:5])) and not is_number(row[5]) for row in box_rows
    )
