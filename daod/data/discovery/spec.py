"""The DATA string: a benchmark's name or a path, then `:SPLIT` and any `,option=value`."""

import re
from dataclasses import dataclass
from pathlib import Path

from daod.data.files import make_absolute, path_exists
from daod.utils.errors import UserError

_LAST_OPTION = re.compile(r"(.+)[,:]\s*([A-Za-z_]+)=(.*)", re.DOTALL)
_SPLIT = re.compile(r"(.+):([^:/\\]+)", re.DOTALL)


@dataclass(frozen=True)
class DatasetSpec:
    base: str
    split: str | None
    options: dict[str, str]


def parse_spec(text: str) -> DatasetSpec:
    """Parse a DATA string by stripping options and the split until the rest is an existing path.

    A path may therefore contain colons, commas and equals signs. The split may precede or follow
    the options, so a caller can append one to any `Dataset.spec`.
    """
    if not text.strip():
        raise UserError("DATA is empty. Pass a benchmark's name or a path.")
    split: str | None = None
    options: dict[str, str] = {}
    while not path_exists(make_absolute(text)):
        option_match, split_match = _LAST_OPTION.fullmatch(text), _SPLIT.fullmatch(text)
        ends_in_split = split_match and split is None and "=" not in split_match[2]
        if option_match and not (ends_in_split and not path_exists(make_absolute(option_match[3]))):
            text, key, value = option_match.groups()
            if key in options:
                raise UserError(f"The option {key}= is given twice. Remove one.")
            options[key] = value
        elif split_match and ends_in_split:
            text, split = split_match[1], split_match[2].strip()
        else:
            break
    return DatasetSpec(text, split, dict(reversed(options.items())))


def format_spec(base: str | Path, options: dict[str, str]) -> str:
    return ",".join([str(base), *(f"{key}={value}" for key, value in options.items())])
