"""Axis-aligned boxes around polygons and rotated shapes. Angles are in degrees, clockwise."""

import math
from collections.abc import Sequence

from daod.utils.errors import UserError

Box = tuple[float, float, float, float]

SKIPPED_SHAPES = "lines and points, skipped"
"""The note for shapes that have no area."""


def enclose_polygon(points: list[float]) -> Box:
    """Return the bounding box of a polygon given as x, y, x, y, ..."""
    if len(points) < 2 or len(points) % 2:
        raise UserError(f"a polygon needs pairs of x and y, and this has {len(points)} numbers")
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rectangle(
    corners: Sequence[float], degrees: float, pivot: tuple[float, float] | None = None
) -> Box:
    """Return the box around a rotated rectangle.

    Args:
        corners: x1, y1, x2, y2 before the rotation, in pixels.
        degrees: the angle of the rotation.
        pivot: the fixed point of the rotation; by default the rectangle's center.
    """
    x1, y1, x2, y2 = corners
    if not degrees % 360:
        return x1, y1, x2, y2
    pivot_x, pivot_y = pivot or (x1 / 2 + x2 / 2, y1 / 2 + y2 / 2)
    cos, sin = _compute_cos_sin(degrees)
    points = []
    for dx in (x1 - pivot_x, x2 - pivot_x):
        for dy in (y1 - pivot_y, y2 - pivot_y):
            points += [pivot_x + dx * cos - dy * sin, pivot_y + dx * sin + dy * cos]
    return enclose_polygon(points)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Box:
    """Return the box around an ellipse that is rotated about its center (`x`, `y`)."""
    cos, sin = _compute_cos_sin(degrees)
    dx, dy = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - dx, y - dy, x + dx, y + dy


def _compute_cos_sin(degrees: float) -> tuple[float, float]:
    """Return the cosine and sine, rounded so that right angles give exact boxes."""
    angle = math.radians(degrees % 360)
    return round(math.cos(angle), 15), round(math.sin(angle), 15)
