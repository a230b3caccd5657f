"""Selecting the splits to read."""

from daod.data.formats.layout import OTHER_SPLIT, UNSPLIT, DatasetLayout
from daod.data.path_names import normalize_split_name
from daod.utils.errors import UserError, build_unknown_name_error


def select_splits(
    layout: DatasetLayout, requested: str | None, role: str, name: str, *, is_target: bool
) -> list[str]:
    """Return the `requested` splits (`val`, `train+val`, `all`), or the default for `role`.

    A target is evaluated on its validation split, so that is never its default training split.
    """
    available = list(layout.splits)
    if requested == "all" or (requested is None and (role == "all" or available == [UNSPLIT])):
        return available
    if available == [UNSPLIT]:
        raise UserError(f"{name} has no splits, so there is no {requested!r}. Remove :{requested}.")

    def match_split(query: str) -> list[str]:
        known = [*available, *layout.missing_splits]
        matches = [split for split in known if split == query]
        matches = matches or [split for split in known if split.lower() == query.lower()]
        matches = matches or [
            split for split in known if normalize_split_name(split) == normalize_split_name(query)
        ]
        if query[-1:].isdigit():  # a year is never matched to another
            matches = [split for split in matches if split.lower() == query.lower()]
        if len(matches) > 1:
            raise UserError(
                f"{name} has {' and '.join(matches)}. Specify one, as in :{matches[-1]}."
            )
        if matches and matches[0] in layout.missing_splits:
            raise UserError(layout.missing_splits[matches[0]])
        return matches

    if requested is None:
        held_out = [
            split for split in available if is_target and normalize_split_name(split) == "val"
        ]
        remaining = [split for split in available if split not in held_out]
        matches = match_split(role)
        if role == "train":
            matches = (
                matches or ([] if held_out else match_split("trainval")) or match_split(OTHER_SPLIT)
            )
            matches = matches or (remaining if len(available) == 1 else [])
        if not matches:
            raise UserError(
                f"{name} has no {role} split, only {', '.join(available)}. "
                f"Specify the split, as in {name}:{(remaining or available)[-1]}, or :all."
            )
        return matches
    selected = []
    for query in [requested] if requested in available else requested.split("+"):
        if not (matches := match_split(query.strip())):
            raise UserError(
                f"{name}: {build_unknown_name_error('split', query, [*available, 'all'])}"
            )
        selected += matches
    return list(dict.fromkeys(selected))
