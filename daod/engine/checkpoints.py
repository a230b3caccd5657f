"""Saving and restoring the tensors of an unfinished run."""

import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from daod.runtime import distributed
from daod.runtime.tensor_io import read_tensors, write_tensors
from daod.utils.errors import UserError

_MAX_CHECKPOINT_COUNT = 2
_MIN_INTERVAL_SECONDS = 60  # between timed saves
_MAX_SAVE_TIME_FRACTION = 0.01

logger = logging.getLogger(__name__)


class Checkpoints:
    """Saves and restores `state`, whose tensors training updates in place.

    Args:
        interval: the number of steps between saves. At 0, saves take about 1% of the time.
    """

    def __init__(self, *, directory: Path, state: Mapping[str, Tensor], interval: int) -> None:
        self.directory, self.state, self.interval = directory, state, interval
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def is_due(self, step_count: int) -> bool:
        """Return whether to save after `step_count` steps. Only rank 0 times the saves."""
        if self.interval:
            return step_count % self.interval == 0
        return distributed.get_rank() == 0 and time.monotonic() >= self._next_save_time

    def save(self, step_count: int) -> None:
        """Save the state after `step_count` steps, and then delete old checkpoints."""
        start_time = time.monotonic()
        file = self.directory / f"step-{step_count:09d}.safetensors"
        write_tensors(file, self.state, {"step": step_count})
        # A file of a later step is one that `restore` found corrupt.
        valid_files = [path for path in self._list_files() if path <= file]
        for path in valid_files[_MAX_CHECKPOINT_COUNT:]:
            path.unlink()
        end_time = time.monotonic()
        interval_seconds = (end_time - start_time) / _MAX_SAVE_TIME_FRACTION
        self._next_save_time = end_time + max(_MIN_INTERVAL_SECONDS, interval_seconds)

    @torch.no_grad()
    def restore(self) -> int:
        """Load the newest readable checkpoint. Return its step count, or 0 if there is none."""
        for file in self._list_files():
            try:
                tensors, metadata = read_tensors(file)
            except UserError as error:
                logger.warning("%s This checkpoint is skipped.", error)
                continue
            for name, tensor in self.state.items():
                tensor.copy_(tensors[name])
            return int(metadata["step"])
        return 0

    def delete_all(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def _list_files(self) -> list[Path]:
        """Return the checkpoint files, newest first."""
        return sorted(self.directory.glob("step-*.safetensors"), reverse=True)
