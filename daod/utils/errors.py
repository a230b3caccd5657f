"""The exception for errors that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An error in the user's files or options. The message names the file or option and the fix."""


def build_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not in `choices`, suggesting the closest match."""
    choices = list(choices)
    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choices_by_key, n=1)
    hint = f" Did you mean {choices_by_key[matches[0]]!r}?" if matches else ""
    listed_choices = ", ".join(choices) or "(none)"
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed_choices}.")
