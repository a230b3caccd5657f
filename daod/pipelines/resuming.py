"""Comparing a run's stored settings with those of the command that resumes it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec

from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN
from daod.pipelines.config import DATA_KEYS, TrainConfig
from daod.utils.settings import Settings

# Settings that may differ on resume: the data is compared by content, and the machine not at all.
MUTABLE_KEYS = frozenset(
    {*DATA_KEYS.values(), "val", "data_root", "device", "precision", "checkpoint_every", "shifts"}
)

# The keys that are compared for a run whose manifest does not list its explicit settings. They
# have command-line options, and none is derived from the data.
OPTION_KEYS = (
    *("method", "model", "preset", "weights", "init", "steps", "batch", "seed", "augment"),
    *("accumulate", "classes", "map", "adapt.folders"),
)


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `values` as one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def list_explicit_keys(overrides: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the dotted keys of the user's `overrides` that must not change on resume."""
    return tuple(sorted(flatten_settings(overrides).keys() - MUTABLE_KEYS))


def describe_changes(
    stored: Settings, requested: Settings, keys: Collection[str] | None = None
) -> list[str]:
    """Describe each setting whose effective value differs between two configs.

    Args:
        stored: the run's config.
        requested: the config of the current command.
        keys: the dotted keys or tables to compare. None compares all that are not mutable.

    Returns:
        One "KEY was OLD and is now NEW" for each changed setting.
    """
    old_values, new_values = _get_effective_values(stored), _get_effective_values(requested)
    changes = []
    for domain in (SOURCE_DOMAIN, LABELLED_TARGET_DOMAIN):  # these may move, but not come or go
        had_data, has_data = (bool(getattr(x, DATA_KEYS[domain], ())) for x in (stored, requested))
        if had_data != has_data:
            changes.append(f"--{domain} was {'added' if has_data else 'removed'}")
    for key in old_values | new_values:
        if keys is not None and not any(f"{key}.".startswith(f"{name}.") for name in keys):
            continue
        old_value, new_value = old_values.get(key), new_values.get(key)
        if old_value != new_value:
            changes.append(f"{key} was {old_value} and is now {new_value}")
    return changes


def _get_effective_values(config: Settings) -> dict[str, Any]:
    """Return the immutable settings by dotted key, with defaults for those that `config` omits."""
    values = msgspec.to_builtins(config)
    if isinstance(config, TrainConfig):
        detector = values["detector"]
        del values["detector_overrides"]
        # The detector's sizes repeat the top-level settings.
        values["detector"] = {k: v for k, v in detector.items() if k not in ("size", "max_size")}
    flat = flatten_settings(json.loads(msgspec.json.encode(values)))
    if flat.get("init"):  # a symbolic link and its target are the same file
        flat["init"] = str(Path(flat["init"]).resolve())
    return {key: value for key, value in flat.items() if key not in MUTABLE_KEYS}
