"""Running a detector on the tiles of an image."""

import copy
import itertools
import statistics
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from daod.detector.batching import compute_max_batch_size, predict_resized
from daod.detector.limits import has_fixed_limit
from daod.detector.tiling.grid import compute_tiles, count_tiles, parse_tile_option
from daod.detector.tiling.merging import merge_tiles
from daod.detector.tiling.selection import list_tile_sizes, select_tile_size
from daod.evaluation import Detections
from daod.utils.geometry import Size, resize_image, scale_size

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

_MIN_TILED_FRACTION = 1 / 3  # of a sample of images, to tile all of them


def describe_tile_sizes(tile_sizes: Iterable[int | None]) -> list[str]:
    """Return the evaluation protocol's condition for the images' `tile_sizes`, if any is set."""
    counts = Counter(tile_sizes)
    sizes = sorted(filter(None, counts))
    if not sizes:
        return []
    size_range = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    return [f"{counts.total() - counts[None]} of {counts.total()} tiled at {size_range} px"]


class Tiler:
    """Decides which images to tile, and predicts on their tiles.

    Tiles keep the detection limits that `detector` has now. Create the tiler before raising those
    for whole images, because a tile has only a fraction of the objects.

    Attributes:
        option: "auto", "off", or the side of a tile in pixels of the image.
    """

    def __init__(self, detector: "Detector", option: str | int = "auto") -> None:
        self.option = parse_tile_option(option)
        self._detector = copy.copy(detector)  # shares the weights

    def with_option(self, option: str | int) -> "Tiler":
        return Tiler(self._detector, option)

    def may_tile(self, image_size: Size) -> bool:
        """Return whether an image of `image_size` is large enough to be considered for tiling."""
        if self.option == "auto":
            return bool(list_tile_sizes(self._detector, image_size))
        return self.option != "off" and count_tiles(image_size, self.option) > 1

    def select_tile_size(self, image: Image.Image, whole: Detections, precision: str) -> int | None:
        """Return the tile size for `image`, whose shrunk detections are `whole`, or None."""
        if not self.may_tile(image.size):
            return None
        if isinstance(self.option, int):
            return self.option
        predict_tiles = partial(self._predict_tiles, image, precision=precision)
        return select_tile_size(self._detector, image, whole, predict_tiles)

    def select_common_tile_size(self, sample: Iterable[Image.Image], precision: str) -> int | None:
        """Return one tile size for all the images that `sample` represents, or None."""
        if self.option != "auto":
            return None if self.option == "off" else self.option
        sizes: list[int | None] = []
        for image in sample:
            size = None
            if self.may_tile(image.size):
                pixels = resize_image(image, self._detector.config.compute_input_size(*image.size))
                [whole] = predict_resized(self._detector, [pixels], [image.size], precision)
                size = self.select_tile_size(image, whole, precision)
            sizes.append(size)
        tile_sizes = [size for size in sizes if size]
        if not tile_sizes or len(tile_sizes) < _MIN_TILED_FRACTION * len(sizes):
            return None
        return statistics.median_low(tile_sizes)

    def predict_image(
        self,
        detector: "Detector",
        image: Image.Image,
        whole: Detections,
        precision: str,
        score_threshold: float | None = None,
    ) -> tuple[Detections, int | None]:
        """Return the detections in `image`, and the tile size, which is None if they are `whole`.

        Args:
            detector: the one that predicted `whole`. A fixed limit of its applies to the result.
            score_threshold: that of `whole`. Pass at most the config's and filter afterwards,
                because the parts of an object can score lower than the object.
        """
        tile_size = self.select_tile_size(image, whole, precision)
        if tile_size is None:
            return whole, None
        tiles = compute_tiles(image.size, tile_size)
        per_tile = self._predict_tiles(image, tiles, tile_size, precision, score_threshold)
        merged = merge_tiles(per_tile, tiles, whole, image.size)
        if has_fixed_limit(detector):
            merged = merged.select(np.arange(len(merged.scores))[: detector.get_detection_limit()])
        return merged, tile_size

    def _predict_tiles(
        self,
        image: Image.Image,
        tiles: np.ndarray,
        tile_size: int,
        precision: str,
        score_threshold: float | None = None,
    ) -> list[Detections]:
        """Return the detections of each of `tiles` [T, 4], in the image's pixels."""
        detector = self._detector
        original_size = tuple((tiles[0, 2:] - tiles[0, :2]).tolist())
        input_length, _ = detector.config.compute_input_size(tile_size, tile_size)
        input_size = scale_size(original_size, input_length / tile_size)
        batch_size = compute_max_batch_size(detector.device, input_size)
        results = []
        for batch in itertools.batched(tiles.tolist(), batch_size):
            pixels = [resize_image(image, input_size, tuple(tile)) for tile in batch]
            sizes = [original_size] * len(batch)
            predictions = predict_resized(detector, pixels, sizes, precision, score_threshold)
            for detections, (left, top, _, _) in zip(predictions, batch, strict=True):
                offsets = np.array([left, top, left, top])
                results.append(detections._replace(boxes=detections.boxes + offsets))
        return results
