"""The training loop, with its checkpoints and metrics in a run directory."""

from collections.abc import Callable

from daod.engine.checkpoints import Checkpoints
from daod.engine.loop import PhaseSamplers, StepCallback, run_training_loop
from daod.engine.metrics_logger import MetricsLogger
from daod.engine.signals import defer_stop_signals
from daod.engine.trainer import Trainer
from daod.pipelines.run_directory import RunDirectory
from daod.runtime import distributed
from daod.utils.errors import UserError


def train_in_directory(
    trainer: Trainer,
    phase_samplers: PhaseSamplers,
    run: RunDirectory,
    *,
    save_model: Callable[[], None],
    after_step: StepCallback | None = None,
) -> None:
    """Train from the last checkpoint in `run`, call `save_model`, and delete the checkpoints."""
    checkpoints = Checkpoints(
        directory=run.checkpoints,
        state=trainer.state_dict(),
        interval=trainer.config.checkpoint_every,
    )
    start_step = checkpoints.restore()
    if len(set(distributed.all_gather_object(start_step))) > 1:
        raise UserError(f"The ranks read different checkpoints from {run.path}. Restart them.")
    metrics = MetricsLogger(
        file=run.metrics_file, tensorboard_directory=run.tensorboard, start_step=start_step
    )
    with defer_stop_signals() as stop_signals:
        run_training_loop(
            trainer,
            phase_samplers,
            start_step=start_step,
            checkpoints=checkpoints,
            metrics=metrics,
            stop_signals=stop_signals,
            after_step=after_step,
        )
        save_model()
        distributed.run_on_main_process(checkpoints.delete_all)
