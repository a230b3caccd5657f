"""Reading config files, and the provenance that a run's config.toml stores with its settings.

Two tables follow the resolved settings. [explicit] holds the user's explicit settings. [derived]
holds the defaults that were computed from other settings. When the file starts another run, these
are computed again, so they follow the new options. One that was edited in the file is kept.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from daod.pipelines.config import (
    TrainConfig,
    compute_default_max_size,
    parse_config,
    resolve_settings,
)
from daod.pipelines.resuming import flatten_settings
from daod.utils.errors import UserError

_DERIVABLE_KEYS = (
    *("max_size", "target_size", "ema", "weights", "optimizer.lr"),
    *("adapt.labeller", "adapt.teachers", "adapt.classifier", "adapt.labeller_steps"),
)
_PROVENANCE_TABLES = ("explicit", "derived")

Table = dict[str, Any]


def read_config_file(path: str | os.PathLike[str]) -> tuple[Table, Table]:
    """Return the settings in a TOML file, and any provenance tables."""
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Could not read the settings in {path} as TOML: {error}.") from error
    names = [name for name in _PROVENANCE_TABLES if isinstance(values.get(name), dict)]
    provenance = {name: values.pop(name) for name in names}
    return values, provenance


def build_provenance(config: TrainConfig, overrides: Mapping[str, Any]) -> Table:
    """Return the provenance tables of `config`, which was resolved from the user's `overrides`."""
    explicit = {k: v for k, v in flatten_settings(overrides).items() if v is not None}
    derived = {
        key: value
        for key, value in _get_derivable_values(config).items()
        if explicit.get(key, "auto") == "auto"
    }
    # A size that comes from the preset or from --init would not be derived again.
    size, _ = config.get_size_limits("src")
    for key, default in ("max_size", compute_default_max_size(size)), ("target_size", size):
        if derived.get(key) != default:
            derived.pop(key, None)
    return {"explicit": explicit, "derived": derived}


def read_config_overrides(path: str | os.PathLike[str], options: Mapping[str, Any]) -> Table:
    """Return the settings of a `--config` file, without those that must follow the `options`."""
    values, provenance = read_config_file(path)
    derived = provenance["derived"] if "derived" in provenance else _migrate_format_1(values)
    if derived is None:
        return values
    stored = flatten_settings(values)
    stale_keys = [
        key for key in _DERIVABLE_KEYS if key in stored and stored[key] == derived.get(key)
    ]
    if "size" in options or "target_size" in options:
        stale_keys.append("adapt.resize")
    explicit = provenance.get("explicit", {})
    for option, key in ("model", "adapt.choose_teacher"), ("steps", "adapt.rounds"):
        if option in options and key not in explicit:
            stale_keys.append(key)
    if options.get("method") not in (values.get("method"), None):
        stale_keys.append("adapt")
    return _remove_keys(values, stale_keys)


def _migrate_format_1(values: Table) -> Table | None:
    """Return the [derived] table for a run's file that lacks it, or None for a partial config.

    Such a file does not record what the user set, so a value that equals its default is derived.
    """
    try:
        weights = parse_config(values).weights
        base_values = _remove_keys(values, _DERIVABLE_KEYS)
        derived = _get_derivable_values(resolve_settings(base_values, gpu=False).with_input_size(0))
        # The default teacher follows from the stored weights, not from the default ones.
        options = resolve_settings(base_values | {"weights": weights}, gpu=False).adapt
    except UserError:
        return None
    return derived | {"adapt.labeller": msgspec.to_builtins(options).get("labeller")}


def _get_derivable_values(config: TrainConfig) -> Table:
    # JSON turns tuples into lists, as a config file does.
    values = flatten_settings(msgspec.json.decode(msgspec.json.encode(config.to_schema())))
    return {key: values[key] for key in _DERIVABLE_KEYS if key in values}


def _remove_keys(values: Table, dotted_keys: list[str] | tuple[str, ...]) -> Table:
    values = {k: dict(v) if isinstance(v, dict) else v for k, v in values.items()}
    for dotted_key in dotted_keys:
        table_name, _, key = dotted_key.rpartition(".")
        table = values.get(table_name) if table_name else values
        if isinstance(table, dict):
            table.pop(key, None)
    return values
