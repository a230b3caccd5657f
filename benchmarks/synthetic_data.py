"""Synthetic images and COCO files."""

import json

import numpy as np
from PIL import Image

CLASSES = list("abcdefgh")


def generate_image(rng, width, height):
    """Return smooth shapes with slight noise, which compress about as well as a photograph."""
    coarse = Image.fromarray(rng.integers(16, 240, (height // 16, width // 16, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(np.minimum(smooth, 250) + rng.integers(3, size=smooth.shape, dtype="u1"))


def generate_coco_labels(
    rng, image_count, width, height, *, boxes_per_image, classes=CLASSES, suffix=".jpg"
):
    """Return the content of a COCO file with random boxes. `boxes_per_image` is the mean."""
    box_count = int(image_count * boxes_per_image)
    boxes = rng.uniform(0.05, 0.5, (box_count, 4)) * (width, height, width, height)
    image_ids, labels = (
        rng.integers(image_count, size=box_count),
        rng.integers(len(classes), size=box_count),
    )
    rows = enumerate(
        zip(boxes.round(2).tolist(), image_ids.tolist(), labels.tolist(), strict=True), 1
    )
    return {
        "images": [
            {"id": i, "file_name": f"{i:012}{suffix}", "width": width, "height": height}
            for i in range(image_count)
        ],
        "annotations": [
            {"id": i, "image_id": image_id, "category_id": label + 1, "bbox": box}
            | {"area": round(box[2] * box[3], 2), "iscrowd": 0}
            for i, (box, image_id, label) in rows
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes, 1)],
    }


def write_coco_dataset(directory, image_count, width, height, suffix=".jpg"):
    """Write labelled images to a new directory, and return the path of their COCO file."""
    rng = np.random.default_rng(image_count)
    content = generate_coco_labels(
        rng, image_count, width, height, boxes_per_image=8, suffix=suffix
    )
    directory.mkdir()
    for image in content["images"]:
        generate_image(rng, width, height).save(directory / image["file_name"])
    (directory / "labels.json").write_text(json.dumps(content))
    return directory / "labels.json"
