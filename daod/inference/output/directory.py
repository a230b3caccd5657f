"""The output directory of a prediction: locking, staging and publication.

Results are built under `.predict/` and renamed into the directory once all are complete. The
state of that hidden directory says how far a prediction got:

    settings.json    started
    pending/         in progress, with the journal and the visualizations so far
    complete/        every result is written, and some are still to be moved
    summary.json     with neither of those directories: finished
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from daod.data.files import (
    PREDICTION_OUTPUT_NAMES,
    PREDICTION_SUMMARY_FILE,
    is_hidden_or_system_file,
)
from daod.inference.output.journal import Journal
from daod.utils.errors import UserError
from daod.utils.file_io import report_write_errors, write_text
from daod.utils.text import escape_unprintable

_WRITE_ERROR_HINT = "Free some space and add --resume, or choose another --out."
_MARKER_TEXT = "`daod predict` has not finished here. If it stopped, repeat it with --resume.\n"
_LABEL_NAMES = ("labels", "data.yaml", "annotations.json")  # published last, in this order
_FINGERPRINT_NAMES = ("model", "list of images")


class OutputDirectory:
    """The `--out` directory. Every method but `lock` needs the lock.

    Attributes:
        journal: the results so far.
        visualizations, video_detections, converted_images: staging directories that fill file by
            file.
        results: the staging directory whose content `publish` moves to `path`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state = path / ".predict"
        self._settings_file = self._state / "settings.json"
        self._summary_file = path / PREDICTION_SUMMARY_FILE
        self._pending = self._state / "pending"
        self._complete = self._state / "complete"
        self._marker_file = path / "INCOMPLETE.txt"
        self.journal = Journal(self._pending / "journal.jsonl")
        self.visualizations = self._pending / "results" / "pictures"
        self.video_detections = self._pending / "results" / "video_detections"
        self.converted_images = self._pending / "converted"
        self.results = self._pending / "results"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, exclude other processes, and report write errors as `UserError`."""
        with report_write_errors(self.path, _WRITE_ERROR_HINT):
            self._state.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self._state / "lock").acquire(blocking=False)
            except filelock.Timeout as error:
                raise UserError(
                    f"Another `daod predict` is writing to {self.path}. Wait for it, or choose "
                    "another --out."
                ) from error
            with lock:
                yield

    def prepare(self, settings: Mapping[str, Any], *, resume: bool) -> None:
        """Start a prediction with `settings`, or check that they are those of the stored one.

        Raises:
            UserError: if results would be overwritten or mixed.
        """
        existing = [name for name in PREDICTION_OUTPUT_NAMES if (self.path / name).exists()]
        is_interrupted = self._complete.exists() or any(
            not entry.error for entry in self.journal.read_entries()
        )
        has_labels = "labels" in existing or "annotations.json" in existing
        is_finished = has_labels and self._summary_file.exists()
        if is_interrupted and not resume:
            raise UserError(
                f"--out {self.path} contains an interrupted prediction. Add --resume, or choose "
                f"another directory. To start again, delete {self._state}."
            )
        if existing and not (resume and (is_finished or self._complete.exists())):
            raise UserError(
                f"--out {self.path} already has {existing[0]}. Choose another directory, or "
                "remove it."
            )
        if is_interrupted or is_finished:
            self._check_settings(settings)
        else:
            self.discard()
            write_text(self._settings_file, json.dumps(settings), _WRITE_ERROR_HINT)

    def start_pending(self) -> None:
        """Mark the directory as incomplete, and delete label files of an interrupted attempt."""
        self._marker_file.write_text(_MARKER_TEXT, encoding="utf-8")
        self.results.mkdir(parents=True, exist_ok=True)
        for path in self.results.iterdir():
            if path not in (self.visualizations, self.video_detections):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def commit(self, summary: Mapping[str, Any]) -> None:
        """Declare the content of `results` complete."""
        write_text(self._summary_file, json.dumps(summary), _WRITE_ERROR_HINT)
        self.results.rename(self._complete)

    def is_committed(self) -> bool:
        return self._summary_file.exists() and not self.results.exists()

    def publish(self) -> dict[str, Any]:
        """Move the committed results into the directory, and return the committed summary."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self._pending)
        if self._complete.exists():
            names = {path.name for path in self._complete.iterdir()}
            label_names = [name for name in _LABEL_NAMES if name in names]
            for name in [*sorted(names.difference(label_names)), *label_names]:
                # A hidden directory remains after a user deletes the visible results.
                if is_hidden_or_system_file(name):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                (self._complete / name).replace(self.path / name)
            self._marker_file.unlink(missing_ok=True)
            self._complete.rmdir()
        return self._read_json(self._summary_file)

    def discard(self) -> None:
        """Delete the staged results."""
        self._summary_file.unlink(missing_ok=True)
        self._marker_file.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self._pending)

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        stored = self._read_json(self._settings_file)
        changes = [
            f"the {name} differs"
            if name in _FINGERPRINT_NAMES
            else f"{name} was {stored.get(name)} and is now {value}"
            for name, value in settings.items()
            if stored.get(name) != value
        ]
        if changes:
            raise UserError(
                escape_unprintable(f"Cannot resume {self.path}: {'; '.join(changes)}. ")
                + "Undo that, or choose another --out."
            )

    def _read_json(self, file: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot resume {self.path}: {file} is corrupt ({error}). Choose another --out."
            ) from error
