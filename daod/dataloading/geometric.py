"""Geometric augmentation, applied per image in the loader. Sizes are (width, height)."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from daod.dataloading.batch import Example
from daod.utils.geometry import PAD_MULTIPLE, Size, flip_boxes, resize_image, scale_size

_MIN_VISIBLE_FRACTION = 0.4  # an object cropped to less of its area becomes an ignore region
_MIN_MOSAIC_OBJECT_SIZE = 7  # in pixels: a smaller object in a mosaic becomes an ignore region
_MAX_TRIM_FRACTION = 0.02  # of a side, cropped where that lowers the padded size
_OBJECT_CROP_PROBABILITY = 0.8  # that a crop is placed around an object
_MIN_TILE_FRACTION = 0.2  # of a tile's side: a mosaic leaves a narrower strip empty
_FILL_VALUE = 118


class Augmentation(NamedTuple):
    """The augmentations to apply in addition to random horizontal flips."""

    scale_range: tuple[float, float] = (1.0, 1.0)  # factors on the resized size
    photometric: bool = False  # colour jitter, greyscale and blur
    crop_size: Size | None = None
    mosaic: bool = False  # fill the crop with further images
    pad: bool = False  # without `mosaic`, pad the crop with grey

    def sample_scale(self, rng: np.random.Generator) -> float:
        if self.mosaic:  # log-uniform, since its range spans several octaves
            return math.exp(rng.uniform(*np.log(self.scale_range)))
        return rng.uniform(*self.scale_range)


AUGMENTATIONS = {
    "flip": Augmentation(),
    "strong": Augmentation(scale_range=(0.6, 1.25), photometric=True),
}


def resize_crop_flip(
    example: Example,
    base_size: Size,
    scale: float,
    rng: np.random.Generator,
    crop_size: Size | None = None,
) -> Example:
    """Resize `example` to `scale` times `base_size`, crop it, and flip it with probability 0.5.

    Without `crop_size`, the crop is at most `base_size`, and its position ignores the objects.
    """
    pixels, boxes, labels = example
    input_size = pixels.shape[1::-1]
    resized_size = np.array(scale_size(base_size, scale))
    output_size = np.minimum(resized_size, crop_size or base_size)
    if crop_size is None:
        remainder = output_size % PAD_MULTIPLE
        output_size -= np.where(remainder <= _MAX_TRIM_FRACTION * output_size, remainder, 0)
    resize_factors = resized_size / input_size
    boxes = boxes * np.tile(resize_factors, 2)
    crop_labels = labels if crop_size else labels[:0]
    origin = _sample_crop_origin(resized_size, output_size, boxes, crop_labels, rng)
    end = origin + output_size
    if (resize_factors == 1).all():
        pixels = pixels[origin[1] : end[1], origin[0] : end[0]]
    else:
        region = np.minimum([origin / resize_factors, end / resize_factors], input_size)
        pixels = resize_image(Image.fromarray(pixels), tuple(output_size), tuple(region.flat))

    unclipped_boxes = boxes - np.tile(origin, 2)
    unclipped_areas = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).prod(1)
    boxes = unclipped_boxes.clip(0, np.tile(output_size, 2))
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    is_visible = box_sizes.prod(1) >= _MIN_VISIBLE_FRACTION * unclipped_areas
    labels = np.where(is_visible & (box_sizes >= 1).all(1), labels, -1)
    if rng.random() < 0.5:
        pixels = pixels[:, ::-1]
        boxes = flip_boxes(boxes, output_size[0])
    is_nonempty = (box_sizes > 0).all(1)
    return Example(pixels, boxes[is_nonempty], labels[is_nonempty])


def _sample_crop_origin(
    image_size: np.ndarray,
    crop_size: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sample a crop's top-left corner, usually so that the crop contains an object.

    The object's class is sampled uniformly from those in the image, which oversamples rare classes.
    """
    min_origin, max_origin = np.zeros(2, int), image_size - crop_size
    present_labels = np.unique(labels[labels > 0])
    if len(present_labels) and rng.random() < _OBJECT_CROP_PROBABILITY:
        label = rng.choice(present_labels)
        box = rng.choice(boxes[labels == label])
        bounds = np.sort([box[2:] - crop_size, box[:2]], axis=0)
        min_origin, max_origin = bounds.clip(0, max_origin).astype(int)
    return rng.integers(min_origin, max_origin, endpoint=True)


def build_mosaic(size: Size, tile_size: Size, load_tile: Callable[[Size], Example]) -> Example:
    """Fill an image of `size` with a grid of tiles.

    Args:
        size: of the result.
        tile_size: the grid's spacing.
        load_tile: returns an example that is no larger than the size that it is given.
    """
    pixels = np.full((size[1], size[0], 3), _FILL_VALUE, np.uint8)
    offsets = [
        range(0, max(length - int(_MIN_TILE_FRACTION * tile_length), 1), tile_length)
        for length, tile_length in zip(size, tile_size, strict=True)
    ]
    boxes, labels = [], []
    for x, y in itertools.product(*offsets):
        tile = load_tile((min(tile_size[0], size[0] - x), min(tile_size[1], size[1] - y)))
        height, width = tile.pixels.shape[:2]
        pixels[y : y + height, x : x + width] = tile.pixels
        areas = (tile.boxes[:, 2:] - tile.boxes[:, :2]).prod(1)
        boxes.append(np.add(tile.boxes, (x, y, x, y)))
        labels.append(np.where(areas >= _MIN_MOSAIC_OBJECT_SIZE**2, tile.labels, -1))
    return Example(pixels, np.concatenate(boxes), np.concatenate(labels))
