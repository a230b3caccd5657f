"""Line charts in normalized coordinates, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from daod.pipelines.checkpoint_selection import TEACHER_STEP
from daod.reporting.deployment import count_at_threshold
from daod.reporting.detector_results import DetectorResults

MAX_LINE_POINTS = 120
MAX_CLASS_CHARTS = 11
_NON_LOSS_METRICS = {"lr", "skipped", "grad_norm", "label_free"}


class Chart(NamedTuple):
    title: str
    lines: dict[DetectorResults, np.ndarray]  # [N, 2] in [0, 1]
    x_ticks: dict[str, float]  # positions in [0, 1], by tick label
    y_ticks: dict[str, float]
    markers: dict[DetectorResults, np.ndarray]  # [2] a point to circle


def build_precision_recall_charts(all_results: Sequence[DetectorResults]) -> list[Chart]:
    """Return charts of the mean over classes, if there are several, and of the most frequent."""
    recalls = np.arange(101.0)
    class_lines: dict[str, dict[DetectorResults, np.ndarray]] = {}
    mean_lines, object_counts = {}, {}
    for results in all_results:
        if not results.evaluation:
            continue
        rankings = results.evaluation.rankings
        for name, ranking in rankings.items():
            precisions = 100 * ranking.interpolate_precision(100)
            class_lines.setdefault(name, {})[results] = np.c_[recalls, precisions]
            object_counts[name] = len(ranking.gt_image_indices)
        mean_lines[results] = np.mean([class_lines[name][results] for name in rankings], axis=0)
    names = sorted(object_counts, key=lambda name: -object_counts[name])[:MAX_CLASS_CHARTS]
    charts = [_build_chart(name, class_lines[name], y_max=100) for name in names]
    if len(class_lines) > 1:
        charts.insert(0, _build_chart("Mean of all classes", mean_lines, y_max=100))
    return charts


def build_threshold_charts(all_results: Sequence[DetectorResults]) -> list[Chart]:
    """Return the charts of precision and of recall by score threshold, over all classes."""
    thresholds = np.linspace(0, 1, 101).tolist()
    lines: dict[str, dict[DetectorResults, list[tuple[float, float]]]] = {}
    for results in all_results:
        if not results.evaluation:
            continue
        for threshold in thresholds:
            counts = count_at_threshold(results.evaluation, threshold)
            for title, value in {"Precision": counts.precision, "Recall": counts.recall}.items():
                if value is not None:
                    line = lines.setdefault(title, {}).setdefault(results, [])
                    line.append((threshold, 100 * value))
    return [_build_chart(title, lines[title], x_max=1, y_max=100) for title in sorted(lines)]


def build_loss_charts(final_results: Sequence[DetectorResults]) -> list[Chart]:
    """Return one chart for each loss of the runs whose final models gave `final_results`."""
    lines_by_loss: dict[str, dict[DetectorResults, ArrayLike]] = {}
    for results in final_results:
        for name, points in results.model.run.curves.items():
            if name not in _NON_LOSS_METRICS:
                lines_by_loss.setdefault(name, {})[results] = points
    return [_build_chart(name, lines) for name, lines in lines_by_loss.items()]


def build_selection_chart(final_results: Sequence[DetectorResults]) -> Chart | None:
    """Return the chart of the selection metric by step, with each run's selected checkpoint."""
    lines: dict[DetectorResults, ArrayLike] = {}
    markers = {}
    for results in final_results:
        run = results.model.run
        if run.selection:
            points = {  # the initial model, step -1, is drawn at step 0
                candidate.step: (max(candidate.step, 0), candidate.score or 0)
                for candidate in run.selection.candidates
                if candidate.step != TEACHER_STEP
            }
            lines[results] = list(points.values())
            if run.selection.chosen in points:
                markers[results] = points[run.selection.chosen]
        elif "label_free" in run.curves:
            lines[results] = run.curves["label_free"]
    if not lines:
        return None
    names = dict.fromkeys(results.model.run.selection_metric for results in lines)
    return _build_chart(" or ".join(names).capitalize(), lines, y_max=100, markers=markers)


def _build_chart(
    title: str,
    lines: Mapping[DetectorResults, ArrayLike],
    *,
    x_max: float | None = None,
    y_max: float | None = None,
    markers: Mapping[DetectorResults, tuple[int, float]] | None = None,
) -> Chart:
    downsampled = {
        results: _downsample_line(np.asarray(line, float)) for results, line in lines.items()
    }
    points = np.concatenate(list(downsampled.values()))
    minimum = np.minimum(points.min(0), 0)
    maximum = np.array([x_max or points[:, 0].max(), y_max or points[:, 1].max()])
    extent = np.where(maximum > minimum, maximum - minimum, 1)
    return Chart(
        title,
        {results: (line - minimum) / extent for results, line in downsampled.items()},
        _compute_ticks(minimum[0], extent[0]),
        _compute_ticks(minimum[1], extent[1]),
        {results: (point - minimum) / extent for results, point in (markers or {}).items()},
    )


def _downsample_line(points: np.ndarray) -> np.ndarray:
    """Average `points` [N, 2] in bins to at most `MAX_LINE_POINTS`, keeping both endpoints."""
    if len(points) <= MAX_LINE_POINTS:
        return points
    bins = np.array_split(points[1:-1], MAX_LINE_POINTS - 2)
    return np.array([points[0], *(bin_points.mean(0) for bin_points in bins), points[-1]])


def _compute_ticks(minimum: float, extent: float) -> dict[str, float]:
    """Return the normalized positions of up to six round values on an axis, by label."""
    magnitude = 10.0 ** math.floor(math.log10(extent / 5))
    step = next(
        magnitude * factor for factor in (1, 2, 5, 10) if extent <= 5.5 * magnitude * factor
    )
    first, last = math.ceil(minimum / step), math.floor((minimum + extent) / step + 1e-9)
    ticks: dict[str, float] = {}
    for value in np.arange(first, last + 1) * step:
        label = f"{value / 1000:g}k" if step >= 1000 and value else f"{value:g}"
        ticks[label] = (value - minimum) / extent
    return ticks
