"""Precision bounds and threshold selection, against SciPy and simulated detectors."""

import numpy as np
import pytest
from scipy import stats

from daod.evaluation.calibration import calibrate_class
from daod.evaluation.precision_bounds import MIN_INTRACLASS_CORRELATION, compute_precision_curve
from daod.evaluation.voc import RankedDetections


def build_ranking(is_correct, image_indices, scores=None):
    is_correct, image_indices = np.asarray(is_correct, bool), np.asarray(image_indices)
    scores = np.linspace(0.99, 0.1, len(is_correct)) if scores is None else np.asarray(scores)
    order = np.argsort(-scores, kind="stable")
    gt_image_indices = image_indices[is_correct]
    return RankedDetections(
        is_correct[order], image_indices[order], gt_image_indices, scores[order]
    )


def simulate_ranking(rng, image_count, per_image, correlation):
    """Scores are uniform, and a detection is correct with a probability equal to its score.

    The precision at the threshold t is therefore (1 + t) / 2. A Gaussian copula correlates the
    detections of an image.
    """
    image_indices = np.repeat(np.arange(image_count), rng.poisson(per_image, image_count))
    scores = rng.random(len(image_indices))
    noise = np.sqrt(correlation) * rng.normal(size=image_count)[image_indices]
    noise += np.sqrt(1 - correlation) * rng.normal(size=len(scores))
    return build_ranking(stats.norm.cdf(noise) < scores, image_indices, scores)


def test_bound_is_clopper_pearson_for_one_detection_per_image():
    ranking = build_ranking(np.arange(1000) % 10 > 0, np.arange(1000))
    bound = compute_precision_curve(ranking, 0.95).compute_lower_bounds(0.95)[-1]
    expected = stats.binomtest(900, 1000, alternative="greater").proportion_ci(0.95).low
    assert bound == pytest.approx(expected, abs=1e-4)


def test_effective_counts_match_direct_computation_at_every_threshold():
    ranking = simulate_ranking(np.random.default_rng(0), 12, 9, correlation=0.7)
    curve = compute_precision_curve(ranking, 0.95)
    for count in range(10, len(ranking.scores) + 1):
        images, is_correct = ranking.image_indices[:count], ranking.is_true_positive[:count]
        sizes, precision = np.bincount(images), is_correct.mean()
        residuals = np.bincount(images, is_correct - precision)
        observed = (residuals**2).sum() / (count * precision * (1 - precision) or 1)
        minimum = 1 + MIN_INTRACLASS_CORRELATION * (sizes @ sizes / count - 1)
        ratio = stats.norm.ppf(0.95) / stats.t.ppf(0.95, count**2 / (sizes @ sizes) - 1)
        expected = count * ratio**2 / max(observed, minimum)
        assert curve.effective_counts[count - 1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("image_count", "per_image", "correlation"), [(300, 2, 0), (30, 15, 0.3), (40, 15, 0.8)]
)
def test_certified_threshold_is_rarely_too_low(image_count, per_image, correlation):
    rng = np.random.default_rng(0)
    results = [
        calibrate_class(
            simulate_ranking(rng, image_count, per_image, correlation), image_count, 0.8
        )
        for _ in range(300)
    ]
    thresholds = np.array([result.threshold for result in results if result.status == "certified"])
    assert len(thresholds) > 200
    assert (thresholds < 0.6).sum() <= stats.binom.ppf(0.99, 300, 0.05)
    assert np.median(thresholds) < 0.85


@pytest.mark.parametrize("image_count", [1, 2, 3])
def test_many_correct_detections_in_few_images_are_not_certified(image_count):
    ranking = build_ranking(np.ones(900), np.arange(900) % image_count)
    assert calibrate_class(ranking, image_count, 0.9).status == "too_few_images"


def test_estimated_image_count_suffices():
    result = calibrate_class(build_ranking(np.ones(15), np.arange(15)), 15, 0.9)
    assert (result.status, result.threshold) == ("too_few_images", 0.5)
    count = result.images_needed
    assert 29 <= count <= 120  # 0.9 ** 29 < 0.05
    larger = calibrate_class(build_ranking(np.ones(count), np.arange(count)), count, 0.9)
    assert (larger.status, larger.threshold, larger.recall) == ("certified", 0.1, 1)


def test_early_false_positive_does_not_prevent_certification():
    result = calibrate_class(build_ranking(np.arange(400) != 2, np.arange(400)), 400, 0.9)
    assert result.status == "certified"
    assert result.recall == 1


def test_imprecise_detector_is_not_blamed_on_image_count():
    result = calibrate_class(build_ranking(np.arange(400) % 2, np.arange(400)), 400, 0.9)
    assert (result.status, result.images_needed) == ("precision_too_low", None)


def test_tied_scores_are_tested_together():
    ranking = build_ranking(np.arange(400) < 200, np.arange(400), np.ones(400))
    assert calibrate_class(ranking, 400, 0.9).status == "precision_too_low"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("detection_count", [0, 5])
def test_class_without_objects_is_provisional(detection_count):
    ranking = build_ranking(np.zeros(detection_count), np.arange(detection_count))
    result = calibrate_class(ranking, 10, 0.9)
    assert (result.status, result.images_needed, result.recall) == ("too_few_images", None, None)
