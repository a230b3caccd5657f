"""Rendering the Jinja templates in page/, with autoescaping."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

import daod
from daod.data import NO_MATCH, Dataset, match_class_names, merge_class_lists
from daod.evaluation import Scores
from daod.evaluation.diagnostics import AREA_RANGES
from daod.evaluation.scoring import get_dataset_name
from daod.reporting import charts, deployment, feature_projection
from daod.reporting.comparison import choose_baseline, compute_gains
from daod.reporting.detector_results import ERROR_PROTOCOL, SCORE_THRESHOLD, DetectorResults
from daod.reporting.error_gallery import build_error_crops
from daod.reporting.font_embedding import embed_fonts
from daod.reporting.gallery import assign_hues, build_gallery

_COLOURS = ("#2f6fde", "#d9730d", "#1a9a74", "#b04fc4", "#d43f5e", "#0e9bb5", "#9a8700")
_BASELINE_COLOUR = "#7d8693"


def render_page(
    all_results: Sequence[DetectorResults], target: Dataset | None, **variables: Any
) -> str:
    """Return the HTML of the report. `variables` are passed on to the template."""
    baseline = choose_baseline(all_results)
    others = [results for results in all_results if results is not baseline]
    colours = {results: _COLOURS[index % len(_COLOURS)] for index, results in enumerate(others)}
    if baseline:
        colours[baseline] = _BASELINE_COLOUR
    final_results = [results for results in all_results if results.model.is_final]
    scores = {results: results.scores for results in all_results if results.scores}
    recorded_rows = [
        (results, results.recorded_scores)
        for results in all_results
        if _has_different_recorded_scores(results)
    ]
    detection_counts = {
        results: results.count_detections_per_image()
        for results in all_results
        if results.sample_detections and not results.evaluation
    }
    max_counts = [max(counts.values()) for counts in detection_counts.values()]
    classes = [name for results in all_results for name in results.model.classes]
    gallery = build_gallery(target, all_results) if target else []
    main_results = deployment.choose_main_results(all_results)
    evaluation = main_results.evaluation
    page = _load_template().render(
        all_results=all_results,
        final_results=final_results,
        unlabelled_results=list(detection_counts),
        baseline=baseline,
        gains=compute_gains(baseline, all_results),
        colours=colours,
        target_name=target and get_dataset_name(target),
        fonts=embed_fonts([*classes, *(target.classes if target else ())]),
        scores=scores,
        score_rows=[*scores.items(), *recorded_rows],
        ap_by_class=_group_by_class({results: scores[results].per_class for results in scores}),
        counts_by_class=_group_by_class(detection_counts),
        max_detection_count=max(max_counts, default=0),
        main_results=main_results,
        deployment_summary=deployment.describe_deployment(main_results),
        class_counts=evaluation and deployment.count_by_class(evaluation),
        error_crops=evaluation and build_error_crops(evaluation.dataset, evaluation.worst_errors),
        threshold_charts=charts.build_threshold_charts(all_results),
        gallery=gallery,
        hues=assign_hues(gallery),
        precision_recall_charts=charts.build_precision_recall_charts(all_results),
        loss_charts=charts.build_loss_charts(final_results),
        selection_chart=charts.build_selection_chart(final_results),
        **variables,
    )
    return page.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def _has_different_recorded_scores(results: DetectorResults) -> bool:
    """Return whether scores.json has metrics that the page would not otherwise show."""
    recorded, current = results.recorded_scores, results.scores
    return bool(recorded and (not current or _round_scores(recorded) != _round_scores(current)))


def _round_scores(scores: Scores) -> list[float]:
    return [round(value or 0, 1) for value in (scores.ap50, scores.ap, scores.ap75)]


def _group_by_class(
    columns: Mapping[DetectorResults, Mapping[str, float]],
) -> dict[str, dict[DetectorResults, float]]:
    """Transpose `columns` into one row per class, under the first of its matching names."""
    classes = merge_class_lists(list(values) for values in columns.values())
    rows: dict[str, dict[DetectorResults, float]] = {}
    for results, values in columns.items():
        for name, index in zip(values, match_class_names(values, classes), strict=True):
            row_name = name if index == NO_MATCH else classes[index]
            rows.setdefault(row_name, {})[results] = values[name]
    return rows


def _read_page_file(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text("utf-8")


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_page_file),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = _read_page_file("report.js")
    constants = {
        "style": _read_page_file("report.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": daod.__version__,
        "score_threshold": SCORE_THRESHOLD,
        "background_iou_threshold": ERROR_PROTOCOL.background_iou_threshold,
        "table_thresholds": deployment.TABLE_THRESHOLDS,
        "count_at_threshold": deployment.count_at_threshold,
        "object_sizes": list(AREA_RANGES),
        "max_class_charts": charts.MAX_CLASS_CHARTS,
        "images_per_domain": feature_projection.IMAGES_PER_DOMAIN,
        "proposals_per_image": feature_projection.PROPOSALS_PER_IMAGE,
    }
    return environment.get_template("report.html", globals=constants)
