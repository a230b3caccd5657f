"""Atomic file writes, and reporting write errors."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from daod.utils.errors import UserError

RESUME_ERROR_HINT = (
    "Free some space or fix the permissions, then repeat the command (train with --resume)."
)
OUTPUT_ERROR_HINT = "Choose another --out, or free some space."


@contextmanager
def report_write_errors(path: Path, hint: str = RESUME_ERROR_HINT) -> Iterator[None]:
    """Convert an I/O error into a `UserError` that names `path` and ends with `hint`."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Could not write {path}: {error}. {hint}") from error


@contextmanager
def write_atomically(
    path: Path, hint: str = RESUME_ERROR_HINT, *, concurrent: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    Args:
        path: the destination. Its directory is created.
        hint: the fix to suggest after an I/O error.
        concurrent: whether other processes may write `path` at the same time. The temporary name is
            then unique. Otherwise it is fixed, so that a retry overwrites what a crash left.

    Raises:
        UserError: on an I/O error.
    """
    suffix = f".{uuid.uuid4().hex}.partial" if concurrent else ".partial"
    temporary_path = path.with_name(path.name + suffix)
    with report_write_errors(path, hint):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, hint: str = RESUME_ERROR_HINT) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path, hint) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
