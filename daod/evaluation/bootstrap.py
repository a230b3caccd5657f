"""Bootstrap confidence intervals over the images, for AP50 and for a difference in it."""

import math
import statistics
from collections.abc import Collection

import numpy as np

from daod.evaluation.voc import RankedDetections

_RESAMPLE_COUNT = 200
_Z_95 = 1.96


def compute_bootstrap_margin(
    rankings_a: Collection[RankedDetections],
    rankings_b: Collection[RankedDetections],
    image_count: int,
) -> float:
    """Compute the half-width of the 95% confidence interval of a difference in all-point AP50.

    Both detectors are evaluated on the same resamples of the images, drawn with replacement.

    Args:
        rankings_a: the first detector's ranked detections, one entry per class.
        rankings_b: the same for the second detector.
        image_count: the size of the dataset.

    Returns:
        The half-width in percentage points.
    """
    aps_a = _resample_ap(rankings_a, image_count)
    aps_b = _resample_ap(rankings_b, image_count)
    return 100 * _Z_95 * float(np.std(np.nan_to_num(aps_a) - np.nan_to_num(aps_b)))


def compute_ap_interval(
    rankings: Collection[RankedDetections], image_count: int, ap50: float
) -> tuple[float, float]:
    """Compute a 95% confidence interval of `ap50`, in percent.

    It is Wilson's interval, at the sample size that has the bootstrap variance of the all-point
    AP50. Unlike a percentile interval, it keeps its width near 0 and 100 and for few images.

    Args:
        rankings: one entry per class in the mean.
        ap50: the score of those detections in percent, by any metric.
    """
    from scipy import special

    if image_count < 2:
        return 0, 100
    ap = ap50 / 100
    variance = float(np.nanvar(_resample_ap(rankings, image_count)))
    variance *= image_count / (image_count - 1)
    # Without variance, as when every object is found, only the images are known to be independent.
    binomial_variance = ap * (1 - ap)
    count = (
        binomial_variance / variance if min(variance, binomial_variance) > 1e-12 else image_count
    )
    # A rare class that happens to have no errors adds no bootstrap variance, but is uncertain.
    object_counts = [len(ranking.gt_image_indices) for ranking in rankings]
    count = min(count, len(object_counts) * statistics.harmonic_mean(object_counts))
    weight = float(special.stdtrit(image_count - 1, 0.975)) ** 2 / count
    centre = (ap + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * binomial_variance + weight**2 / 4) / (1 + weight)
    return 100 * max(centre - margin, 0), 100 * min(centre + margin, 1)


def _resample_ap(rankings: Collection[RankedDetections], image_count: int) -> np.ndarray:
    """Return the mean AP on each resample. The resamples depend only on `image_count`."""
    rng = np.random.default_rng(0)
    aps = []
    for _ in range(_RESAMPLE_COUNT):
        sampled_indices = rng.integers(image_count, size=image_count)
        repeats = np.bincount(sampled_indices, minlength=image_count)
        aps.append(_compute_resampled_ap(rankings, repeats))
    return np.array(aps)


def _compute_resampled_ap(
    rankings: Collection[RankedDetections], image_repeats: np.ndarray
) -> float:
    """Return the mean AP with image i repeated `image_repeats[i]` times.

    Classes without ground-truth objects in the resample are excluded. With none left, it is NaN.
    """
    class_aps = []
    for is_true_positive, image_indices, gt_image_indices, _ in rankings:
        repeats = image_repeats[image_indices]
        resampled = RankedDetections(
            is_true_positive.repeat(repeats),
            image_indices.repeat(repeats),
            gt_image_indices.repeat(image_repeats[gt_image_indices]),
        )
        if len(resampled.gt_image_indices):
            class_aps.append(resampled.compute_ap())
    return sum(class_aps) / len(class_aps) if class_aps else math.nan
