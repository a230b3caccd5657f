"""The AP50 of tiled prediction on a composite of validation images, and of those images singly.

    python -m benchmarks.tiling RUN DATA [--count 36] [--tile auto --tile off --tile 640]

It also enlarges some of the images to a photo's size, where `--tile auto` should change nothing.
"""

import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from PIL import Image

import daod
from daod.data import Dataset, Record, open_dataset, read_image

PHOTO_WIDTH = 4000


def write_composite(dataset, file):
    """Resize the images to their median height, and pack them into the rows of one image."""
    height = int(np.median(dataset.sizes[:, 1]))
    widths = (dataset.sizes[:, 0] * height / dataset.sizes[:, 1]).round().astype(int)
    row_width = max(math.isqrt(len(dataset)) * int(np.median(widths)), widths.max())
    corners, x, y = [], 0, 0
    for width in widths.tolist():
        x, y = (x, y) if x + width <= row_width else (0, y + height)
        corners.append((x, y))
        x += width
    composite = Image.new("RGB", (row_width, y + height), "gray")
    boxes = []
    for record, width, corner in zip(dataset, widths.tolist(), corners, strict=True):
        composite.paste(read_image(record.path).resize((width, height)), corner)
        boxes.append(record.boxes * height / record.height + corner * 2)
    composite.save(file, quality=95)
    record = Record(file, 0, *composite.size, np.concatenate(boxes), dataset.labels, dataset.kinds)
    return Dataset.from_records([record], dataset.classes)


def write_photos(dataset, directory):
    records = []
    for index, record in enumerate(dataset):
        scale = PHOTO_WIDTH / record.width
        file, height = directory / f"{index}.jpg", round(record.height * scale)
        read_image(record.path).resize((PHOTO_WIDTH, height)).save(file, quality=95)
        boxes = record.boxes * scale
        records.append(replace(record, path=file, width=PHOTO_WIDTH, height=height, boxes=boxes))
    return Dataset.from_records(records, dataset.classes)


@click.command(help=__doc__)
@click.argument("run")
@click.argument("data")
@click.option("--count", default=36, help="Images in the composite.")
@click.option("--photo-count", default=8, help="Enlarged images.")
@click.option("--tile", "tile_options", multiple=True, default=("off", "auto"))
def main(run, data, count, photo_count, tile_options):
    dataset = open_dataset(data, role="val")

    def print_score(name, images, tile):
        start = time.process_time()
        scores = daod.evaluate(run, images, tile=tile, quiet=True)
        tiling = [part for part in scores.protocol.replace(";", ",").split(",") if "tiled" in part]
        seconds = time.process_time() - start
        print(f"{name:24} --tile {tile:5} AP50 {scores.ap50:5.1f} {seconds:5.1f} CPU s", *tiling)

    with tempfile.TemporaryDirectory() as directory:
        images = dataset.sample_evenly(count)
        print_score(f"{len(images)} images singly", images, "auto")
        composite = write_composite(images, Path(directory, "composite.jpg"))
        for tile in tile_options:
            print_score("composite {}x{}".format(*composite.sizes[0]), composite, tile)
        if photo_count:
            photos = write_photos(dataset.sample_evenly(photo_count), Path(directory))
            for tile in ("off", "auto"):
                print_score(f"{len(photos)} enlarged images", photos, tile)


if __name__ == "__main__":
    main()
