"""Recognising the input models of a resumed run under new paths.

A run stores absolute paths, so the same command names other paths once its directory has moved.
"""

import filecmp
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from daod.pipelines.initialization import load_initial_detector
from daod.pipelines.pretrained import find_weights_copy
from daod.pipelines.resuming import flatten_settings
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.teacher_names import restore_teacher_names
from daod.utils.settings import merge_settings

_PATH_KEYS = ("init", "weights", "adapt.labeller_weights", "adapt.labeller")


def restore_moved_paths(overrides: Mapping[str, Any], run: RunDirectory) -> dict[str, Any]:
    """Return `overrides` with the path that the started `run` stored for each model that moved.

    The run finds its copies of the models under the stored paths.
    """
    requested, stored = flatten_settings(overrides), flatten_settings(run.read_settings())
    restored = dict(overrides)
    for key in _PATH_KEYS:
        if not (requested.get(key) and stored.get(key)):
            continue
        old_path, new_path = Path(stored[key]), Path(str(requested[key]))
        is_another_path = old_path.is_absolute() and old_path.resolve() != new_path.resolve()
        if is_another_path and _is_same_model(key, old_path, new_path, run):
            table, _, name = key.rpartition(".")
            setting = {name: stored[key]}
            restored = merge_settings(restored, {table: setting} if table else setting)
    if requested.get("adapt.teachers"):
        teachers = restore_teacher_names(
            requested["adapt.teachers"], stored.get("adapt.teachers", ())
        )
        restored = merge_settings(restored, {"adapt": {"teachers": teachers}})
    return restored


def _is_same_model(key: str, old_path: Path, new_path: Path, run: RunDirectory) -> bool:
    """Compare `new_path` with the run's copy by content, or else with a missing path by name."""
    if key == "init" and run.init_file.exists() and new_path.exists():
        old_state = load_initial_detector(str(run.init_file)).state_dict()
        new_state = load_initial_detector(str(new_path)).state_dict()
        return old_state.keys() == new_state.keys() and all(
            torch.equal(tensor, new_state[name]) for name, tensor in old_state.items()
        )
    weights_copy = find_weights_copy(str(old_path), run)
    if weights_copy and new_path.is_file():
        return filecmp.cmp(weights_copy, new_path, shallow=False)
    return not old_path.exists() and old_path.name in (new_path.name, new_path.resolve().name)
