"""The limit on detections per image, sized so that it drops no object.

Shape letters are those of `daod.detector.structures`.
"""

import logging
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from daod.data import Dataset, Kind
from daod.detector.config import (
    DEFAULT_DETECTION_LIMIT,
    DEFAULT_SCORE_THRESHOLD,
    BaseDetectorConfig,
)
from daod.detector.structures import Features, PaddedDetections
from daod.utils.errors import UserError

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

MAX_DETECTION_LIMIT = 20_000
CONFIDENT_SCORE = 0.5

_MAX_COVERAGE = 5  # the total area of an image's objects, as a multiple of the image's area
_DETECTIONS_PER_OBJECT = 2  # duplicates and false positives count towards the limit too

logger = logging.getLogger(__name__)


def get_max_object_count(dataset: Dataset) -> int:
    """Return the largest number of objects in one image of `dataset`, excluding crowd regions."""
    return int(
        np.bincount(dataset.box_image_indices[dataset.kinds != Kind.CROWD], minlength=1).max()
    )


def compute_detection_limit(max_object_count: int) -> int:
    """Return the detection limit for images with up to `max_object_count` objects."""
    multiple = math.ceil(_DETECTIONS_PER_OBJECT * max_object_count / DEFAULT_DETECTION_LIMIT)
    return min(max(multiple, 1) * DEFAULT_DETECTION_LIMIT, MAX_DETECTION_LIMIT)


def compute_limit_overrides(config: BaseDetectorConfig, max_object_count: int) -> dict[str, Any]:
    """Return the settings that `fit_limits` changes, as a nested `[detector]` table.

    The table is empty if the limits of `config` already suit `max_object_count`.
    """
    limit = compute_detection_limit(max_object_count)
    if not DEFAULT_DETECTION_LIMIT <= config.get_detection_limit() < limit:
        return {}
    return config.build_limit_overrides(limit)


def fit_limits[Config: BaseDetectorConfig](config: Config, max_object_count: int) -> Config:
    """Raise the detection limit, and any proposal limits, to suit dense images.

    Args:
        config: its limits are never lowered. A detection limit below the default was set by the
            user, and is kept.
        max_object_count: the largest number of objects in one image.

    Returns:
        The adjusted config, which equals `config` for up to 50 objects per image.
    """
    overrides = compute_limit_overrides(config, max_object_count)
    return config.with_overrides(overrides) if overrides else config


def has_fixed_limit(detector: "Detector") -> bool:
    """Return whether `set_max_detections`, or a limit below the default, caps `detector`."""
    is_below_default = detector.config.get_detection_limit() < DEFAULT_DETECTION_LIMIT
    return is_below_default or detector.max_detections is not None


def raise_limits(detector: "Detector", max_object_count: int) -> None:
    """Apply `fit_limits` to `detector` in place, unless `set_max_detections` has fixed them."""
    if not has_fixed_limit(detector):
        detector.set_config(fit_limits(detector.config, max_object_count))


def set_max_detections(detector: "Detector", max_detections: int | None) -> None:
    """Fix the number of detections per image in place, with enough proposals to reach it.

    Args:
        detector: it no longer raises its limits on dense images.
        max_detections: the value of `--max-detections`. `None` changes nothing.

    Raises:
        UserError: if `max_detections` is not an integer from 1 to `MAX_DETECTION_LIMIT`.
    """
    if max_detections is None:
        return
    if not isinstance(max_detections, int) or not 1 <= max_detections <= MAX_DETECTION_LIMIT:
        raise UserError(
            f"--max-detections is {max_detections!r}. "
            f"Give an integer from 1 to {MAX_DETECTION_LIMIT:,}."
        )
    overrides = detector.config.build_limit_overrides(max_detections)
    detector.set_config(detector.config.with_overrides(overrides))
    detector.max_detections = max_detections


