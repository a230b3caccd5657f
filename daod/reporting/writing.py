"""Evaluating runs and writing their HTML report."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from daod.data.discovery.spec import parse_spec
from daod.evaluation import METRICS, Scores
from daod.pipelines.relocation import get_data_paths
from daod.pipelines.run_directory import RunDirectory
from daod.reporting.comparison import get_reference_models
from daod.reporting.conclusion import build_conclusion
from daod.reporting.datasets import REPAIR_PREFIX, open_source, open_target
from daod.reporting.deployment import choose_main_results, describe_deployment
from daod.reporting.detector_results import DetectorResults, evaluate_model
from daod.reporting.overwriting import would_lose_content
from daod.reporting.redaction import build_path_redactor
from daod.reporting.rendering import render_page
from daod.reporting.runs import RunRecord, collect_models, read_runs
from daod.runtime.device import resolve_device
from daod.utils.errors import build_unknown_name_error
from daod.utils.file_io import OUTPUT_ERROR_HINT, write_text
from daod.utils.progress import console_output
from daod.utils.settings import PathLike


class ReportResult(NamedTuple):
    path: Path
    scores: dict[Path, Scores]  # of each newly evaluated run, by its directory as passed
    summary: list[str]  # lines for the console: the warnings, the conclusion and the path


def write_report(
    runs: Sequence[PathLike],
    data: PathLike | None = None,
    *,
    out: PathLike | None = None,
    src: PathLike | None = None,
    metric: str | None = None,
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    quiet: bool = False,
) -> ReportResult:
    """Write the page as `daod.report` does, but return the summary instead of printing it."""
    if metric and metric not in METRICS:
        raise build_unknown_name_error("metric", metric, METRICS)
    device = resolve_device(device)
    warnings: list[str] = []
    models = collect_models(read_runs(runs, warnings), warnings)
    final_models = [model for model in models if model.is_final]
    adapted_models = [model for model in final_models if model.role == "adapted"]
    main_run = (adapted_models or final_models)[0].run

    target, source = open_target(main_run, data, data_root, warnings), None
    if not (data or main_run.config.tgt or main_run.config.val):
        warnings.append(
            f"{main_run.name} has no target, so its source is used and the feature plot is "
            "omitted. Pass the target with --data."
        )
    elif target:
        source = open_source(main_run, src, data_root, warnings)
    all_results = []
    with console_output(quiet=quiet):
        for model in models:
            results = DetectorResults(model)
            if target:
                others = [other for other in models if model in get_reference_models(other, models)]
                results = evaluate_model(
                    model,
                    target,
                    source,
                    compared_with=others,
                    metric=metric,
                    device=device,
                    warnings=warnings,
                )
            all_results.append(results)
    warnings = list(dict.fromkeys(warnings))
    conclusion = build_conclusion(all_results)
    redact_paths = _build_redactor([model.run for model in models], [data, src, data_root])
    page = render_page(
        all_results, target, conclusion=conclusion, warnings=warnings, redact_paths=redact_paths
    )

    path = Path(out or main_run.directory.path)
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        path /= "report.html"
    is_partial = not all(warning.startswith(REPAIR_PREFIX) for warning in warnings)
    if is_partial and would_lose_content(path, page):
        warnings.append(f"{path} is kept, because it has content that this report lacks.")
        path = path.with_stem(f"{path.stem}-partial")
    write_text(path, page, OUTPUT_ERROR_HINT)

    scores = {
        results.model.run.directory.path: results.evaluation.scores
        for results in all_results
        if results.evaluation and results.model.is_final
    }
    summary = []
    for warning in warnings:
        summary += f"Warning: {warning}".replace("\n", "\n  ").split("\n")
    summary += [f"{conclusion.headline}.", *conclusion.details]
    summary += [*describe_deployment(choose_main_results(all_results)), f"Report: {path}"]
    return ReportResult(path, scores, summary)


def _build_redactor(
    runs: Sequence[RunRecord], arguments: Sequence[PathLike | None]
) -> Callable[[str], str]:
    """Return the path redactor for a page on `runs`, with the DATA strings `arguments`."""
    data_paths: list[Path] = []
    for run in runs:
        data_paths += filter(Path.is_absolute, [Path(run.config.init), Path(run.config.weights)])
        stored_config = RunDirectory(run.directory.path).read_config()  # without relocation
        data_paths += [*get_data_paths(run.config), *get_data_paths(stored_config)]
    for spec in (parse_spec(os.fspath(argument)) for argument in arguments if argument):
        data_paths += map(Path, [spec.base, *spec.options.values()])
    return build_path_redactor([run.directory.path for run in runs], data_paths)
