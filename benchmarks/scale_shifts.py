"""Copies of a YOLO dataset in which the objects fill another fraction of the image."""

import itertools
import math
import shutil

import numpy as np
from PIL import Image

MIN_VISIBLE_FRACTION = 0.4  # of a cropped object's area, for it to keep its label


def write_scaled_dataset(original, scale, output_directory, image_size=(640, 480), mode="RGB"):
    """Write `original` with its objects at `scale` times their size, relative to the shorter side.

    Each image is a random crop of an enlarged image, or a grid of reduced images of one split.
    """
    if (output_directory / "data.yaml").exists():
        return output_directory
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        paths = sorted((original / "images" / split).iterdir())
        for subdirectory in ("images", "labels"):
            (output_directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for path in paths:
            image, rows = _compose_image(path, paths, scale, np.array(image_size), rng)
            name = f"{split}/{path.stem}"
            image.convert(mode).save(output_directory / f"images/{name}.jpg", quality=95)
            np.savetxt(output_directory / f"labels/{name}.txt", rows, "%g")
    shutil.copyfile(original / "data.yaml", output_directory / "data.yaml")
    return output_directory


def _compose_image(first_path, paths, scale, image_size, rng):
    """Return an image whose first tile is `first_path`, and its YOLO rows."""
    with Image.open(first_path) as first:
        tile_size = np.round(np.multiply(first.size, scale * min(image_size) / min(first.size)))
    grid = [math.ceil(count) for count in image_size / tile_size]
    origin = -rng.integers(0, grid * tile_size - image_size, endpoint=True)
    composite, rows = Image.new("RGB", tuple(image_size)), []
    for cell in itertools.product(*map(range, grid)):
        path = paths[rng.integers(len(paths))] if any(cell) else first_path
        corner = origin + cell * tile_size
        with Image.open(path) as tile:
            composite.paste(tile.resize(tuple(tile_size.astype(int))), tuple(corner.astype(int)))
        label_file = path.parents[2] / "labels" / path.parent.name / f"{path.stem}.txt"
        for label, *box in np.array(label_file.read_text().split(), float).reshape(-1, 5):
            center, sides = corner + box[:2] * tile_size, box[2:] * tile_size
            low, high = np.clip([center - sides / 2, center + sides / 2], 0, image_size)
            if (high - low).prod() >= MIN_VISIBLE_FRACTION * sides.prod():
                rows.append([label, *(low + high) / 2 / image_size, *(high - low) / image_size])
    return composite, rows
