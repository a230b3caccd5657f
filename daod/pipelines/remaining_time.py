"""The estimate of a run's remaining time, from its stages' costs and the speed of its steps."""

import time
from collections.abc import Sequence

from daod.pipelines.schedule import Calibration, Cost
from daod.utils.progress import TaskProgress


class RemainingTimeEstimator:
    """Only training steps calibrate the costs, since other stages may skip part of their work."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self.start_stage(None, [])

    def start_stage(self, costs: Sequence[Cost] | None, later_costs: Sequence[Cost]) -> None:
        """Set the current stage's `costs`, None if unknown, and those of all later stages."""
        self._costs, self._later_costs = costs, later_costs
        self._start_time = time.monotonic()
        self._last_progress: TaskProgress | None = None

    def estimate_seconds(self, progress: TaskProgress) -> float | None:
        """Return the seconds until the last stage ends, or None if they are not known yet."""
        if self._costs is None:
            return None
        calibration = self._calibration
        if progress.unit == "step":
            self._record_steps(progress, self._costs)
        if not calibration.has_measurements:
            return None
        if progress.unit == "step":
            seconds = calibration.estimate_seconds(_skip_steps(self._costs, progress.done))
        else:
            elapsed = time.monotonic() - self._start_time
            seconds = calibration.estimate_seconds(self._costs) - elapsed
            seconds = max(seconds, progress.remaining_seconds)
        return seconds + calibration.estimate_seconds(self._later_costs)

    def _record_steps(self, progress: TaskProgress, costs: Sequence[Cost]) -> None:
        """Calibrate with the steps since the last call. The first step's warm-up is omitted."""
        previous, self._last_progress = self._last_progress, progress
        config = next((cost.config for cost in costs if cost.is_training), None)
        if previous is None or config is None:
            return
        before, after = (
            sum(cost.quantity * cost.seconds for cost in _skip_steps(costs, step_count))
            for step_count in (previous.done, progress.done)
        )
        if before > after:
            seconds = progress.elapsed_seconds - previous.elapsed_seconds
            self._calibration.add_measurement(config, seconds, before - after)


def _skip_steps(costs: Sequence[Cost], step_count: float) -> list[Cost]:
    """Return `costs` without their first `step_count` training steps."""
    remaining = []
    for cost in costs:
        skipped_count = min(step_count, cost.quantity) if cost.is_training else 0
        step_count -= skipped_count
        remaining.append(cost._replace(quantity=cost.quantity - skipped_count))
    return remaining
