"""The default run directory, and the record of the latest run."""

import contextlib
import hashlib
import os
from pathlib import Path

from daod.data.cache import get_cache_directory
from daod.utils.errors import UserError

RUNS_DIRECTORY = Path("runs")


def get_default_run_directory(method: str, *, resume: bool) -> Path:
    """Return runs/METHOD-N with the next N, or with the highest existing N if `resume`."""
    suffixes = (path.name.removeprefix(f"{method}-") for path in RUNS_DIRECTORY.glob(f"{method}-*"))
    last_number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    number = last_number if resume and last_number else last_number + 1
    return RUNS_DIRECTORY / f"{method}-{number}"


def record_latest_run(run: Path) -> None:
    """Record `run` as the latest that was started from the working directory."""
    with contextlib.suppress(OSError):  # a read-only cache must not stop training
        record_file = _get_record_file()
        record_file.parent.mkdir(parents=True, exist_ok=True)
        record_file.write_bytes(os.fsencode(run.resolve()))


def get_latest_run() -> Path:
    """Return the run last started from the working directory, or else the newest under runs/."""
    with contextlib.suppress(OSError):
        recorded_run = Path(os.fsdecode(_get_record_file().read_bytes()))
        if (recorded_run / "run.json").exists():
            return recorded_run
    if manifest_files := list(RUNS_DIRECTORY.glob("*/run.json")):
        return max(manifest_files, key=lambda path: path.stat().st_mtime).parent
    raise UserError("No run was trained from this directory. Name one: daod eval RUN.")


def _get_record_file() -> Path:
    digest = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]
    return get_cache_directory() / "latest" / digest
