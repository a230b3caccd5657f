"""Tiling a dataset for pseudo-labelling and training. `daod.detector.tiling` has the geometry.

The tiles are image files, so that any teacher can label them and any sampler can read them.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from daod.data import Dataset, Kind, Record, read_image
from daod.detector import Detector
from daod.detector.tiling.grid import compute_tiles
from daod.detector.tiling.merging import compute_areas, intersect_boxes, merge_tiles
from daod.detector.tiling.tiler import Tiler
from daod.evaluation import Detections
from daod.inference.predictor import get_intensity
from daod.utils.errors import UserError
from daod.utils.file_io import report_write_errors

if TYPE_CHECKING:
    from daod.inference.teachers import Teacher

_SAMPLE_COUNT = 6
_MIN_MAGNIFICATION = 2.5  # of the tiles: self-training enlarges whole images by up to 2 itself
_MIN_VISIBLE_FRACTION = 0.5  # of an object's area in a tile, or it becomes an ignore region


def select_dataset_tile_size(detector: Detector, dataset: Dataset, precision: str) -> int | None:
    """Return one tile size for training on `dataset`, or None if its images can be shrunk."""
    tiler, sample = Tiler(detector), dataset.sample_evenly(_SAMPLE_COUNT)
    if not any(tiler.may_tile((record.width, record.height)) for record in sample):
        return None
    intensity = get_intensity(detector, dataset)

    def read_sample() -> Iterator[Image.Image]:
        for record in sample:
            with suppress(UserError):  # training reports an unreadable image
                yield read_image(record.path, intensity=intensity)

    tile_size = tiler.select_common_tile_size(read_sample(), precision)
    max_tile_size = np.median(np.sqrt(dataset.sizes.prod(1))) / _MIN_MAGNIFICATION
    return tile_size if tile_size and tile_size <= max_tile_size else None


def write_tiles(dataset: Dataset, tile_size: int, directory: Path) -> Dataset:
    """Write the tiles of each image to `directory`, and return them with the boxes that they have.

    The order is that of `compute_tiles`. The tiles of an unreadable image are unreadable too.
    """
    records = []
    for index, record in enumerate(dataset):
        image = None
        with suppress(UserError):
            image = read_image(record.path, intensity=dataset.intensity)
        for number, tile in enumerate(compute_tiles((record.width, record.height), tile_size)):
            file = directory / f"{index}_{number}.jpg"
            if image is not None:
                with report_write_errors(file):
                    directory.mkdir(parents=True, exist_ok=True)
                    image.crop(tuple(tile.tolist())).save(file, quality=95, subsampling=0)
            path = record.path if image is None else file
            records.append(_crop_record(replace(record, path=path, id=file.stem), tile))
    return Dataset.from_records(records, dataset.classes, name=dataset.name)


def _crop_record(record: Record, tile: np.ndarray) -> Record:
    boxes = intersect_boxes(record.boxes, tile)
    fractions = compute_areas(boxes) / compute_areas(record.boxes).clip(1e-9)
    is_fragment = (fractions < _MIN_VISIBLE_FRACTION) & (record.kinds == Kind.OBJECT)
    kinds = np.where(is_fragment, Kind.DIFFICULT, record.kinds).astype(np.uint8)
    keep = fractions > 0
    width, height = (tile[2:] - tile[:2]).tolist()
    boxes = boxes[keep] - np.tile(tile[:2], 2)
    return Record(record.path, record.id, width, height, boxes, record.labels[keep], kinds[keep])


@dataclass(frozen=True, kw_only=True)
class TiledTeacher:
    """Runs `teacher` on the whole images and on their tiles, and merges the detections."""

    teacher: "Teacher"
    tile_size: int

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        with tempfile.TemporaryDirectory(prefix="daod-tiles-") as directory:
            tile_dataset = write_tiles(dataset, self.tile_size, Path(directory))
            tile_results = iter(self.teacher.predict_dataset(tile_dataset))
        results = []
        for record, whole in zip(dataset, self.teacher.predict_dataset(dataset), strict=True):
            image_size = record.width, record.height
            tiles = compute_tiles(image_size, self.tile_size)
            per_tile = [
                detections._replace(boxes=detections.boxes + np.tile(tile[:2], 2))
                for tile, detections in zip(tiles, tile_results, strict=False)
            ]
            results.append(merge_tiles(per_tile, tiles, whole, image_size))
        return results
