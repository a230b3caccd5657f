"""The training loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

from daod.dataloading.sampler import DomainSampler, iterate_batches
from daod.engine.checkpoints import Checkpoints
from daod.engine.metrics_logger import MetricsLogger
from daod.engine.signals import raise_for_signal
from daod.engine.trainer import Trainer
from daod.runtime import distributed
from daod.runtime.device import report_memory_errors
from daod.utils.progress import track_progress

LOG_INTERVAL = 10  # in steps

PhaseSamplers = Mapping[int, Sequence[DomainSampler]]  # by the first step of each phase
StepCallback = Callable[[int], dict[str, float]]

logger = logging.getLogger(__name__)


def run_training_loop(
    trainer: Trainer,
    phase_samplers: PhaseSamplers,
    *,
    start_step: int,
    checkpoints: Checkpoints,
    metrics: MetricsLogger,
    stop_signals: Sequence[int] = (),
    after_step: StepCallback | None = None,
) -> None:
    """Train from `start_step` to the end, and leave the final weights in the trainer's module.

    Args:
        stop_signals: the list of `defer_stop_signals`. Once it has a signal, the loop saves a
            checkpoint and stops.
        after_step: takes the count of completed steps, and returns further metrics to log.
    """
    config = trainer.config
    steps = range(start_step, config.steps)
    get_batch_index = trainer.module.get_batch_index
    with (
        report_memory_errors("Lower --batch or --size, or add --accumulate."),
        track_progress("step", config.steps, done=start_step) as report_progress,
        closing(iterate_batches(phase_samplers, config.batch, steps, get_batch_index)) as loader,
    ):
        summary = ""
        for step, (batch, image_paths) in zip(steps, loader, strict=True):
            metrics.add_step(trainer.step(step, batch.to(trainer.device)), image_paths)
            step_count = step + 1
            extra_metrics = after_step(step_count) if after_step else {}
            is_last = step_count == config.steps
            stop_signal, is_checkpoint_due = distributed.all_reduce_max(
                max(stop_signals, default=0), checkpoints.is_due(step_count)
            )
            should_save = (stop_signal or is_checkpoint_due) and not is_last
            is_boundary = step == start_step or step_count in phase_samplers or is_last
            if should_save or is_boundary or extra_metrics or step_count % LOG_INTERVAL == 0:
                learning_rate = config.optimizer.get_learning_rate(step, config.steps)
                means = metrics.flush(step_count, learning_rate, extra_metrics, is_last=is_last)
                means.pop("grad_norm", None)
                summary = "  ".join(f"{name} {value:.3f}" for name, value in means.items())
            report_progress(step_count, summary)
            if should_save:
                distributed.run_on_main_process(partial(checkpoints.save, step_count))
                if stop_signal:
                    logger.warning(
                        "Saved step %d. To continue, repeat the command (train with --resume).",
                        step_count,
                    )
                    raise_for_signal(stop_signal)
    trainer.finalize_weights()
