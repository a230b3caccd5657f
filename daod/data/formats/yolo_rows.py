"""The rows of a YOLO label file.

A row is a class id and a shape: a box, a polygon (an oriented box is one of four points), or a box
with keypoints. Ultralytics may append a score, then a track id. The row type is not marked, so it
is inferred from a file's rows and a sample of its dataset. Ambiguous rows are rejected.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from daod.data.formats.parsing import parse_numbers
from daod.data.formats.shapes import Box, enclose_polygon
from daod.utils.errors import UserError

ROW_FORMS = ("boxes", "polygons", "scored-polygons")
"""The values of the option `,rows=`."""

_INTEGER = re.compile(r"\d+(\.0)?")
_MAX_FRACTION = 2  # coordinates somewhat past the border are common, and are clipped
_TOLERANCE = 0.02  # of the image's side, by which a box or a keypoint may overshoot
_MIN_PLAUSIBLE_FRACTION = 0.9
_ROWS_OPTION_HINT = (
    "Add ,rows=boxes to the DATA string if a box comes first, or ,rows=polygons if it does not"
)


class RowLayout(NamedTuple):
    """How to read the rows of one file.

    Attributes:
        form: one of `ROW_FORMS`, or None if each row's length decides.
        keypoint_values: the number of values between a box and its score.
    """

    form: str | None = None
    keypoint_values: int = 0


def infer_row_layout(
    rows: Sequence[Sequence[str]], dataset_resembles_boxes: Callable[[], bool]
) -> RowLayout:
    """Infer the layout of a file's rows, each given as its fields.

    Args:
        dataset_resembles_boxes: returns `resembles_boxes` for a sample of the whole dataset's rows.

    Raises:
        UserError: the rows could be boxes with extra columns as well as polygons.
    """
    rows = _drop_scored_boxes(rows)
    lengths = set(map(len, rows))
    if len(lengths) != 1 or (length := lengths.pop()) <= 6:
        return RowLayout()
    if length == 7:
        for column in (6, 5):
            if any(_is_track_id(row[column]) for row in rows):
                return RowLayout("boxes")
            if all(_INTEGER.fullmatch(row[column]) for row in rows):
                raise UserError(
                    "a row of 7 fields that ends like this could be `class x y width height score "
                    f"track_id` or a polygon of three points. {_ROWS_OPTION_HINT}"
                )
    elif _has_keypoints(rows, length):
        return RowLayout("boxes", length - 5)
    elif length == 11 and _could_be_tracked(rows):
        if any(_is_track_id(row[-1]) for row in rows):
            return RowLayout("scored-polygons")
        raise UserError(
            "a row of 11 fields that ends like this could be an oriented box with a score and a "
            "track id, or a polygon of five points. Add ,rows=scored-polygons to the DATA string "
            "for the first, or ,rows=polygons for the second"
        )
    if dataset_resembles_boxes():
        raise UserError(
            f"the rows have {length} fields, and could be boxes with {length - 5} extra columns, "
            f"such as keypoints, as well as polygons. {_ROWS_OPTION_HINT}"
        )
    return RowLayout()


def resembles_boxes(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `rows` have one length, and nearly all could be a box with extra columns."""
    rows = _drop_scored_boxes(rows)
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 7:
        return False
    return sum(map(_could_be_box, rows)) >= _MIN_PLAUSIBLE_FRACTION * len(rows)


def parse_shape(fields: Sequence[str], layout: RowLayout) -> tuple[Box, float | None]:
    """Return the box in fractions of the image, and the score if any, of the fields of a row."""
    values = parse_numbers(fields[1:])
    if len(values) < 4:
        raise UserError(f"a line is `class x y width height`, and this has {len(fields)} fields")
    if len(values) <= 5 or layout.form == "boxes":
        _check_fractions(values[:4])
        x, y, width, height = values[:4]
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return box, _find_score(values[4 + layout.keypoint_values :], fields[-1])

    if _is_track_id(fields[-1]) or (layout.form == "scored-polygons" and len(values) % 2 == 0):
        values.pop()
        if len(values) == 5:
            return parse_shape(fields, RowLayout("boxes"))
    _check_fractions(values)
    if len(values) % 2 and len(values) != 9 and layout.form is None:  # 9: an oriented box's score
        raise UserError(
            f"{len(values)} numbers are neither a box nor a polygon's pairs of x and y, so some "
            f"are a score or keypoints. {_ROWS_OPTION_HINT}"
        )
    score = values.pop() if len(values) % 2 else None
    return enclose_polygon(values), score


def _drop_scored_boxes(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Leave out the rows of 6 fields among those of 7: boxes that a tracker has given no id."""
    return [row for row in rows if len(row) == 7] if set(map(len, rows)) == {6, 7} else rows


def _could_be_box(fields: Sequence[str]) -> bool:
    """Return whether the row is an in-image box, then up to 3 values or keypoints inside it."""
    try:
        x, y, width, height, *extra_values = parse_numbers(fields[1:])
    except UserError:  # reported when the row is parsed
        return False
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _TOLERANCE:
        return False
    if len(extra_values) == 4:  # the diagonals of an oriented box bisect each other
        x3, y3, x4, y4 = extra_values
        if max(abs(x + x3 - width - x4), abs(y + y3 - height - y4)) <= _TOLERANCE:
            return False

    def is_keypoint(point_x: float, point_y: float) -> bool:
        distance = max(abs(point_x - x) - width / 2, abs(point_y - y) - height / 2)
        return distance <= _TOLERANCE or max(point_x, point_y) <= 0  # a missing one is 0 or -1

    return len(extra_values) <= 3 or any(
        all(map(is_keypoint, extra_values[::stride], extra_values[1::stride]))
        for stride in (2, 3)
        if len(extra_values) % stride == 0
    )


def _has_keypoints(rows: Sequence[Sequence[str]], length: int) -> bool:
    """Return whether the fields after a box are triples of x, y and a visibility of 0, 1 or 2."""
    if (length - 5) % 3:
        return False
    flags = {re.sub(r"\.0*$", "", flag) for row in rows for flag in row[7::3]}
    is_all_zero = not any(field.strip("0.") for row in rows for field in row[5:])
    return is_all_zero or ("2" in flags and flags <= {"0", "1", "2"})


def _could_be_tracked(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether each row ends in a fraction and an integer from 1, as a score and an id do."""
    return all(
        row[-2].startswith("0.") and (row[-1] == "1" or _is_track_id(row[-1])) for row in rows
    )


def _is_track_id(field: str) -> bool:
    """Return whether `field` is an integer too large for a coordinate."""
    integer_part, _, decimals = field.partition(".")
    return (
        integer_part.isdecimal()
        and integer_part.lstrip("0") not in ("", "1")
        and not decimals.strip("0")
    )


def _find_score(extra_values: list[float], last_field: str) -> float | None:
    """Return the score among the values after a box: a score, a track id, or both."""
    if len(extra_values) == 1:
        is_track_id = _INTEGER.fullmatch(last_field) or _is_track_id(last_field)
        return None if is_track_id else extra_values[0]
    if len(extra_values) == 2:
        first, second = extra_values
        if second.is_integer():
            return first if first <= 1 else None
        return second if first.is_integer() else first
    return None


def _check_fractions(values: list[float]) -> None:
    if max(map(abs, values)) > _MAX_FRACTION:
        raise UserError("YOLO needs fractions of the image's width and height, and not pixels")
