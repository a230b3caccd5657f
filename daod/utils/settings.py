"""The base class of config sections, and merging and parsing their values."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from daod.utils.errors import UserError, build_unknown_name_error

PathLike = str | os.PathLike[str]

_MAX_FLOAT = 1e30
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=_MAX_FLOAT)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=_MAX_FLOAT)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An immutable, validated config section, serializable as TOML or JSON."""


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested tables recursively. Later `layers` take precedence."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
                value = merge_settings(merged[key], value)
            merged[key] = value
    return merged


def check_keys(settings_type: type[Settings], values: Mapping[str, Any], table: str = "") -> None:
    """Raise a `UserError` for an unknown key at any depth. `table` is the keys' dotted prefix."""
    fields = {field.encode_name: field.type for field in msgspec.structs.fields(settings_type)}
    for key, value in values.items():
        if key == settings_type.__struct_config__.tag_field:
            continue
        if key not in fields:
            raise build_unknown_name_error(
                "setting", table + key, [table + name for name in fields]
            )
        field_type = fields[key]
        if isinstance(value, Mapping) and isinstance(field_type, msgspec.StructMeta):
            check_keys(field_type, value, f"{table}{key}.")  # type: ignore[arg-type]


def parse_settings[S: Settings](
    settings_type: type[S], values: Mapping[str, Any], table: str = ""
) -> S:
    """Validate `values` and convert them to `settings_type`. `table` is as in `check_keys`."""
    check_keys(settings_type, values, table)
    try:
        return msgspec.convert(values, settings_type)
    except msgspec.ValidationError as error:
        message, _, key_path = str(error).partition(" - at `$.")
        raise UserError(f"Invalid setting {table}{key_path.rstrip('`')}: {message}.") from error
