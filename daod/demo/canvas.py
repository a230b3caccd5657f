"""A minimal perspective rasterizer for flat polygons, with depth and instance id maps.

World coordinates are in metres: x across the street, y up from the ground, z away from the camera.
Shapes: H x W pixels, P polygons.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

Point = tuple[float, float, float]
Interval = tuple[float, float]
Color = Sequence[float] | np.ndarray  # RGB in [0, 1]

_SUPERSAMPLING = 2  # samples per pixel and axis, for antialiasing


class Scene(NamedTuple):
    image: np.ndarray  # [H, W, 3] RGB in [0, 1]
    depth: np.ndarray  # [H, W] in metres
    instance_ids: np.ndarray  # [H, W] uint16, encoded as in Cityscapes' instanceIds


@dataclass(frozen=True, kw_only=True)
class Camera:
    """A pinhole camera at (x, y, 0) that faces +z, with the principal point (cx, cy) in pixels."""

    width: int
    height: int
    focal_length: float
    x: float
    y: float
    cx: float
    cy: float

    def project_point(self, point: Point) -> tuple[float, float]:
        """Return the pixel coordinates (u, v) of a world point."""
        x, y, z = point
        u = self.cx + self.focal_length * (x - self.x) / z
        v = self.cy - self.focal_length * (y - self.y) / z
        return u, v


class Canvas:
    """Rasterizes with the painter's algorithm: each polygon occludes those drawn before it.

    The first polygon also fills the uncovered pixels. Each polygon gets the current `instance_id`.
    """

    def __init__(self, camera: Camera) -> None:
        self.camera = camera
        self.instance_id = 0
        size = (camera.width * _SUPERSAMPLING, camera.height * _SUPERSAMPLING)
        self._polygon_indices = Image.new("I", size)
        self._image_draw = ImageDraw.Draw(self._polygon_indices)
        self._polygons: list[tuple[Sequence[Point], Color, int]] = []

    def draw_polygon(self, vertices: Sequence[Point], color: Color) -> None:
        """Draw a planar polygon. Its first three vertices must span its full depth range."""
        projected = map(self.camera.project_point, vertices)
        pixels = [(u * _SUPERSAMPLING, v * _SUPERSAMPLING) for u, v in projected]
        self._image_draw.polygon(pixels, fill=len(self._polygons))
        self._polygons.append((vertices[:3], color, self.instance_id))

    def draw_xy_rect(self, x: Interval, y: Interval, z: float, color: Color) -> None:
        """Draw a rectangle that faces the camera."""
        self.draw_polygon([(a, b, z) for a, b in _get_corners(x, y)], color)

    def draw_yz_rect(self, x: float, y: Interval, z: Interval, color: Color) -> None:
        """Draw a vertical rectangle parallel to the street."""
        self.draw_polygon([(x, a, b) for a, b in _get_corners(y, z)], color)

    def draw_xz_rect(self, x: Interval, y: float, z: Interval, color: Color) -> None:
        """Draw a horizontal rectangle."""
        self.draw_polygon([(a, y, b) for a, b in _get_corners(x, z)], color)

    def draw_disc(self, center: Point, radius: float, color: Color) -> None:
        """Draw a disc that faces the camera, approximated by 12 vertices."""
        x, y, z = center
        angles = [index * math.tau / 12 for index in range(12)]
        vertices = [(x + radius * math.cos(a), y + radius * math.sin(a), z) for a in angles]
        self.draw_polygon(vertices, color)

    def draw_cuboid(self, x: Interval, y: Interval, z: Interval, color: Color) -> float:
        """Draw a shaded cuboid, and return the x of the side that is nearer to the camera."""
        color = np.asarray(color)
        side_x = min(x, key=lambda edge: abs(edge - self.camera.x))
        self.draw_yz_rect(side_x, y, z, 0.75 * color)
        if y[1] < self.camera.y:
            self.draw_xz_rect(x, y[1], z, 0.8 * color + 0.2)
        self.draw_xy_rect(x, y, z[0], color)
        return side_x

    def render_scene(self) -> Scene:
        """Return the image, depth map and instance id map of the polygons drawn so far."""
        vertices, colors, instance_ids = map(np.array, zip(*self._polygons, strict=True))
        polygon_indices = np.asarray(self._polygon_indices)
        palette = (255 * colors.clip(0, 1)).round().astype(np.uint8)
        image = Image.fromarray(palette.take(polygon_indices, axis=0)).reduce(_SUPERSAMPLING)
        polygon_indices = polygon_indices[::_SUPERSAMPLING, ::_SUPERSAMPLING]
        return Scene(
            image=np.asarray(image, np.float32) / 255,
            depth=self._compute_depth(vertices, polygon_indices),
            instance_ids=instance_ids.astype(np.uint16)[polygon_indices],
        )

    def _compute_depth(self, vertices: np.ndarray, polygon_indices: np.ndarray) -> np.ndarray:
        """Intersect each pixel's ray with the plane of its polygon.

        Args:
            vertices: [P, 3, 3], the first three vertices of each polygon.
            polygon_indices: [H, W], the visible polygon at each pixel.

        Returns:
            [H, W] the z of each intersection.
        """
        camera = self.camera
        vertices = vertices - (camera.x, camera.y, 0)
        normals = np.cross(vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 0])
        plane_offsets = (normals * vertices[:, 0]).sum(axis=1)
        ray_x = (np.arange(camera.width) - camera.cx) / camera.focal_length
        ray_y = (camera.cy - np.arange(camera.height)[:, None]) / camera.focal_length
        normal_x, normal_y, normal_z = (normals[polygon_indices, axis] for axis in range(3))
        ray_dot_normal = normal_x * ray_x + normal_y * ray_y + normal_z
        depth = np.abs(plane_offsets)[polygon_indices] / np.maximum(np.abs(ray_dot_normal), 1e-9)
        # At a grazing angle, a boundary pixel's ray intersects the plane far outside the polygon.
        min_z, max_z = vertices[..., 2].min(axis=1), vertices[..., 2].max(axis=1)
        return depth.clip(min_z[polygon_indices], max_z[polygon_indices]).astype(np.float32)


def _get_corners(a: Interval, b: Interval) -> list[tuple[float, float]]:
    return [(a[0], b[0]), (a[1], b[0]), (a[1], b[1]), (a[0], b[1])]