def describe_limits(detector: "Detector") -> list[str]:
    """Return the evaluation protocol's conditions for a non-default limit or score threshold."""
    conditions = []
    limit = detector.get_detection_limit()
    if has_fixed_limit(detector):
        conditions.append(f"detector fixed at {limit} detections per image")
    elif limit != DEFAULT_DETECTION_LIMIT:
        conditions.append(f"detector limit raised to {limit} detections per image")
    score_threshold = detector.config.get_score_threshold()
    if score_threshold != DEFAULT_SCORE_THRESHOLD:
        conditions.append(f"detector score threshold {score_threshold:g}")
    return conditions


def predict_with_adaptive_limits(
    detector: "Detector", images: Tensor, image_sizes: Tensor, score_threshold: float | None = None
) -> PaddedDetections:
    """Run `detector` on a padded batch, and repeat its heads on images that saturate the limit.

    Each image's limit depends only on its own confident detections, so no image affects another's
    result. The backbone runs once, and `detector` is not modified.

    Args:
        detector: in eval mode.
        images: [B, 3, H, W] in 0..1.
        image_sizes: [B, 2], each image's (height, width) before padding.
        score_threshold: the minimum score, by default the config's.

    Returns:
        The detections, padded to the highest limit D that an image needed.
    """
    if score_threshold is None:
        score_threshold = detector.config.get_score_threshold()
    features = detector.extract_features(images, image_sizes)
    limit = detector.get_detection_limit()
    batch = detector.predict_padded(features, score_threshold=score_threshold, max_detections=limit)
    if has_fixed_limit(detector):
        return batch
    for index, object_count in enumerate(_estimate_object_counts(batch, image_sizes)):
        if compute_detection_limit(object_count) > limit:
            image_features = features.select_images(slice(index, index + 1))
            detections = _predict_dense(detector, image_features, object_count, score_threshold)
            batch = _replace_image(batch, index, detections)
    return batch


def _predict_dense(
    detector: "Detector", features: Features, object_count: int, score_threshold: float
) -> PaddedDetections:
    """Raise the limit for one image until it covers the number of confident detections."""
    limit = 0
    while compute_detection_limit(object_count) > limit:
        limit = compute_detection_limit(object_count)
        detections = detector.predict_padded(
            features, score_threshold=score_threshold, max_detections=limit
        )
        [object_count] = _estimate_object_counts(detections, features.image_sizes)
    if object_count >= MAX_DETECTION_LIMIT:
        logger.warning(
            "An image reached the maximum of %d detections. Split it into tiles.",
            MAX_DETECTION_LIMIT,
        )
    return detections


def _replace_image(
    batch: PaddedDetections, index: int, detections: PaddedDetections
) -> PaddedDetections:
    """Return `batch` with one image's `detections` at `index`, padded to a common D."""
    fields = []
    for batch_field, image_field in zip(batch[:3], detections[:3], strict=True):
        rows = list(batch_field)
        rows[index] = image_field[0]
        fields.append(pad_sequence(rows, batch_first=True))
    boxes, scores, labels = fields
    counts = batch.counts.clone()
    counts[index] = detections.counts[0]
    return PaddedDetections(boxes, scores, labels, counts)


def _estimate_object_counts(detections: PaddedDetections, image_sizes: Tensor) -> list[int]:
    """Return each image's number of confident detections, or 0 if they cannot be distinct objects.

    An untrained detector may score every proposal highly, so that no limit would suffice.
    """
    is_confident = detections.compute_valid_mask() & (detections.scores >= CONFIDENT_SCORE)
    confident_counts = is_confident.sum(1)
    areas = (detections.boxes[..., 2:] - detections.boxes[..., :2]).prod(2)
    sorted_areas = torch.where(is_confident, areas, torch.inf).sort(1).values
    median_areas = sorted_areas.gather(1, confident_counts[:, None] // 2)[:, 0]
    coverage = confident_counts * median_areas / image_sizes.prod(1)
    return torch.where(coverage <= _MAX_COVERAGE, confident_counts, 0).tolist()
