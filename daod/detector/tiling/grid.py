"""The layout of overlapping tiles. T is the number of tiles."""

import math
from typing import Literal

import numpy as np

from daod.utils.errors import UserError
from daod.utils.geometry import Size

TileOption = Literal["auto", "off"] | int

MIN_TILE_SIZE = 32
MAX_TILE_COUNT = 10_000
MIN_OVERLAP = 0.2  # of adjacent tiles, as a fraction of the tile size


def parse_tile_option(value: str | int) -> TileOption:
    """Return the value of `--tile` as "auto", "off" or a tile size in pixels."""
    if value == "auto":
        return "auto"
    if value == "off":
        return "off"
    if str(value).isdecimal() and int(value) >= MIN_TILE_SIZE:
        return int(value)
    raise UserError(
        f"--tile is {value!r}. Pass auto, off, or a tile size of at least {MIN_TILE_SIZE} pixels."
    )


def count_tiles(image_size: Size, tile_size: int) -> int:
    return math.prod(_count_tiles_on_axis(length, tile_size) for length in image_size)


def compute_tiles(image_size: Size, tile_size: int) -> np.ndarray:
    """Return [T, 4], the integer (x1, y1, x2, y2) of equal tiles that cover the image, by row.

    A tile is square, unless a side of the image is shorter than `tile_size`.

    Raises:
        UserError: if there would be more than `MAX_TILE_COUNT` tiles.
    """
    if (tile_count := count_tiles(image_size, tile_size)) > MAX_TILE_COUNT:
        raise UserError(
            f"--tile {tile_size} gives {tile_count:,} tiles for an image of {image_size[0]}x"
            f"{image_size[1]}, and the limit is {MAX_TILE_COUNT:,}. Pass a larger size."
        )
    starts = [
        np.linspace(0, max(length - tile_size, 0), _count_tiles_on_axis(length, tile_size))
        for length in image_size
    ]
    top_left = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2).round().astype(np.int64)
    return np.hstack([top_left, top_left + np.minimum(image_size, tile_size)])


def _count_tiles_on_axis(length: int, tile_size: int) -> int:
    return math.ceil(max(length - tile_size, 0) / ((1 - MIN_OVERLAP) * tile_size)) + 1
