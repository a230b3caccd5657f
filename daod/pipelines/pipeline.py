"""The stage interface, and the runner that takes a run from its config to its model."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch

from daod.data import Dataset
from daod.data.intensity import IntensityMapping
from daod.data.intensity_estimation import get_model_intensity
from daod.detector import Detector, SourceStatistics
from daod.detector.backbones.weights import WeightsSource
from daod.detector.serialization import save_detector
from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN, STYLE_DOMAIN, TARGET_DOMAIN
from daod.methods.translation import TRANSLATORS
from daod.pipelines.config import TrainConfig
from daod.pipelines.domains import Domains
from daod.pipelines.initialization import get_source_statistics, load_initial_detector
from daod.pipelines.pretrained import (
    WeightsFiles,
    check_backbone_weights,
    copy_pretrained,
    get_pretrained_copies,
    resolve_backbone_weights,
)
from daod.pipelines.remaining_time import RemainingTimeEstimator
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.schedule import Calibration, Cost
from daod.pipelines.shifts import open_shifted_directory
from daod.runtime import distributed
from daod.utils.progress import is_quiet, use_time_estimator

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What the stages of a run share.

    Attributes:
        overrides: the user's explicit settings for the top-level run, as nested tables.
        parent: the context of the run that this one is nested in.
        weights_files: the run's copies of pretrained weights. `run_pipeline` fills it.
        calibration: the measured speed of this machine.
    """

    config: TrainConfig
    domains: Domains
    run: RunDirectory
    device: torch.device
    precision: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    parent: "RunContext | None" = None
    weights_files: dict[WeightsSource, Path] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def root_run(self) -> RunDirectory:
        """The top-level run, which holds the --init model and the pretrained weights."""
        return self.parent.root_run if self.parent else self.run

    @cached_property
    def datasets(self) -> dict[str, Dataset]:
        """The user's datasets that the run depends on, by domain."""
        is_used = {
            SOURCE_DOMAIN: True,
            TARGET_DOMAIN: self.config.needs_target(),
            LABELLED_TARGET_DOMAIN: bool(self.config.tgt_labelled),
        }
        datasets = {name: data for name, data in self.domains.datasets.items() if is_used[name]}
        for domain in self.config.list_domains():
            if domain not in (*datasets, *TRANSLATORS, STYLE_DOMAIN):  # a --shifted directory
                datasets[domain] = open_shifted_directory(datasets[SOURCE_DOMAIN], Path(domain))
        return datasets

    @cached_property
    def intensity(self) -> tuple[IntensityMapping, ...]:
        """The mappings from high-bit-depth images to RGB that the run's model stores."""
        source, target = self.domains.size_reference, self.domains.datasets.get(TARGET_DOMAIN)
        if self.config.is_source_free and (initial := self.load_initial_detector()):
            source = replace(source, intensity=initial.intensity)
        return get_model_intensity(source, target)

    @cached_property
    def source_statistics(self) -> SourceStatistics:
        if self.config.is_source_free and (initial := self.load_initial_detector()):
            return get_source_statistics(initial, self.domains.classes)
        source = self.domains.datasets[SOURCE_DOMAIN]
        return SourceStatistics.from_dataset(source, *self.config.get_size_limits(SOURCE_DOMAIN))

    def load_initial_detector(self) -> Detector | None:
        """Load the --init model on the CPU, if there is one."""
        init = self.config.init
        return load_initial_detector(self.root_run.get_init_path(init)) if init else None


class Stage(Protocol):
    """A step of a recipe. Its inputs and outputs are files in the run directory."""

    def describe(self, context: RunContext) -> str:
        """Return what the stage does, for the plan and the progress messages."""
        return type(self).__name__

    def is_conditional(self) -> bool:
        """Return whether an earlier stage's result decides if this one runs."""
        return False

    def estimate_cost(self, context: RunContext) -> list[Cost] | None:
        """Return the stage's work in the worst case, or None if it is unknown.

        Only the main process calls this, possibly before the run directory exists.
        """
        return []

    def is_complete(self, context: RunContext) -> bool:
        """Return whether the outputs exist. Only the main process calls this."""

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        """Raise `UserError` for bad inputs, and return the pretrained weights that are needed.

        The main process calls this before any stage runs.
        """
        return {}

    def run_stage(self, context: RunContext) -> None:
        """Write the outputs, resuming any interrupted work. Every rank calls this."""


Recipe = Callable[[TrainConfig], Sequence[Stage]]


