"""Logging a run's losses, and stopping a run whose steps stay non-finite."""

import json
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.file_io import report_write_errors, write_atomically, write_text

MAX_CONSECUTIVE_NONFINITE_STEPS = 20  # enough for the fp16 loss scale to converge


class MetricsLogger:
    """Writes metrics as JSON lines and TensorBoard events. Only `flush` waits for the device.

    Args:
        start_step: the step that training resumes from. Records of later steps are removed.
    """

    def __init__(self, *, file: Path, tensorboard_directory: Path, start_step: int) -> None:
        self.file = file
        self.events_file = tensorboard_directory / "events.out.tfevents.daod"
        self._pending_steps: list[tuple[Mapping[str, Tensor], Sequence[Path]]] = []
        self._nonfinite_step_count = 0  # consecutive
        distributed.run_on_main_process(lambda: self._truncate_logs(start_step))

    def add_step(self, metrics: Mapping[str, Tensor], image_paths: Sequence[Path]) -> None:
        self._pending_steps.append((metrics, image_paths))

    def flush(
        self,
        step_count: int,
        learning_rate: float,
        extra_metrics: Mapping[str, float],
        *,
        is_last: bool = False,
    ) -> dict[str, float]:
        """Log and return `extra_metrics` and the means of the finite steps since the last flush.

        Raises:
            UserError: too many consecutive steps, or all of a run's steps, were not finite.
        """
        steps, self._pending_steps = self._pending_steps, []
        rows = torch.stack([torch.stack(list(metrics.values())) for metrics, _ in steps]).tolist()
        finite_steps = []
        for row, (metrics, image_paths) in zip(rows, steps, strict=True):
            values = dict(zip(metrics, row, strict=True))
            nonfinite_names = [name for name, value in values.items() if not math.isfinite(value)]
            if not nonfinite_names:
                self._nonfinite_step_count = 0
                finite_steps.append(values)
                continue
            self._nonfinite_step_count += 1
            has_no_finite_step = is_last and self._nonfinite_step_count == step_count
            if has_no_finite_step or self._nonfinite_step_count >= MAX_CONSECUTIVE_NONFINITE_STEPS:
                raise self._build_nonfinite_error(step_count, nonfinite_names, image_paths)
        names = finite_steps[0] if finite_steps else {}
        means = {name: statistics.fmean(step[name] for step in finite_steps) for name in names}
        means |= extra_metrics
        skipped_count = len(steps) - len(finite_steps)
        record = {"step": step_count, "lr": learning_rate, "skipped": skipped_count, **means}
        if distributed.get_rank() == 0:
            with report_write_errors(self.file), self.file.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
            with report_write_errors(self.events_file), self.events_file.open("ab") as events:
                _write_event(events, record)
        return means

    def _truncate_logs(self, step_count: int) -> None:
        """Rewrite both logs with the complete records of the first `step_count` steps."""
        lines = self.file.read_text(encoding="utf-8").splitlines() if self.file.exists() else []
        records = [json.loads(line) for line in lines if line.endswith("}")]
        records = [record for record in records if record["step"] <= step_count]
        write_text(self.file, "".join(json.dumps(record) + "\n" for record in records))
        with write_atomically(self.events_file) as path, path.open("wb") as events:
            for record in records:
                _write_event(events, record)

    def _build_nonfinite_error(
        self, step_count: int, names: Sequence[str], image_paths: Sequence[Path]
    ) -> UserError:
        paths_by_rank = distributed.all_gather_object(image_paths)
        all_paths = ", ".join(str(path) for paths in paths_by_rank for path in paths)
        return UserError(
            f"Training stopped by step {step_count}: {self._nonfinite_step_count} consecutive "
            f"steps were not finite in {', '.join(names)}, the last on {all_paths}. They did not "
            "update the weights. Lower the learning rate (--set optimizer.lr=...), or try "
            "--precision fp32."
        )


def _write_event(file: BinaryIO, record: Mapping[str, Any]) -> None:
    """Write `record` as a TensorBoard event. `SummaryWriter`'s thread would hide a write error."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    values = [{"tag": tag, "simple_value": value} for tag, value in record.items() if tag != "step"]
    event = Event(wall_time=time.time(), step=record["step"], summary={"value": values})
    RecordWriter(file).write(event.SerializeToString())
