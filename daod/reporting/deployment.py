"""What a detector does at a score threshold: its precision and recall, and a summary of them."""

from collections.abc import Iterable, Sequence

from daod.evaluation.voc import DetectionCounts
from daod.reporting.detector_results import SCORE_THRESHOLD, DetectorResults, Evaluation

TABLE_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.95)


def choose_main_results(all_results: Sequence[DetectorResults]) -> DetectorResults:
    """Return the results of the model to deploy: the first adapted one, or else the first final."""
    final_results = [results for results in all_results if results.model.is_final]
    return next((x for x in final_results if x.model.role == "adapted"), final_results[0])


def count_at_threshold(evaluation: Evaluation, threshold: float) -> DetectionCounts:
    """Return the counts over all scored classes, at one score threshold."""
    rankings = evaluation.rankings.values()
    return sum_counts(ranking.count_at_threshold(threshold) for ranking in rankings)


def count_by_class(evaluation: Evaluation) -> dict[str, DetectionCounts]:
    """Return each scored class's counts, at the threshold that `daod predict` uses for it."""
    return {
        name: ranking.count_at_threshold(evaluation.thresholds[name])
        for name, ranking in evaluation.rankings.items()
    }


def sum_counts(counts: Iterable[DetectionCounts]) -> DetectionCounts:
    return DetectionCounts(*map(sum, zip(*counts, strict=True)))


def describe_deployment(results: DetectorResults) -> list[str]:
    """Return sentences on the accuracy and the latency to expect from the model of `results`."""
    sentences = []
    if evaluation := results.evaluation:
        low, high = evaluation.ap50_interval
        images = "1 image" if evaluation.image_count == 1 else f"{evaluation.image_count:,} images"
        sentences.append(
            f"The 95% confidence interval of the AP50 of {results.name} is {low:.1f} to "
            f"{high:.1f}, from {images}."
        )
        counts = sum_counts(count_by_class(evaluation).values())
        condition = "its calibrated score thresholds"
        if not evaluation.is_calibrated:
            condition = f"the default score threshold of {SCORE_THRESHOLD}"
        outcome = "it detects nothing"
        if counts.precision is not None:
            outcome = f"its precision is {counts.precision:.0%} and its recall {counts.recall:.0%}"
        sentences.append(f"At {condition}, {outcome}.")
    if latency := results.latency:
        sentences.append(
            f"{'It' if sentences else results.name} takes {1000 * latency.median_seconds:,.0f} ms "
            f"per image on {latency.device_name}."
        )
    return sentences
