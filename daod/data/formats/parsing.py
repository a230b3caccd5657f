"""Parsing numeric fields of label files."""

import math
from collections.abc import Iterable

from daod.utils.errors import UserError


def parse_numbers(fields: Iterable[str | None]) -> list[float]:
    """Parse finite numbers from text, or raise `UserError`."""
    values = []
    for field in fields:
        try:
            value = float(field or "")
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            hint = ". Write decimals with a point" if "," in (field or "") else ""
            raise UserError(f"{(field or '')[:40]!r} is not a number{hint}")
        values.append(value)
    return values


def parse_optional_number(value: object) -> float | None:
    """Return a finite number from a JSON value or text, or None if that is null or blank."""
    text = "" if value is None else str(value).strip()
    return parse_numbers([text])[0] if text else None
