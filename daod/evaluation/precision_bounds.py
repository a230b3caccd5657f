"""Confidence bounds on a class's precision at every score threshold.

The detections of one image are correlated, so the sampling unit is the image. The bound is
Clopper-Pearson's at an effective sample size, as in Korn and Graubard's interval for cluster
samples: the detection count, divided by the design effect and reduced for few images.

Shapes: R ranked detections, T distinct scores.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from daod.evaluation.voc import RankedDetections

# The assumed minimum correlation between two detections of an image. A sample with few false
# positives cannot show how they cluster.
MIN_INTRACLASS_CORRELATION = 0.05


class PrecisionCurve(NamedTuple):
    """Statistics of the detections with at least each score, by descending score."""

    thresholds: np.ndarray  # [T]
    detection_counts: np.ndarray  # [T]
    precisions: np.ndarray  # [T]
    effective_counts: np.ndarray  # [T] the equivalent number of independent detections
    max_effective_counts: np.ndarray  # [T] its upper limit, which does not depend on the labels

    def compute_p_values(self, min_precision: float) -> np.ndarray:
        """Return [T] the p-values of the hypothesis that the precision is below `min_precision`."""
        p_values = special.betainc(*self._get_beta_parameters(), min_precision)
        return np.nan_to_num(p_values, nan=1)

    def compute_lower_bounds(self, confidence: float) -> np.ndarray:
        """Return [T] one-sided bounds. Each holds only for a threshold fixed in advance."""
        return np.nan_to_num(special.betaincinv(*self._get_beta_parameters(), 1 - confidence))

    def _get_beta_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        successes = self.precisions * self.effective_counts
        return np.where(successes > 0, successes, np.nan), self.effective_counts - successes + 1


def compute_precision_curve(ranking: RankedDetections, confidence: float) -> PrecisionCurve:
    """Compute the curve of `ranking`, for bounds at `confidence`, in O(R log R) time."""
    is_correct = ranking.is_true_positive.astype(float)
    counts = np.arange(1.0, len(is_correct) + 1)
    precisions = is_correct.cumsum() / counts

    # An image has n detections, of which x are correct. These are the sums over the images of
    # n^2, x^2 and x * n, accumulated from the change that each detection makes to its image.
    n = _accumulate_per_image(np.ones(len(counts)), ranking.image_indices)
    x = _accumulate_per_image(is_correct, ranking.image_indices)
    sum_nn: np.ndarray = np.cumsum(2 * n - 1)
    sum_xx: np.ndarray = np.cumsum(is_correct * (2 * x - 1))
    sum_xn: np.ndarray = np.cumsum(x + is_correct * (n - 1))

    residuals = sum_xx - 2 * precisions * sum_xn + precisions**2 * sum_nn
    binomial_variances = counts * precisions * (1 - precisions)
    design_effects = residuals / np.where(binomial_variances > 0, binomial_variances, np.inf)
    min_design_effects = 1 + MIN_INTRACLASS_CORRELATION * (sum_nn / counts - 1)

    # Kish's effective number of images sets the degrees of freedom. One image gives no bound.
    degrees_of_freedom = counts**2 / sum_nn - 1
    t_quantiles = special.stdtrit(np.maximum(degrees_of_freedom, 1), confidence)
    adjusted_counts = counts * (special.ndtri(confidence) / t_quantiles) ** 2
    adjusted_counts *= np.minimum(degrees_of_freedom, 1)

    is_last_of_score = np.diff(ranking.scores, append=-np.inf) < 0
    return PrecisionCurve(
        ranking.scores[is_last_of_score],
        counts[is_last_of_score],
        precisions[is_last_of_score],
        (adjusted_counts / np.maximum(design_effects, min_design_effects))[is_last_of_score],
        (adjusted_counts / min_design_effects)[is_last_of_score],
    )


def _accumulate_per_image(values: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """Return [R] the cumulative sum of `values` within each detection's image."""
    order = np.argsort(image_indices, kind="stable")
    sums: np.ndarray = np.concatenate([[0], values[order].cumsum()])
    image_offsets = np.searchsorted(image_indices[order], image_indices[order])
    accumulated = np.empty(len(values))
    accumulated[order] = sums[1:] - sums[image_offsets]
    return accumulated
