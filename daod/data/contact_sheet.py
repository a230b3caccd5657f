"""The contact sheet of `daod inspect --sheet`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from daod.data.classes import merge_class_lists
from daod.data.dataset import Dataset
from daod.data.drawing import draw_boxes
from daod.data.files import path_exists
from daod.data.images import read_image
from daod.data.record import ANY_CLASS, Kind
from daod.utils.errors import UserError

_TILE_SIZE = 480  # px on the longer side
_COLUMN_COUNT, _SAMPLE_COUNT = 4, 12
_MAX_CAPTIONS = 25  # on a tile with more boxes, each caption is drawn once


def save_contact_sheet(datasets: Sequence[Dataset], path: Path) -> None:
    """Save a grid of annotated sample images of each dataset, with one color per class."""
    classes = merge_class_lists(dataset.classes for dataset in datasets)
    rows = []
    for dataset in datasets:
        dataset = dataset.with_classes(classes)
        if not path_exists(dataset.paths[0]):
            raise UserError(f"--sheet needs the images of {dataset.name}. Add ,images=DIR to it.")
        samples = (
            dataset.select(np.unique(dataset.box_image_indices)) if len(dataset.boxes) else dataset
        ).sample_evenly(_SAMPLE_COUNT)
        tiles = [_draw_tile(samples, index) for index in range(len(samples))]
        rows += [
            tiles[start : start + _COLUMN_COUNT] for start in range(0, len(tiles), _COLUMN_COUNT)
        ]

    column_width = _TILE_SIZE + 4
    row_offsets = np.cumsum([0, *(max(tile.height for tile in row) + 4 for row in rows)]).tolist()
    sheet = Image.new("RGB", (column_width * max(map(len, rows)), row_offsets[-1]), "white")
    for top, row in zip(row_offsets, rows, strict=False):
        for column, tile in enumerate(row):
            sheet.paste(tile, (column * column_width + 2, top + 2))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"--sheet {path}: {error}. Name a .jpg or .png to write.") from error


def _draw_tile(dataset: Dataset, index: int) -> Image.Image:
    record = dataset[index]
    scale = _TILE_SIZE / max(record.width, record.height)
    size = math.ceil(record.width * scale - 0.01), math.ceil(record.height * scale - 0.01)
    image = read_image(record.path, min_size=size, intensity=dataset.intensity)
    image = image.resize((max(size[0], 1), max(size[1], 1)))
    captions = []
    for label, kind in zip(record.labels, record.kinds, strict=True):
        name = "ignored" if label == ANY_CLASS else dataset.classes[label]
        is_plain = kind == Kind.OBJECT or label == ANY_CLASS
        caption = name if is_plain else f"{name} ({Kind(kind).name.lower()})"
        is_repeated = len(record.labels) > _MAX_CAPTIONS and caption in captions
        captions.append("" if is_repeated else caption)
    colors = np.where(record.kinds == Kind.OBJECT, record.labels, -1)
    return draw_boxes(image, record.boxes * scale, captions, colors)
