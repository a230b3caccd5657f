"""Crops around a detector's worst errors, to embed in the page."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from daod.data import Dataset, read_image
from daod.evaluation.detections import is_object
from daod.evaluation.diagnostics import DetectionError
from daod.reporting.gallery import convert_to_percent, encode_jpeg
from daod.utils.errors import UserError

_CROP_SIDE = 256  # in the page
_MIN_SOURCE_SIDE = 64  # in the original image
_CONTEXT_FACTOR = 1.8  # on the box's longer side


class ErrorCrop(NamedTuple):
    error: DetectionError
    class_name: str
    image_name: str
    jpeg: str  # square, in base64
    xywh: list[float]  # of the error, in percent of the crop
    gt_boxes: list[list[float]]  # likewise, of the other objects in the crop


def build_error_crops(dataset: Dataset, errors: Sequence[DetectionError]) -> list[ErrorCrop]:
    """Return a crop for each of `errors` whose image can be read."""
    crops = []
    for error in errors:
        with suppress(UserError):
            crops.append(_build_crop(dataset, error))
    return crops


def _build_crop(dataset: Dataset, error: DetectionError) -> ErrorCrop:
    record = dataset[error.image_index]
    image = read_image(record.path, intensity=dataset.intensity)
    top_left, bottom_right = error.box[:2], error.box[2:]
    side = max(_CONTEXT_FACTOR * float((bottom_right - top_left).max()), _MIN_SOURCE_SIDE)
    side = min(round(side), max(image.size))
    # The crop stays inside the image, or is centred on it along a side that is too short.
    slack: np.ndarray = np.array(image.size) - side
    origin: np.ndarray = ((top_left + bottom_right - side) / 2).clip(0, slack.clip(min=0))
    left, top = np.where(slack < 0, slack / 2, origin).round().astype(int).tolist()
    crop = image.crop((left, top, left + side, top + side)).resize((_CROP_SIDE, _CROP_SIDE))

    offset = np.array([left, top] * 2)
    is_other = is_object(record) & (record.boxes != error.box).any(axis=1)
    gt_boxes: np.ndarray = record.boxes[is_other] - offset
    is_visible = (gt_boxes[:, :2] < side).all(axis=1) & (gt_boxes[:, 2:] > 0).all(axis=1)
    return ErrorCrop(
        error,
        dataset.classes[error.label],
        record.path.name,
        encode_jpeg(crop),
        convert_to_percent(error.box[None] - offset, (side, side))[0],
        convert_to_percent(gt_boxes[is_visible], (side, side)),
    )
