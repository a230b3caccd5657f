"""Comparing class names between data datasets, detectors and options."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from daod.data.record import compute_class_key, normalize_class_name
from daod.utils.errors import UserError, build_unknown_name_error

NO_MATCH = -1

_WORD = re.compile(r"[^\W\d_]{3,}")


def fold_word_case(name: str) -> str:
    """Return a key that ignores the case of words, but not of symbols of one or two letters."""
    return _WORD.sub(lambda match: match[0].casefold(), normalize_class_name(name))


def match_class_names(names: Iterable[str], known_names: Iterable[str]) -> list[int]:
    """Find each of `names` in `known_names`.

    An exact match takes precedence. Letter case is ignored only for a name of which neither list
    has a second spelling: `Car` matches `car`, but of `K` and `k` only `k` matches `k`.

    Returns:
        For each name, its first index in `known_names`, or `NO_MATCH`.
    """
    spellings = list(map(normalize_class_name, names))
    exact_indices: dict[str, int] = {}
    for index, name in enumerate(known_names):
        exact_indices.setdefault(normalize_class_name(name), index)

    spelling_counts = Counter(map(str.casefold, set(spellings)))
    known_counts = Counter(map(str.casefold, exact_indices))
    folded_indices = {
        key: index
        for name, index in exact_indices.items()
        if spelling_counts[key := name.casefold()] == known_counts[key] == 1
    }
    return [
        exact_indices.get(name, folded_indices.get(name.casefold(), NO_MATCH)) for name in spellings
    ]


def merge_class_lists(class_lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return each class of several class lists once, in its first spelling."""
    class_lists = list(class_lists)
    case_sensitive_keys = {key for names in class_lists for key in find_case_variants(names)}
    spellings: dict[str, str] = {}
    for names in class_lists:
        for name in names:
            key = compute_class_key(name)
            spellings.setdefault(
                normalize_class_name(name) if key in case_sensitive_keys else key, name
            )
    return tuple(spellings.values())


def find_case_variants(names: Iterable[str]) -> dict[str, list[str]]:
    """Group by `compute_class_key` those of `names` that differ only in letter case."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(compute_class_key(name), []).append(name)
    return {key: group for key, group in groups.items() if len(group) > 1}


def check_classes(requested: Sequence[str] | None, known_names: Sequence[str]) -> None:
    """Raise `UserError` if a class of `--classes` is not among `known_names`."""
    requested = requested or ()
    for name, index in zip(requested, match_class_names(requested, known_names), strict=True):
        if index == NO_MATCH:
            raise UserError(f"--classes: {build_unknown_name_error('class', name, known_names)}")
