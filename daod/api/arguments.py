"""Normalization of the arguments that several API functions share."""

import os
from collections.abc import Sequence

from daod.pipelines import latest_run
from daod.utils.settings import PathLike


def to_path_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    """Return one path or a sequence of paths as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def resolve_runs(runs: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    """Return `runs` as a list, or the latest run if there are none."""
    return to_path_list(() if runs is None else runs) or [latest_run.get_latest_run()]
