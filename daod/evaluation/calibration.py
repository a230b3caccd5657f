"""Selecting the lowest score threshold whose precision is certified to reach a minimum.

Selecting on the data that gives the bounds is a multiple test. As in Learn then Test (Angelopoulos
et al., 2021), the thresholds are tested in a fixed order from several starting points, which
bounds the probability of certifying any threshold whose precision is too low.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from daod.evaluation.precision_bounds import PrecisionCurve, compute_precision_curve
from daod.evaluation.voc import RankedDetections

DEFAULT_CONFIDENCE = 0.95
MIN_PROVISIONAL_THRESHOLD = 0.5  # the default of `daod predict`; only a certified one is lower

_MAX_START_COUNT = 4
_MIN_IMAGE_COUNT = 10  # fewer images cannot show that a precision is out of reach
_IMAGE_COUNT_FACTORS = np.geomspace(1.25, 40, 50)  # the sample sizes that an estimate tries

Status = Literal["certified", "too_few_images", "precision_too_low", "not_held_out"]


@dataclass(frozen=True, kw_only=True)
class ClassCalibration:
    """The threshold of one class, with its results on the calibration images.

    Attributes:
        threshold: provisional unless `status` is "certified": the best supported by the images.
        precision, recall: from 0 to 1, or None without detections and objects respectively.
        images_needed: for "too_few_images", an estimate of the total that would certify one.
    """

    threshold: float
    status: Status
    precision: float | None
    recall: float | None
    detection_count: int
    object_count: int
    images_needed: int | None = None


def calibrate_class(
    ranking: RankedDetections,
    image_count: int,
    min_precision: float,
    confidence: float = DEFAULT_CONFIDENCE,
) -> ClassCalibration:
    """Select the score threshold of one class.

    Args:
        ranking: from `image_count` images that were sampled independently from the target.
        confidence: the probability that no threshold below `min_precision` is certified.
    """
    curve = compute_precision_curve(ranking, confidence)
    object_count = len(ranking.gt_image_indices)
    status: Status = "certified"
    images_needed = None
    threshold = _find_certified_threshold(curve, object_count, min_precision, confidence)
    if threshold is None:
        factor = _estimate_sample_factor(
            curve, image_count, object_count, min_precision, confidence
        )
        status = "precision_too_low" if factor is None else "too_few_images"
        if factor is not None and math.isfinite(factor):
            images_needed = _round_up(factor * image_count)
        threshold = _find_provisional_threshold(curve, min_precision, confidence)
    counts = ranking.count_at_threshold(threshold)
    return ClassCalibration(
        threshold=threshold,
        status=status,
        precision=counts.precision,
        recall=counts.recall,
        detection_count=counts.detection_count,
        object_count=object_count,
        images_needed=images_needed,
    )


def _compute_min_count(min_precision: float, alpha: float) -> float:
    """Return the effective count at which detections without an error have the p-value `alpha`."""
    return math.log(alpha) / math.log(min_precision)


def _find_certified_threshold(
    curve: PrecisionCurve, object_count: float, min_precision: float, confidence: float
) -> float | None:
    """Run the fixed-sequence tests from high to low scores, and return the last that passes.

    Each start has an equal part of 1 - `confidence`. A sequence ends at its first failure, and
    one that reaches the next start adds its part to that start's (Wiens's fallback procedure).
    """
    start_indices = _choose_start_indices(curve, object_count, min_precision, 1 - confidence)
    p_values = curve.compute_p_values(min_precision)
    threshold, alpha = None, 0.0
    for start, stop in itertools.pairwise([*start_indices, len(p_values)]):
        alpha += (1 - confidence) / len(start_indices)
        failures = np.flatnonzero(p_values[start:stop] > alpha)
        passed_count = failures[0] if len(failures) else stop - start
        if passed_count:
            threshold = float(curve.thresholds[start + passed_count - 1])
        if len(failures):
            alpha = 0.0
    return threshold


def _choose_start_indices(
    curve: PrecisionCurve, object_count: float, min_precision: float, alpha: float
) -> list[int]:
    """Return the starts of the tests, regardless of which detections are correct.

    They are spaced geometrically, from the smallest sample that can pass to the largest: a
    precise threshold cannot keep many more detections than there are objects.
    """
    counts: np.ndarray = np.maximum.accumulate(curve.max_effective_counts)
    last_index = int(np.searchsorted(curve.detection_counts, object_count, side="right")) - 1
    if last_index < 0:
        return []
    doubling_count = math.log2(
        max(counts[last_index] / _compute_min_count(min_precision, alpha), 1)
    )
    start_count = min(1 + int(doubling_count), _MAX_START_COUNT)
    min_count = _compute_min_count(min_precision, alpha / start_count) * (1 + 1e-9)
    max_count = max(counts[last_index], min_count)
    start_counts = np.geomspace(min_count, max_count, start_count, endpoint=False)
    return np.searchsorted(counts, start_counts).tolist()


def _estimate_sample_factor(
    curve: PrecisionCurve,
    image_count: int,
    object_count: int,
    min_precision: float,
    confidence: float,
) -> float | None:
    """Return about how many times more images would certify a threshold.

    Returns:
        None if more images are unlikely to help, and infinity if there are no objects to judge by.
    """
    if not object_count:
        return math.inf
    # The best of many observed precisions is optimistic, so each gets half an error more.
    counts = curve.detection_counts
    precisions = curve.precisions * counts / (counts + 0.5)
    for factor in _IMAGE_COUNT_FACTORS.tolist():  # assuming two starts
        expected = curve._replace(
            precisions=precisions, effective_counts=factor * curve.effective_counts
        )
        if (expected.compute_p_values(min_precision) <= (1 - confidence) / 2).any():
            return factor
    min_count = _compute_min_count(min_precision, 1 - confidence)
    if object_count >= min_count and image_count >= _MIN_IMAGE_COUNT:
        return None
    return 2 * max(min_count / object_count, _MIN_IMAGE_COUNT / image_count)


def _find_provisional_threshold(
    curve: PrecisionCurve, min_precision: float, confidence: float
) -> float:
    """Return the threshold with the highest lower bound, of the precise ones if there are any."""
    bounds = curve.compute_lower_bounds(confidence)
    if not bounds.any():
        return MIN_PROVISIONAL_THRESHOLD
    is_precise = (curve.precisions >= min_precision) & (bounds > 0)
    index = np.argmax(bounds + is_precise)
    return max(float(curve.thresholds[index]), MIN_PROVISIONAL_THRESHOLD)


def _round_up(count: float) -> int:
    """Round up to a multiple of 10, or to two significant digits."""
    step = 10 ** max(len(str(int(count))) - 2, 1)
    return math.ceil(count / step) * step