def run_pipeline(
    stages: Sequence[Stage], context: RunContext, *, on_start: Callable[[], None] = lambda: None
) -> None:
    """Start or resume a run, and run its incomplete stages. The last one writes its model.

    Args:
        on_start: called once the run directory exists.
    """
    run = context.run
    fingerprints = {
        domain: dataset.compute_fingerprint() for domain, dataset in context.datasets.items()
    }

    def check_run_directory() -> tuple[bool, bool]:
        run.check_available(resume=True)
        if run.started:
            run.check_resumable(context.config, fingerprints)
        return not run.started, run.finished

    is_new, is_finished = distributed.run_on_main_process(check_run_directory)
    if is_finished:
        logger.info("%s has already finished.", run.path)
        on_start()
        return
    weights_files = distributed.run_on_main_process(partial(_check_inputs, stages, context))
    with ExitStack() as stack:

        def start_run() -> None:
            stack.enter_context(run.lock())
            stack.enter_context(run.delete_on_early_error(is_new=is_new))
            initial = None if context.parent else context.load_initial_detector()
            run.start(
                context.config,
                classes=context.domains.classes,
                fingerprints=fingerprints,
                scored_on=context.domains.scored_on,
                overrides=None if context.parent else context.overrides,
                pretrained=weights_files,
            )
            copy_pretrained(weights_files, context.root_run)
            if initial:
                save_detector(initial, run.init_file)
            on_start()

        distributed.run_on_main_process(start_run)
        run.check_shared()
        # Another node may lack the main process's files, so every rank reads the run's copies.
        context.weights_files.update(get_pretrained_copies(weights_files, context.root_run))
        reporter = _StageReporter(stages, context)
        if reporter.is_enabled:
            reporter.print_plan()
            stack.enter_context(use_time_estimator(reporter.estimator.estimate_seconds))
        for index, stage in enumerate(stages):
            is_complete = distributed.run_on_main_process(partial(stage.is_complete, context))
            if reporter.is_enabled:
                reporter.report_stage(index, is_complete=is_complete)
            if not is_complete:
                stage.run_stage(context)
                if index < len(stages) - 1:
                    gc.collect()  # a trainer and its module reference each other
    logger.info("Saved %s", run.model_file)


class _StageReporter:
    """Prints the plan and each stage's number. A nested run is one stage of the top-level run."""

    def __init__(self, stages: Sequence[Stage], context: RunContext) -> None:
        self.stages, self.context = stages, context
        self.is_enabled = not (context.parent or is_quiet() or distributed.get_rank())
        self.estimator = RemainingTimeEstimator(context.calibration)
        self._planned_indices: list[int] = []

    def print_plan(self) -> None:
        self._planned_indices = self._list_incomplete_indices(0)
        if len(self.stages) == 1:
            return
        logger.info("Plan:")
        for index, stage in enumerate(self.stages):
            status = "" if index in self._planned_indices else " (complete)"
            logger.info("  %d. %s%s", index + 1, stage.describe(self.context), status)

    def report_stage(self, index: int, *, is_complete: bool) -> None:
        stages, context = self.stages, self.context
        if is_complete:
            if index in self._planned_indices:
                logger.info("Stage %d/%d: skipped", index + 1, len(stages))
            return
        if len(stages) > 1:
            logger.info("Stage %d/%d: %s", index + 1, len(stages), stages[index].describe(context))
        later_costs = [
            cost
            for later_index in self._list_incomplete_indices(index + 1)
            if not stages[later_index].is_conditional()
            for cost in stages[later_index].estimate_cost(context) or ()
        ]
        self.estimator.start_stage(stages[index].estimate_cost(context), later_costs)

    def _list_incomplete_indices(self, start: int) -> list[int]:
        indices = range(start, len(self.stages))
        return [index for index in indices if not self.stages[index].is_complete(self.context)]


def _check_inputs(stages: Sequence[Stage], context: RunContext) -> WeightsFiles:
    """Check the last stage first, as an error in the user's own model is the one to report."""
    weights_files: WeightsFiles = {}
    for stage in reversed(stages):
        if not stage.is_complete(context):
            weights_files = {**weights_files, **stage.check_inputs(context)}
    return weights_files


@dataclass(frozen=True, kw_only=True)
class NestedRunStage(Stage):
    """Trains another run in the subdirectory `name`.

    Attributes:
        description: what the log calls that run, by default `name`.
        weights_option: how the user gives that run's backbone weights, for error messages.
    """

    name: str
    config: TrainConfig
    recipe: Recipe
    description: str = ""
    weights_option: str = "--weights FILE"

    def get_config(self, context: RunContext) -> TrainConfig:
        """Return the config that the nested run starts with."""
        return self.config

    def describe(self, context: RunContext) -> str:
        config = self.get_config(context)
        description = self.description or self.name
        return f"Training the {description}, {config.model}, for {config.steps} steps"

    def estimate_cost(self, context: RunContext) -> list[Cost] | None:
        config = self.get_config(context)
        nested_context = replace(context, config=config, run=self.get_run(context), parent=context)
        stages = self.recipe(config)
        return [cost for stage in stages for cost in stage.estimate_cost(nested_context) or ()]

    def get_run(self, context: RunContext) -> RunDirectory:
        return RunDirectory(context.run.path / self.name)

    def is_complete(self, context: RunContext) -> bool:
        return self.get_run(context).finished

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        parent_config = context.config
        if (self.config.model, self.config.weights) == (parent_config.model, parent_config.weights):
            return {}  # the enclosing run resolves the same file
        files = resolve_backbone_weights(self.config, context.root_run, self.weights_option)
        check_backbone_weights(files)
        return files

    def run_stage(self, context: RunContext) -> None:
        run, config = self.get_run(context), self.get_config(context)
        if distributed.run_on_main_process(lambda: run.started):
            config = run.update_stored_config(config)  # another version may have derived it
        run_pipeline(self.recipe(config), replace(context, config=config, run=run, parent=context))
