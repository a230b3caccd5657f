"""`daod.analyze`: the papers' analyses of one run or several."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from daod.api.arguments import resolve_runs
from daod.data.discovery.opening import open_evaluation_dataset
from daod.evaluation.scoring import check_evaluable, get_dataset_name
from daod.pipelines.leakage import check_leakage
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.reporting.studies import STUDIES, Analyzer
from daod.reporting.tables import MetricTable, plot_metrics, print_metrics
from daod.utils.errors import build_unknown_name_error
from daod.utils.file_io import OUTPUT_ERROR_HINT, write_text
from daod.utils.progress import console_output, is_quiet
from daod.utils.settings import PathLike

logger = logging.getLogger(__name__)


def analyze(
    runs: PathLike | Sequence[PathLike] = (),
    data: PathLike | None = None,
    *,
    studies: Sequence[str] = tuple(STUDIES),
    sizes: Sequence[int] = (),
    metric: str | None = None,
    out: PathLike | None = None,
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    quiet: bool = False,
) -> dict[str, MetricTable]:
    """Analyze `runs`, by default the latest, on one dataset.

    Args:
        data: as for `daod.evaluate` on the first run.
        sizes: the shorter sides of the "scale" study; by default half to twice the run's size.
        out: the directory for the plots and figures.json; by default analysis/ in the first run.

    Returns:
        The metrics by study, run and metric name.
    """
    for name in studies:
        if name not in STUDIES:
            raise build_unknown_name_error("study", name, STUDIES)
    directories = [relocate_run(RunDirectory(path)) for path in resolve_runs(runs)]
    specs, root = directories[0].get_default_data([data] if data else [], data_root)
    dataset = open_evaluation_dataset(specs, root)
    with console_output(quiet=quiet):
        results: dict[str, MetricTable] = {name: {} for name in studies}
        conditions = [get_dataset_name(dataset)]
        for run in directories:
            run_conditions = check_leakage(run, dataset, data_root).conditions
            conditions += [f"{run.path.name}: {condition}" for condition in run_conditions]
            detector = load(run.path, device)
            run_dataset = dataset.with_classes(None, run.read_config().map)
            check_evaluable(run_dataset, detector.classes, metric)
            analyzer = Analyzer(detector=detector, dataset=run_dataset, metric=metric, sizes=sizes)
            for name in studies:
                results[name][str(run.path)] = STUDIES[name].compute_metrics(analyzer)

        out = Path(out or directories[0].path / "analysis")
        for name, metrics in results.items():
            title = "; ".join([STUDIES[name].title, *conditions])
            if not is_quiet():
                print_metrics(title, metrics)
            plot_metrics(
                title, metrics, out / f"{name}.png", is_line_chart=STUDIES[name].is_line_chart
            )
        write_text(out / "figures.json", json.dumps(results, indent=2) + "\n", OUTPUT_ERROR_HINT)
        logger.info("Plots and metrics: %s", out)
        return results
