"""Which pairs of models a report compares, and the differences between their scores."""

import re
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from daod.data import NO_MATCH, match_class_names
from daod.evaluation import Scores
from daod.evaluation.bootstrap import compute_bootstrap_margin
from daod.reporting.detector_results import DetectorResults
from daod.reporting.runs import ComparedModel

MIN_SIGNIFICANT_GAIN = 1.0  # in points of AP50

Outcome = Literal["better", "worse", "unclear"]


class Gain(NamedTuple):
    """A model's AP50 against that of a reference model.

    Attributes:
        margin: the half-width of a 95% confidence interval of the difference; None for recorded
            scores.
        resized_reference_ap50: the reference's AP50 at the model's input size, if that differs.
        shared_classes: the classes in the means; None if both were scored on the same ones.
    """

    reference_ap50: float
    ap50: float
    margin: float | None
    resized_reference_ap50: float | None = None
    shared_classes: list[str] | None = None

    @property
    def difference(self) -> float:
        return self.ap50 - self.reference_ap50

    @property
    def outcome(self) -> Outcome:
        if abs(self.difference) <= max(self.margin or 0, MIN_SIGNIFICANT_GAIN):
            return "unclear"
        return "better" if self.difference > 0 else "worse"


def get_reference_models(
    model: ComparedModel, models: Sequence[ComparedModel]
) -> list[ComparedModel]:
    """Return what `model` is compared with: its initial model, then the first baseline."""
    references = [model.initial] if model.initial else []
    if model.role == "adapted":
        baselines = [other for other in models if other.role in ("source only", "burn-in")]
        references += baselines[:1]
    return list(dict.fromkeys(references))


def get_reference_results(
    results: DetectorResults, all_results: Sequence[DetectorResults]
) -> list[DetectorResults]:
    """Return the results of the models from `get_reference_models`."""
    results_by_model = {other.model: other for other in all_results}
    references = get_reference_models(results.model, list(results_by_model))
    return [results_by_model[reference] for reference in references]


def choose_baseline(all_results: Sequence[DetectorResults]) -> DetectorResults | None:
    """Return the results that the tables show differences from.

    They are of the first reference of the first adapted run that has comparable scores, if any has.
    """
    adapted = [results for results in all_results if results.model.role == "adapted"]
    if not adapted:
        return all_results[0]
    references = get_reference_results(adapted[0], all_results)
    comparable = [reference for reference in references if compute_gains(reference, adapted[:1])]
    return next(iter(comparable or references), None)


def compute_gains(
    baseline: DetectorResults | None, all_results: Sequence[DetectorResults]
) -> dict[DetectorResults, Gain]:
    """Return the gain of each model that was scored on the images and classes of `baseline`."""
    if not baseline:
        return {}
    gains = {other: compute_gain(baseline, other) for other in all_results if other is not baseline}
    return {other: gain for other, gain in gains.items() if gain and gain.shared_classes is None}


def compute_gain(reference: DetectorResults, results: DetectorResults) -> Gain | None:
    """Compare two models on their shared classes, if they were scored on the same images."""
    reference_scores, scores = reference.scores, results.scores
    if not (reference_scores and scores):
        return None
    if _get_test_description(reference_scores) != _get_test_description(scores):
        return None
    reference_classes = list(reference_scores.per_class)
    indices = match_class_names(scores.per_class, reference_classes)
    reference_names = {
        name: reference_classes[index]
        for name, index in zip(scores.per_class, indices, strict=True)
        if index != NO_MATCH
    }
    if not reference_names:
        return None
    margin = None
    if results.evaluation and reference.evaluation:
        margin = compute_bootstrap_margin(
            [results.evaluation.rankings[name] for name in reference_names],
            [reference.evaluation.rankings[name] for name in reference_names.values()],
            results.evaluation.image_count,
        )
    resized_ap50 = None
    if resized_scores := reference.resized_scores.get(results.model.size):
        resized_ap50 = _compute_mean_ap50(resized_scores, reference_names.values())
    has_same_classes = len(reference_names) == len(reference_classes) == len(scores.per_class)
    return Gain(
        reference_ap50=_compute_mean_ap50(reference_scores, reference_names.values()),
        ap50=_compute_mean_ap50(scores, reference_names),
        margin=margin,
        resized_reference_ap50=resized_ap50,
        shared_classes=None if has_same_classes else list(reference_names),
    )


def _compute_mean_ap50(scores: Scores, classes: Collection[str]) -> float:
    return fmean(scores.per_class[name] for name in classes)


def _get_test_description(scores: Scores) -> str:
    """Return the protocol's metric, dataset and image count, without the model's conditions."""
    return re.sub(r"(, \d+ images?);.*", r"\1", scores.protocol)
