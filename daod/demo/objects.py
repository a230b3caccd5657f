"""The demo's object classes (car, person and bus), and the functions that draw them."""

import colorsys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daod.demo.canvas import Canvas, Interval

_TIRE_COLOR = (0.06, 0.06, 0.07)
_WINDOW_COLOR = (0.13, 0.2, 0.27)
_LIGHT_COLORS = ((0.95, 0.1, 0.08), (1.0, 0.97, 0.75))  # tail lights, headlights
_SKIN_COLOR = np.array([0.95, 0.76, 0.62])


class ObjectClass(NamedTuple):
    """An object class. `draw` takes the object's center x and minimum z. Lengths are in metres."""

    cityscapes_id: int
    draw: Callable[[Canvas, np.random.Generator, float, float], None]
    probability: float  # of sampling this class
    width: float
    height: float
    depth_range: Interval  # gives box sizes of 14 to 70 px in a 256x128 image
    is_pedestrian: bool = False


def sample_color(rng: np.random.Generator, saturation: Interval, value: Interval) -> np.ndarray:
    """Sample an RGB color with a uniform hue, and saturation and value in the given ranges."""
    hsv = rng.random(), rng.uniform(*saturation), rng.uniform(*value)
    return np.array(colorsys.hsv_to_rgb(*hsv))


def _draw_car(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    color = sample_color(rng, (0.3, 1), (0.45, 0.95))
    half_width, roof_y = rng.uniform(0.9, 1.05), rng.uniform(1.45, 1.7)
    _draw_wheels(canvas, x, half_width, (z, z + 4))
    canvas.draw_cuboid((x - half_width, x + half_width), (0.3, 0.95), (z, z + 4), color)
    cabin_half_width = half_width - 0.2
    cabin_x = (x - cabin_half_width, x + cabin_half_width)
    side_x = canvas.draw_cuboid(cabin_x, (0.95, roof_y), (z + 0.7, z + 3), color)
    window_y = (1.03, roof_y - 0.12)
    canvas.draw_yz_rect(side_x, window_y, (z + 1, z + 2.8), _WINDOW_COLOR)
    canvas.draw_xy_rect((cabin_x[0] + 0.12, cabin_x[1] - 0.12), window_y, z + 0.7, _WINDOW_COLOR)
    _draw_lights(canvas, x, half_width, z)


def _draw_bus(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    color = sample_color(rng, (0.6, 1), (0.65, 1))
    half_width, roof_y, length = 1.3, rng.uniform(3.0, 3.4), int(rng.integers(8, 11))
    _draw_wheels(canvas, x, half_width, (z, z + length))
    body_x = (x - half_width, x + half_width)
    side_x = canvas.draw_cuboid(body_x, (0.35, roof_y), (z, z + length), color)
    window_y = (1.55, roof_y - 0.6)
    for window_offset in range(1, length - 1, 2):
        window_z = z + window_offset
        canvas.draw_yz_rect(side_x, window_y, (window_z, window_z + 1.4), _WINDOW_COLOR)
    canvas.draw_xy_rect((x - half_width + 0.15, x + half_width - 0.15), window_y, z, _WINDOW_COLOR)
    canvas.draw_xy_rect((x - 0.7, x + 0.7), (roof_y - 0.42, roof_y - 0.2), z, (1, 0.85, 0.3))
    canvas.draw_xy_rect(body_x, (1.1, 1.28), z, (0.95, 0.95, 0.95))
    _draw_lights(canvas, x, half_width, z)


def _draw_wheels(canvas: Canvas, x: float, half_width: float, z: Interval) -> None:
    for axle_z in (z[1] - 1.2, z[0] + 0.3):
        for left_x in (x - half_width + 0.05, x + half_width - 0.4):
            canvas.draw_cuboid(
                (left_x, left_x + 0.35), (0, 0.5), (axle_z, axle_z + 0.7), _TIRE_COLOR
            )


def _draw_lights(canvas: Canvas, x: float, half_width: float, z: float) -> None:
    for left_x in (x - half_width + 0.1, x + half_width - 0.45):
        canvas.draw_xy_rect((left_x, left_x + 0.35), (0.62, 0.8), z, _LIGHT_COLORS[int(x < 0)])
    canvas.draw_xy_rect((x - 0.25, x + 0.25), (0.42, 0.54), z, (0.9, 0.9, 0.9))


def _draw_person(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    shirt_color = sample_color(rng, (0.5, 1), (0.6, 1))
    trouser_color = sample_color(rng, (0, 0.7), (0, 0.3))
    skin_color = _SKIN_COLOR * rng.uniform(0.5, 1)
    neck_y = rng.uniform(1.45, 1.65)
    foot_offset, hand_offset = rng.uniform(0.12, 0.3), rng.uniform(0.36, 0.44)

    def draw_limb(top: Interval, bottom: Interval, half_width: float, color: np.ndarray) -> None:
        """Draw a parallelogram between two (x offset, y) end points."""
        corners = [(*top, -1), (*top, 1), (*bottom, 1), (*bottom, -1)]
        vertices = [(x + offset + sign * half_width, y, z) for offset, y, sign in corners]
        canvas.draw_polygon(vertices, color)

    for sign in (-1, 1):
        draw_limb((0.12 * sign, 0.9), (foot_offset * sign, 0), 0.09, trouser_color)
        draw_limb((0.26 * sign, neck_y - 0.03), (hand_offset * sign, 0.85), 0.06, 0.8 * shirt_color)
    draw_limb((0, neck_y), (0, 0.82), 0.23, shirt_color)
    canvas.draw_disc((x, neck_y + 0.24, z), 0.18, trouser_color)
    canvas.draw_disc((x, neck_y + 0.16, z), 0.16, skin_color)


OBJECT_CLASSES = (
    ObjectClass(26, _draw_car, probability=0.45, width=2.1, height=1.7, depth_range=(35, 75)),
    ObjectClass(
        24,
        _draw_person,
        probability=0.35,
        width=1.0,
        height=2.0,
        depth_range=(35, 58),
        is_pedestrian=True,
    ),
    ObjectClass(28, _draw_bus, probability=0.2, width=2.6, height=3.4, depth_range=(42, 88)),
)
