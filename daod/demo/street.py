"""Random street scenes: a background of sky, road, buildings and trees, and labelled objects."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from daod.demo.canvas import Camera, Canvas, Scene
from daod.demo.objects import OBJECT_CLASSES, ObjectClass, sample_color

_ROAD_ID, _SIDEWALK_ID, _BUILDING_ID, _VEGETATION_ID, _SKY_ID = 7, 8, 11, 21, 23  # in Cityscapes
_VEHICLE_LANES = (-4.5, -1.5, 1.5, 4.5)  # the center x of each lane
_PEDESTRIAN_LANES = (-7.2, *_VEHICLE_LANES, 7.2)  # includes the sidewalks
_CURB_X, _FACADE_X = 6.0, 10.0
_MIN_DEPTH, _MAX_DEPTH = 2.0, 2000.0
_MAX_OCCLUSION = 0.3  # fraction of a box that one other box or the image border may hide
_MAX_PLACEMENT_ATTEMPTS = 20


class _Instance(NamedTuple):
    object_class: ObjectClass
    lane_x: float
    x: float
    z: float
    box: np.ndarray  # [4] the xyxy box of the object's front face, in pixels


def draw_street(rng: np.random.Generator, width: int, height: int) -> Scene:
    """Render a random clear-weather scene, from an elevated camera with a long focal length."""
    focal_length = 700 * min(width / 256, height / 128)
    x = rng.uniform(-7, 7)
    # Shift the principal point so that the road's center line at z = 55 m is centered.
    cx, cy = width / 2 + focal_length * x / 55, height * rng.uniform(0.36, 0.42)
    camera = Camera(
        width=width,
        height=height,
        focal_length=focal_length,
        x=x,
        y=rng.uniform(3.5, 3.7),
        cx=cx,
        cy=cy,
    )
    canvas = Canvas(camera)
    _draw_sky(canvas, rng)
    _draw_road(canvas, rng)
    for sign in (-1, 1):
        _draw_buildings(canvas, rng, sign)
        _draw_trees(canvas, rng, sign)

    instance_counts: Counter[int] = Counter()
    instances = _sample_instances(camera, rng)
    # Back-to-front order: lanes by descending lateral distance, then objects by descending depth.
    instances.sort(key=lambda instance: (-abs(instance.lane_x - camera.x), -instance.z))
    for instance in instances:
        class_id = instance.object_class.cityscapes_id
        canvas.instance_id = class_id * 1000 + instance_counts[class_id]
        instance_counts[class_id] += 1
        instance.object_class.draw(canvas, rng, instance.x, instance.z)
    return canvas.render_scene()


def _draw_sky(canvas: Canvas, rng: np.random.Generator) -> None:
    canvas.instance_id = _SKY_ID
    horizon_color = rng.uniform((0.8, 0.85, 0.85), 0.97)
    zenith_color = rng.uniform((0.3, 0.55, 0.8), (0.55, 0.7, 1))
    x_range = (-_MAX_DEPTH, _MAX_DEPTH)
    for fraction in np.linspace(0, 1, 16):
        color = horizon_color + fraction * (zenith_color - horizon_color)
        canvas.draw_xy_rect(x_range, (150 * fraction, _MAX_DEPTH), _MAX_DEPTH, color)


def _draw_road(canvas: Canvas, rng: np.random.Generator) -> None:
    z_range = (_MIN_DEPTH, _MAX_DEPTH)
    canvas.instance_id = _VEGETATION_ID
    grass_color = rng.uniform((0.3, 0.42, 0.2), (0.45, 0.55, 0.3))
    canvas.draw_xz_rect((-_MAX_DEPTH, _MAX_DEPTH), 0, (20, _MAX_DEPTH), grass_color)
    canvas.instance_id = _SIDEWALK_ID
    sidewalk_color = sample_color(rng, (0, 0.12), (0.55, 0.72))
    canvas.draw_xz_rect((-_FACADE_X, _FACADE_X), 0, z_range, sidewalk_color)
    canvas.instance_id = _ROAD_ID
    road_color = sample_color(rng, (0, 0.12), (0.28, 0.45))
    canvas.draw_xz_rect((-_CURB_X, _CURB_X), 0, z_range, road_color)
    for x, z in rng.uniform((-_CURB_X, 30), (_CURB_X - 2, 110), (6, 2)).tolist():  # road patches
        patch_length = rng.uniform(2, 12)
        patch_color = road_color * rng.uniform(0.85, 1.15)
        canvas.draw_xz_rect((x, x + 2), 0, (z, z + patch_length), patch_color)

    white, yellow = (0.88, 0.88, 0.85), (0.9, 0.75, 0.25)
    center_line_color = yellow if rng.random() < 0.5 else white
    canvas.draw_xz_rect((-0.05, 0.05), 0, (_MIN_DEPTH, 400), center_line_color)
    for z in np.arange(rng.uniform(10, 20), 170, 10).tolist():
        for x in (-3, 3):
            canvas.draw_xz_rect((x - 0.05, x + 0.05), 0, (z, z + 4), white)
    if rng.random() < 0.35:  # a crosswalk
        z = rng.uniform(36, 65)
        for x in np.arange(0.3 - _CURB_X, _CURB_X - 0.5, 1.2).tolist():
            canvas.draw_xz_rect((x, x + 0.6), 0, (z, z + 4), white)


def _draw_buildings(canvas: Canvas, rng: np.random.Generator, sign: int) -> None:
    canvas.instance_id = _BUILDING_ID
    max_z = rng.uniform(250, 400)
    while max_z > 35:
        min_z = max_z * rng.uniform(0.76, 0.88)
        facade_x, floor_count = _FACADE_X + rng.uniform(0, 2.5), int(rng.integers(2, 5))
        color = sample_color(rng, (0.1, 0.4), (0.5, 0.9))
        window_color = color * rng.uniform(0.35, 0.6)
        x_range = (sign * facade_x, sign * (facade_x + 30))
        canvas.draw_cuboid(x_range, (0, 2.8 * floor_count), (min_z, max_z), color)
        window_spacing = (max_z - min_z) / 4
        for floor in range(floor_count):
            y = (2.8 * floor + 1, 2.8 * floor + 2.2)
            for column in range(4):
                z, x = min_z + (column + 0.25) * window_spacing, facade_x + 0.6 + 1.8 * column
                canvas.draw_yz_rect(sign * facade_x, y, (z, z + window_spacing / 2), window_color)
                canvas.draw_xy_rect((sign * x, sign * (x + 0.9)), y, min_z, window_color)
        max_z = min_z - rng.uniform(0, 8)


def _draw_trees(canvas: Canvas, rng: np.random.Generator, sign: int) -> None:
    canvas.instance_id = _VEGETATION_ID
    x = sign * (_FACADE_X - 1)
    for z in sorted(rng.uniform(50, 170, rng.integers(0, 5)).tolist(), reverse=True):
        canvas.draw_xy_rect((x - 0.12, x + 0.12), (0, 3), z, (0.3, 0.22, 0.15))
        leaf_color = rng.uniform((0.12, 0.35, 0.1), (0.35, 0.55, 0.22))
        for dx, y in rng.uniform((-0.7, 3), (0.7, 4.6), (5, 2)).tolist():
            canvas.draw_disc((x + dx, y, z), 0.85, leaf_color * rng.uniform(0.8, 1.2))


def _sample_instances(camera: Camera, rng: np.random.Generator) -> list[_Instance]:
    """Sample up to 7 objects, rejecting positions with an occlusion above `_MAX_OCCLUSION`."""
    instances: list[_Instance] = []
    image_box = np.array([0, 0, camera.width, camera.height])
    probabilities = [object_class.probability for object_class in OBJECT_CLASSES]
    for index in rng.choice(len(OBJECT_CLASSES), rng.integers(3, 8), p=probabilities):
        object_class = OBJECT_CLASSES[index]
        lanes = _PEDESTRIAN_LANES if object_class.is_pedestrian else _VEHICLE_LANES
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            lane_x = float(rng.choice(lanes))
            x = lane_x + rng.uniform(-0.4, 0.4) * (3 - object_class.width)
            z = rng.uniform(*object_class.depth_range)
            top_left = camera.project_point((x - object_class.width / 2, object_class.height, z))
            bottom_right = camera.project_point((x + object_class.width / 2, 0, z))
            box = np.array([*top_left, *bottom_right])
            occlusions = [
                max(_compute_ioa(box, other.box), _compute_ioa(other.box, box))
                for other in instances
            ]
            truncation = 1 - _compute_ioa(box, image_box)
            if max([truncation, *occlusions]) <= _MAX_OCCLUSION:
                instances.append(_Instance(object_class, lane_x, x, z, box))
                break
    return instances


def _compute_ioa(box: np.ndarray, other: np.ndarray) -> float:
    """Return the intersection of `box` and `other` over the area of `box`."""
    top_left: np.ndarray = np.maximum(box[:2], other[:2])
    bottom_right: np.ndarray = np.minimum(box[2:], other[2:])
    intersection_size: np.ndarray = bottom_right - top_left
    return float((intersection_size.clip(0) / (box[2:] - box[:2])).prod())
