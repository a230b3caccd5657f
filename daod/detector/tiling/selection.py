"""`--tile auto`: whether shrinking an image loses its objects, and which tile size finds them.

The number of detections is no evidence, because false positives grow with the magnified area. The
search reduces the tile size while the confident detections are near the smallest detectable size,
and accepts a size only if a few of its tiles have confident objects that coarser views missed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from daod.detector.limits import CONFIDENT_SCORE
from daod.detector.source_statistics import ImageSizes
from daod.detector.tiling.grid import MAX_TILE_COUNT, compute_tiles, count_tiles
from daod.detector.tiling.merging import (
    compute_areas,
    compute_nested_fractions,
    find_truncated_sides,
)
from daod.evaluation import Detections
from daod.evaluation.detections import concatenate_detections
from daod.utils.geometry import Size

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

# A shrink factor is the number of image pixels per input pixel, along one axis.
_MAX_SHRINK_WITHOUT_STATISTICS = 3
_MAX_TARGET_SHRINK = 4  # above it, the unlabelled target's objects may have been lost in training
_AREA_TOLERANCE = 1.5  # on the largest training images
_MIN_MAGNIFICATION = 1.4  # of the first tile size, relative to the whole image
_MAX_UPSCALING = 2  # of a tile, for a detector that was trained on enlarged images

_PROBE_COUNT = 4  # tiles per size
_CERTAIN_SCORE = 0.9  # a detection's weight rises from 0 at `CONFIDENT_SCORE` to 1 here
_MIN_VISIBLE_WEIGHT = 0.5
_SMALL_OBJECT_SIZE = 48  # in input pixels: at a lower quartile below it, objects may be lost
_MIN_NEW_WEIGHT = 2.5
_MIN_NEW_FRACTION = 0.2  # of the weight in the probed tiles

# Takes tiles [T, 4] and their nominal size, and returns each one's detections in image pixels.
PredictTiles = Callable[[np.ndarray, int], list[Detections]]


def list_tile_sizes(detector: "Detector", image_size: Size) -> list[int]:
    """Return the candidate tile sizes, largest first: none for an image like the training ones."""
    whole_size = _compute_equivalent_tile_size(detector, image_size)
    input_size = detector.config.size
    trained_sizes = _get_trained_sizes(detector)
    if trained_sizes:
        max_area = max(sizes.max_area for sizes in trained_sizes)
        is_ordinary = image_size[0] * image_size[1] <= _AREA_TOLERANCE * max_area
    else:
        is_ordinary = whole_size <= _MAX_SHRINK_WITHOUT_STATISTICS * input_size
    if is_ordinary or whole_size < _MIN_MAGNIFICATION * input_size:
        return []
    trained_size = get_trained_tile_size(detector)
    anchor_size = trained_size or whole_size
    min_size = np.clip(trained_size or input_size, input_size / _MAX_UPSCALING, input_size)
    step = 2.0 if trained_size else 2**0.5  # finer where no size is known to suit the detector
    sizes = [round(anchor_size * step**exponent) for exponent in range(16, -25, -1)]
    return [
        size
        for size in sizes
        if min_size <= size <= whole_size / _MIN_MAGNIFICATION
        and count_tiles(image_size, size) <= MAX_TILE_COUNT
    ]


def get_trained_tile_size(detector: "Detector") -> int | None:
    """Return the tile size that is resized as the median training image was, if that is known."""
    trained_sizes = _get_trained_sizes(detector)
    if not trained_sizes:
        return None
    return round(_compute_equivalent_tile_size(detector, trained_sizes[-1].median))


def select_tile_size(
    detector: "Detector", image: Image.Image, whole: Detections, predict_tiles: PredictTiles
) -> int | None:
    """Return the tile size for `image`, or None if its shrunk detections `whole` suffice."""
    trained_size = get_trained_tile_size(detector)
    selected_size = None
    latest = known = whole
    shrink = _compute_equivalent_tile_size(detector, image.size) / detector.config.size
    for tile_size in list_tile_sizes(detector, image.size):
        if selected_size and tile_size == trained_size:
            # One octave from the scale of the training images, it takes large objects to stop.
            if _has_only_large_objects(latest, 2 * _SMALL_OBJECT_SIZE * shrink):
                break
            selected_size = tile_size
        elif _has_only_large_objects(latest, _SMALL_OBJECT_SIZE * shrink):
            break
        tiles = _choose_probe_tiles(image, tile_size, latest, _SMALL_OBJECT_SIZE * shrink)
        latest = concatenate_detections(
            detections.select(~find_truncated_sides(detections.boxes, tile, image.size).any(1))
            for detections, tile in zip(predict_tiles(tiles, tile_size), tiles, strict=True)
        )
        shrink = tile_size / detector.config.size
        if _has_new_objects(latest, known):
            selected_size = tile_size
            known = concatenate_detections([known, latest])
    return selected_size


def _compute_equivalent_tile_size(detector: "Detector", image_size: Size) -> float:
    """Return the size of the tile that has the same shrink factor as the whole image."""
    config = detector.config
    return max(min(image_size), max(image_size) * config.size / config.max_size)


def _get_trained_sizes(detector: "Detector") -> list[ImageSizes]:
    """Return the known image sizes at which the detector saw objects: source, then target."""
    statistics = detector.source_statistics
    if statistics is None or statistics.image_sizes is None:
        return []
    trained_sizes = [statistics.image_sizes]
    if target := statistics.target_image_sizes:
        median_size = _compute_equivalent_tile_size(detector, target.median)
        if median_size <= _MAX_TARGET_SHRINK * detector.config.size:
            trained_sizes.append(target)
    return trained_sizes


def _compute_weights(detections: Detections) -> np.ndarray:
    return np.interp(detections.scores, (CONFIDENT_SCORE, _CERTAIN_SCORE), (0, 1))


def _has_only_large_objects(detections: Detections, min_size: float) -> bool:
    """Return whether there are confident objects, and under a quarter are below `min_size`."""
    weights = _compute_weights(detections)
    is_small = compute_areas(detections.boxes) < min_size**2
    return bool(weights.sum() >= max(_MIN_VISIBLE_WEIGHT, 4 * weights[is_small].sum()))


def _has_new_objects(detections: Detections, known: Detections) -> bool:
    """Return whether enough `detections` are neither confident `known` objects nor their parts."""
    detections = detections.select(detections.scores > CONFIDENT_SCORE)
    known_boxes = known.boxes[known.scores >= CONFIDENT_SCORE]
    is_new = (compute_nested_fractions(detections.boxes, known_boxes) < 0.5).all(1)
    weights = _compute_weights(detections)
    return bool(weights[is_new].sum() >= max(_MIN_NEW_WEIGHT, _MIN_NEW_FRACTION * weights.sum()))


def _choose_probe_tiles(
    image: Image.Image, tile_size: int, coarser: Detections, small_size: float
) -> np.ndarray:
    """Return the tiles with the most small `coarser` detections, or else the highest contrast."""
    tiles = compute_tiles(image.size, tile_size)
    small = coarser.select(compute_areas(coarser.boxes) < small_size**2)
    contrasts = [
        np.asarray(image.resize((64, 64), Image.Resampling.NEAREST, tile)).std((0, 1)).mean()
        for tile in map(tuple, tiles.tolist())
    ]
    is_inside = compute_nested_fractions(small.boxes, tiles) > 0.5
    scores, indices = small.scores.copy(), list[int]()
    for _ in range(min(_PROBE_COUNT, len(tiles))):
        priorities = scores @ is_inside + np.divide(contrasts, 255)
        priorities[indices] = -1
        indices.append(int(priorities.argmax()))
        scores[is_inside[:, indices[-1]]] = 0
    return tiles[indices]
