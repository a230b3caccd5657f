"""`daod.reproduce`: the tables of both papers, on their benchmarks or on custom datasets."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from daod.api.experiments import Column, load_experiments
from daod.api.train import train
from daod.data import Dataset
from daod.data.discovery.opening import open_evaluation_dataset
from daod.detector.limits import (
    DEFAULT_DETECTION_LIMIT,
    compute_detection_limit,
    get_max_object_count,
    set_max_detections,
)
from daod.evaluation.scoring import check_evaluable
from daod.methods import METHODS
from daod.pipelines.config import TrainConfig
from daod.pipelines.config_file import read_config_overrides
from daod.pipelines.config_resolution import finalize_config, resolve_config
from daod.pipelines.domains import Domains
from daod.pipelines.latest_run import RUNS_DIRECTORY
from daod.pipelines.leakage import check_leakage
from daod.pipelines.run_directory import RunDirectory, get_identifying_settings, load
from daod.reporting.studies import STUDIES, Analyzer
from daod.reporting.tables import MetricTable, plot_metrics, print_metrics
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.file_io import OUTPUT_ERROR_HINT, write_text
from daod.utils.progress import console_output, is_quiet
from daod.utils.settings import PathLike, merge_settings


def reproduce(
    tables: str | Sequence[str],
    *,
    rows: Sequence[str] = (),
    config: PathLike | None = None,
    out: PathLike = RUNS_DIRECTORY / "reproduce",
    quiet: bool = False,
    **settings: Any,
) -> dict[str, MetricTable]:
    """Train and evaluate `rows`, by default all, and return the metrics by table, row and column.

    `settings` are those of `daod.train`. With a `src` and a `tgt` the rows run on those datasets,
    and the default preset depends on the device; otherwise it is "paper". Runs are stored in `out`
    and shared between tables. A finished row is not retrained, and is shown even if not in `rows`.
    """
    settings = merge_settings(read_config_overrides(config, settings) if config else {}, settings)
    names = [tables] if isinstance(tables, str) else tables
    runners = [_TableRunner(name, rows, settings, Path(out)) for name in names]
    for runner in runners:  # before any training, which can take days
        runner.check_settings()
    with console_output(quiet=quiet):
        return {runner.name: runner.run_table() for runner in runners}


class _TableRunner:
    """Trains and evaluates the cells of one table with the user's settings."""

    def __init__(self, name: str, rows: Sequence[str], settings: dict[str, Any], out: Path) -> None:
        if name not in load_experiments().tables:
            raise build_unknown_name_error("table", name, load_experiments().tables)
        self.name, self.table, self.out = name, load_experiments().tables[name], out
        self.rows = rows or list(self.table.published)
        self.has_custom_data = bool(settings.get("src") or settings.get("tgt"))
        self.settings = settings if self.has_custom_data else {"preset": "paper", **settings}
        self.metric = None if self.has_custom_data else "voc07"
        self.columns = self.table.columns
        self.conditions: list[str] = []  # data leakage in the evaluation on custom datasets
        if self.has_custom_data:
            self.columns = tuple(dict.fromkeys(map(_generalize_column, self.columns)))

    def check_settings(self) -> None:
        for row in self.rows:
            if row not in self.table.published:
                raise build_unknown_name_error(f"row of {self.name}", row, self.table.published)
        adapt = self.settings.get("adapt", {})
        if not isinstance(adapt, dict):
            raise UserError("The setting adapt must be a table, as in adapt.reversal=0.1.")
        known_keys = sorted({key for row in self.table.published for key in _get_option_keys(row)})
        if unknown_keys := [key for key in adapt if key not in known_keys]:
            raise build_unknown_name_error(
                "setting", f"adapt.{unknown_keys[0]}", [f"adapt.{key}" for key in known_keys]
            )
        for column in self.columns:
            for row in self.table.published:
                resolve_config(self._build_cell_settings(row, column), None)
            _, domains, evaluation_dataset = _open_cell(self._build_cell_settings("source", column))
            check_evaluable(evaluation_dataset, domains.classes)

    def run_table(self) -> MetricTable:
        table, metrics = self.table, {}
        for row in table.published:
            cells = [self._evaluate_cell(row, column) for column in self.columns]
            if row_metrics := {key: value for cell in cells for key, value in cell.items()}:
                metrics[row] = row_metrics

        title = f"{self.name}: {table.title}. {STUDIES[table.study].title}"
        title = "; ".join([title, *dict.fromkeys(self.conditions)])
        is_line_chart = self.columns[0].scale is not None
        plot_metrics(title, metrics, self.out / f"{self.name}.png", is_line_chart=is_line_chart)
        write_text(
            self.out / f"{self.name}.json", json.dumps(metrics, indent=2) + "\n", OUTPUT_ERROR_HINT
        )
        if is_quiet():
            return metrics
        if self.has_custom_data or not any(table.published.values()):
            print_metrics(title, metrics)
        else:
            headings = [
                self._format_heading(column, name)
                for column in self.columns
                for name in column.metrics
            ]
            published = {
                row: dict(zip(headings, table.published[row], strict=True)) for row in metrics
            }
            print_metrics(f"{title}; published values in parentheses", metrics, published)
        return metrics

    def _build_cell_settings(self, row: str, column: Column) -> dict[str, Any]:
        """Return the settings of a cell's run. Those that define `row` override the user's."""
        user_adapt = self.settings.get("adapt", {})
        adapt = {key: value for key, value in user_adapt.items() if key in _get_option_keys(row)}
        return merge_settings(
            {"augment": "flip"},  # overrides the method's preset, so that rows are comparable
            load_experiments().pairs.get(column.pair, {}),
            self.table.paper_overrides if self.settings.get("preset") == "paper" else {},
            self.settings | {"adapt": adapt},
            load_experiments().rows[row],
        )

    def _evaluate_cell(self, row: str, column: Column) -> dict[str, float]:
        """Return a cell's metrics, or {} if its run is unfinished and `row` was not requested."""
        settings = self._build_cell_settings(row, column)
        config, domains, dataset = _open_cell(settings)
        size = config.get_size_limits("tgt")[0]
        if column.scale is not None:
            size = max(round(config.get_size_limits("src")[0] * column.scale), 32)
            if "tgt" in config.list_domains():  # otherwise all scales share one run
                settings["target_size"] = size
                config = msgspec.structs.replace(config, target_size=size)
        fingerprints = [domain.compute_fingerprint() for domain in domains.datasets.values()]
        identity = [get_identifying_settings(config), fingerprints]
        digest = hashlib.sha256(msgspec.json.encode(identity, order="sorted"))
        run = RunDirectory(self.out / f"{config.method}-{digest.hexdigest()[:10]}")
        if not run.finished:
            if row not in self.rows:
                return {}
            train(out=run.path, resume=True, report=False, **settings)

        cache_key = (
            f"{self.table.study}-{self.metric or 'default'}-{size}-{dataset.compute_fingerprint()}"
        )
        if self.has_custom_data:
            self.conditions += check_leakage(run, dataset).conditions
            limit = compute_detection_limit(get_max_object_count(dataset))
            if limit > DEFAULT_DETECTION_LIMIT:
                cache_key += f"-{limit}"
        cache_file = run.path / "figures" / f"{cache_key}.json"
        if not cache_file.exists():
            detector = load(run.path, config.device)
            detector.config = detector.config.with_size(size)
            if not self.has_custom_data:  # the papers use a fixed detection limit
                set_max_detections(detector, detector.config.get_detection_limit())
            analyzer = Analyzer(detector=detector, dataset=dataset, metric=self.metric)
            metrics = STUDIES[self.table.study].compute_metrics(analyzer)
            write_text(cache_file, json.dumps(metrics), OUTPUT_ERROR_HINT)
        measured = json.loads(cache_file.read_bytes())
        names = [name for name in column.metrics or measured if name in measured]
        return {self._format_heading(column, name): measured[name] for name in names}

    def _format_heading(self, column: Column, metric_name: str) -> str:
        if column.scale is not None:
            return f"{column.scale}x"
        return f"{column.pair} {metric_name}" if len(self.columns) > 1 else metric_name


def _get_option_keys(row: str) -> tuple[str, ...]:
    return METHODS[load_experiments().rows[row]["method"]].Options.__struct_encode_fields__


def _generalize_column(column: Column) -> Column:
    """Return `column` without the paper's datasets and class names."""
    is_per_class = "mAP" in column.metrics and len(column.metrics) > 1
    return Column(pair="", metrics=() if is_per_class else column.metrics, scale=column.scale)


def _open_cell(settings: dict[str, Any]) -> tuple[TrainConfig, Domains, Dataset]:
    """Return a cell's resolved config, its training data and its evaluation dataset."""
    config, domains = finalize_config(resolve_config(settings, None))
    evaluation_dataset = domains.val or open_evaluation_dataset(domains.scored_on, config.data_root)
    return config, domains, evaluation_dataset.with_classes(None, config.map)
