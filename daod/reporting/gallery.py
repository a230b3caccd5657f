"""Downscaled target images to embed in the page, with each model's detections."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from daod.data import Dataset, Record, match_class_names, merge_class_lists, read_image
from daod.evaluation.detections import Detections, is_object
from daod.reporting.detector_results import DetectorResults
from daod.utils.errors import UserError

IMAGE_COUNT = 8
MAX_IMAGE_SIDE = 800
_GOLDEN_ANGLE = 137.5  # in degrees, so that consecutive hues are far apart


class Box(NamedTuple):
    xywh: list[float]  # in percent of the image size
    class_name: str
    score: float


class GalleryImage(NamedTuple):
    name: str
    width: int
    height: int
    jpeg: str  # in base64
    gt_boxes: list[Box]
    predicted_boxes: dict[DetectorResults, list[Box]]  # by ascending score, the drawing order


def build_gallery(target: Dataset, all_results: Sequence[DetectorResults]) -> list[GalleryImage]:
    """Return evenly spaced images of `target`, chosen regardless of labels and detections."""
    run = all_results[-1].model.run
    shared_paths = set.intersection(*(set(results.sample_detections) for results in all_results))
    shared = target.select(index for index, path in enumerate(target.paths) if path in shared_paths)
    sample = shared.sample_evenly(IMAGE_COUNT).with_classes(run.classes, run.config.map)
    gallery = []
    for path, record in zip(sample.paths, sample, strict=True):
        detections = {results: results.sample_detections[path] for results in all_results}
        with suppress(UserError):
            gallery.append(_build_gallery_image(record, sample, detections))
    return gallery


def assign_hues(gallery: Sequence[GalleryImage]) -> dict[str, int]:
    """Return a hue for each predicted class name. Names of the same class share one."""
    names_by_model: dict[DetectorResults, set[str]] = {}
    for image in gallery:
        for results, boxes in image.predicted_boxes.items():
            names_by_model.setdefault(results, set()).update(box.class_name for box in boxes)
    class_lists = [sorted(names) for names in names_by_model.values()]
    classes = sorted(merge_class_lists(class_lists))
    indices = {
        name: index
        for names in class_lists
        for name, index in zip(names, match_class_names(names, classes), strict=True)
    }
    return {name: round(50 + _GOLDEN_ANGLE * indices[name]) % 360 for name in sorted(indices)}


def encode_jpeg(image: Image.Image) -> str:
    """Return `image` as a JPEG in base64."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def convert_to_percent(boxes: np.ndarray, image_size: tuple[int, int]) -> list[list[float]]:
    """Convert [N, 4] corners to (x, y, width, height) in percent of `image_size`."""
    top_left, bottom_right = np.hsplit(100 * boxes / np.tile(image_size, 2), 2)
    return np.hstack([top_left, bottom_right - top_left]).round(2).tolist()


def _build_gallery_image(
    record: Record, dataset: Dataset, detections: dict[DetectorResults, Detections]
) -> GalleryImage:
    size = record.width, record.height
    scale = min(1, MAX_IMAGE_SIDE / max(size))
    width, height = (max(1, round(side * scale)) for side in size)
    image = read_image(record.path, min_size=(width, height), intensity=dataset.intensity)
    jpeg = encode_jpeg(image.resize((width, height)))

    predicted_boxes = {
        results: _convert_boxes(model_detections, results.model.classes, size)[::-1]
        for results, model_detections in detections.items()
    }
    mask = is_object(record)
    ground_truth = Detections(record.boxes[mask], np.ones(mask.sum()), record.labels[mask])
    gt_boxes = _convert_boxes(ground_truth, dataset.classes, size)
    return GalleryImage(record.path.name, width, height, jpeg, gt_boxes, predicted_boxes)


def _convert_boxes(
    detections: Detections, classes: Sequence[str], image_size: tuple[int, int]
) -> list[Box]:
    boxes = convert_to_percent(detections.boxes, image_size)
    rows = zip(boxes, detections.labels, detections.scores.tolist(), strict=True)
    return [Box(xywh, classes[label], score) for xywh, label, score in rows]
