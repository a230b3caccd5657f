"""Resolving --time-budget into a step count, by timing training steps on this machine."""

import bisect
import gc
import itertools
import logging
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import msgspec
import torch

from daod.dataloading.sampler import iterate_batches
from daod.engine.loop import PhaseSamplers
from daod.engine.trainer import Trainer
from daod.pipelines.config import TrainConfig
from daod.pipelines.pipeline import Recipe, RunContext
from daod.pipelines.samplers import build_phase_samplers
from daod.pipelines.schedule import Cost, estimate_step_seconds
from daod.pipelines.training import add_style_domain, build_method
from daod.runtime import distributed
from daod.runtime.device import report_memory_errors
from daod.utils.errors import UserError

MIN_STEPS, MAX_STEPS = 10, 10_000_000
_PLANNED_FRACTION = 0.95  # of the budget. The rest is for checkpoints and for loading models.
# Each model is timed for this fraction of the budget, within the range.
_PROBE_FRACTION, _PROBE_SECONDS_RANGE = 0.02, (1.0, 20.0)
_PROBE_SCHEDULE_STEPS = 1000
_MIN_PROBE_STEPS = 3  # in each phase

logger = logging.getLogger(__name__)


def check_time_budget(minutes: object) -> None:
    """Raise `UserError` unless `minutes` is a positive, finite number."""
    if isinstance(minutes, bool) or not (
        isinstance(minutes, int | float) and 0 < minutes < math.inf
    ):
        raise UserError(f"--time-budget is {minutes!r}, but must be a positive number of minutes.")


def apply_time_budget(
    recipe: Recipe, context: RunContext, minutes: float, start_time: float
) -> RunContext:
    """Return `context` with the most steps for which all stages fit. Every rank calls this.

    Args:
        start_time: the `time.monotonic()` at which the budget started.

    Raises:
        UserError: `MIN_STEPS` steps do not fit, or the cost of a stage is unknown.
    """
    calibration = context.calibration
    costs = distributed.run_on_main_process(lambda: _list_costs(recipe, context, MIN_STEPS))
    configs = {(x.config.method, x.config.model): x.config for x in costs if x.config}
    min_timeout, max_timeout = _PROBE_SECONDS_RANGE
    timeout = min(max(_PROBE_FRACTION * 60 * minutes, min_timeout), max_timeout)
    logger.info("Timing training steps for --time-budget")
    for config in configs.values():
        seconds = measure_step_seconds(replace(context, config=config), timeout)
        calibration.add_measurement(config, seconds, estimate_step_seconds(config, context.domains))
        gc.collect()  # a trainer and its module reference each other

    def solve_steps() -> int:
        elapsed = time.monotonic() - start_time

        def estimate_minutes(steps: int) -> float:
            seconds = calibration.estimate_seconds(_list_costs(recipe, context, steps))
            return (elapsed + seconds / _PLANNED_FRACTION) / 60

        if (min_minutes := estimate_minutes(MIN_STEPS)) > minutes:
            hint = "a smaller --model or --size"
            if context.config.method == "teacher":
                hint += ", fewer teachers with --teacher, or --method source"
            raise UserError(
                f"--time-budget {minutes:g} is below the {math.ceil(10 * min_minutes) / 10:g} "
                f"minutes that this run needs on this machine with only {MIN_STEPS} steps. "
                f"Increase it, or use {hint}."
            )
        candidates = range(MIN_STEPS, MAX_STEPS + 1)
        return candidates[bisect.bisect_right(candidates, minutes, key=estimate_minutes) - 1]

    steps = distributed.run_on_main_process(solve_steps)
    logger.info("--time-budget %g allows %d steps", minutes, steps)
    return _replace_steps(context, steps)


def measure_step_seconds(context: RunContext, timeout: float) -> float:
    """Return the mean time of a step over the phases of a run, on a model with random weights.

    Args:
        timeout: the seconds after which no further step starts, beyond `_MIN_PROBE_STEPS`.
    """
    config = _build_probe_config(context.config)
    datasets = dict.fromkeys(config.list_domains(), context.domains.size_reference)
    samplers = build_phase_samplers(config, datasets | add_style_domain(context.datasets))
    boundaries = sorted({*samplers, config.steps})
    phases = list(itertools.starmap(range, itertools.pairwise(boundaries)))
    with (
        torch.random.fork_rng(devices=[context.device] if context.device.type == "cuda" else []),
        report_memory_errors("Lower --batch or --size, or add --accumulate."),
    ):
        method = build_method(config, context.domains.classes)
        if context.config.weights != "random":  # which freezes layers
            method.detector.mark_backbone_pretrained()
        method.to(context.device)
        trainer = Trainer(module=method, config=config, precision=context.precision)
        seconds = []
        for steps in phases:
            durations = list(_time_steps(trainer, samplers, steps, timeout / len(phases)))
            seconds.append(statistics.fmean(durations[len(durations) // 2 :]))  # after the warm-up
    return statistics.fmean(seconds, weights=[len(steps) for steps in phases])


def _build_probe_config(config: TrainConfig) -> TrainConfig:
    """Return `config` with no weights file to resolve, and no cache of features."""
    options = config.adapt
    if hasattr(options, "reuse_count"):
        options = msgspec.structs.replace(options, reuse_count=1)
    return msgspec.structs.replace(
        config, steps=_PROBE_SCHEDULE_STEPS, weights="random", adapt=options
    )


def _time_steps(
    trainer: Trainer, samplers: PhaseSamplers, steps: range, timeout: float
) -> Iterator[float]:
    """Yield the seconds of each step with its data loading. All ranks stop at the same step."""
    start = previous = time.monotonic()
    with closing(iterate_batches(samplers, trainer.config.batch, steps)) as loader:
        for step, (batch, _) in zip(steps, loader, strict=True):
            trainer.step(step, batch.to(trainer.device))["grad_norm"].item()  # synchronizes
            (has_timed_out,) = distributed.all_reduce_max(time.monotonic() - start > timeout)
            now = time.monotonic()
            yield now - previous
            previous = now
            if has_timed_out and step - steps.start + 1 >= _MIN_PROBE_STEPS:
                return


def _replace_steps(context: RunContext, steps: int) -> RunContext:
    return replace(context, config=msgspec.structs.replace(context.config, steps=steps))


def _list_costs(recipe: Recipe, context: RunContext, steps: int) -> list[Cost]:
    """Return the costs of all stages of a run of `steps` steps."""
    context, costs = _replace_steps(context, steps), []
    for stage in recipe(context.config):
        stage_costs = stage.estimate_cost(context)
        if stage_costs is None:
            raise UserError(
                f'--time-budget cannot include the stage "{stage.describe(context)}". Train the '
                "image translators first with `daod shift`, or pass --steps instead."
            )
        costs += stage_costs
    return costs
