from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from daod.evaluation import Scores
from daod.evaluation.bootstrap import compute_bootstrap_margin
from daod.evaluation.voc import RankedDetections
from daod.pipelines.config import resolve_settings
from daod.reporting.comparison import Gain
from daod.reporting.conclusion import build_conclusion
from daod.reporting.detector_results import DetectorResults
from daod.reporting.runs import ComparedModel


def build_recorded_results(ap50, role="adapted", protocol="p", name="car", **settings):
    run = SimpleNamespace(
        scores=Scores(ap50=ap50, per_class={name: ap50}, protocol=protocol),
        config=resolve_settings({"src": "a", "method": "source", **settings}, gpu=False),
        selection=None,
    )
    return DetectorResults(ComparedModel(role, role, Path(), run))


def compare_with_baseline(*adapted):
    return build_conclusion([build_recorded_results(50, "source only"), *adapted])


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        ([60], "Adaptation worked"),
        ([40], "Adaptation made the detector worse"),
        ([50.9], "Adaptation made no clear difference"),
        ([60, 50, 40], "Adaptation worked in 1 of 3 runs, and made the detector worse in 1"),
    ],
)
def test_conclusion_headline_follows_gains(scores, headline):
    assert compare_with_baseline(*map(build_recorded_results, scores)).headline == headline


def test_conclusion_requires_same_classes_and_protocol():
    assert compare_with_baseline(build_recorded_results(60, name="CAR")).outcome == "better"
    assert compare_with_baseline(build_recorded_results(60, name="bus")).outcome == "unclear"
    assert compare_with_baseline(build_recorded_results(60, protocol="other")).outcome == "unclear"
    assert (
        "also differ in steps"
        in compare_with_baseline(build_recorded_results(60, steps=7)).details[0]
    )


def compare_with_initial(initial_ap50, ap50, *, source_ap50=None, initial_classes=("car", "bus")):
    """Return the conclusion on a run with an initial model, and optionally a baseline."""

    def build_evaluated_results(role, ap50, classes=("car", "bus"), **attributes):
        results = build_recorded_results(0, role)
        scores = Scores(ap50=ap50, per_class=dict.fromkeys(classes, ap50), protocol="p")
        rankings = dict.fromkeys(
            classes, RankedDetections(np.ones(1, bool), np.zeros(1, int), np.zeros(1, int))
        )
        evaluation = SimpleNamespace(scores=scores, rankings=rankings, image_count=1)
        return DetectorResults(replace(results.model, **attributes), evaluation=evaluation)

    initial = build_evaluated_results("initial model", initial_ap50, initial_classes)
    baselines = [build_evaluated_results("source only", source_ap50)] if source_ap50 else []
    return build_conclusion(
        [initial, *baselines, build_evaluated_results("adapted", ap50, initial=initial.model)]
    )


@pytest.mark.parametrize(
    ("initial_ap50", "ap50", "options", "outcome"),
    [
        (75.7, 72.6, {"source_ap50": 59.5}, "worse"),
        (75.7, 72.6, {}, "worse"),
        (75.7, 75.9, {"source_ap50": 59.5}, "unclear"),
        (75.7, 80.0, {"source_ap50": 59.5}, "better"),
        (20.0, 60.0, {"source_ap50": 59.5}, "unclear"),
        (75.7, 72.6, {"source_ap50": 59.5, "initial_classes": ["car", "dog"]}, "worse"),
        (75.7, 75.9, {"source_ap50": 59.5, "initial_classes": ["car"]}, "better"),
    ],
)
def test_conclusion_requires_gain_over_initial_model(initial_ap50, ap50, options, outcome):
    conclusion = compare_with_initial(initial_ap50, ap50, **options)
    assert conclusion.outcome == outcome
    assert f"{ap50} AP50 against {initial_ap50} for initial model" in conclusion.details[0]


def test_conclusion_is_withheld_if_initial_model_is_missing():
    adapted = build_recorded_results(60)
    adapted = DetectorResults(replace(adapted.model, is_initial_missing=True))
    assert compare_with_baseline(adapted).headline == "There is no comparable baseline"


def test_gain_within_margin_is_unclear():
    outcomes = [Gain(50, 50 + difference, 4).outcome for difference in (-5, 3, 5)]
    assert outcomes == ["worse", "unclear", "better"]


def test_bootstrap_margin_matches_binomial_if_only_recall_differs():
    def build_rankings(count):  # of 400 images with one object each
        return [RankedDetections(np.ones(count, bool), np.arange(count), np.arange(400))]

    assert compute_bootstrap_margin(build_rankings(200), build_rankings(200), 400) == 0
    expected = 196 * np.sqrt(0.25 * 0.75 / 400)
    assert compute_bootstrap_margin(build_rankings(300), build_rankings(200), 400) == pytest.approx(
        expected, rel=0.15
    )


def test_interpolate_precision_samples_evenly_spaced_recalls():
    ranking = RankedDetections(np.array([True, False, False, True]), np.zeros(4), np.zeros(4))
    assert ranking.interpolate_precision(4).tolist() == [1, 1, 0.5, 0, 0]
