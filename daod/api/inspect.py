"""`daod.inspect`: the statistics of a dataset, and the comparison of two."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from daod.data import inspection, inspection_tables
from daod.data.contact_sheet import save_contact_sheet
from daod.utils.progress import console_output, is_quiet
from daod.utils.settings import PathLike


def inspect(
    data: PathLike,
    target: PathLike | None = None,
    *,
    sheet: PathLike | None = None,
    classes: Sequence[str] | None = None,
    map: Mapping[str, str] | None = None,
    data_root: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Validate `data`, and return its statistics as `daod inspect --json` prints them.

    Args:
        target: a second dataset, which adds the keys "target" and "comparison".
        sheet: a .jpg or .png file to draw labelled samples into.
        classes: keep only these classes, by their names after `map`.
        quiet: print no tables.
    """
    datasets = inspection.open_for_inspection(
        [os.fspath(spec) for spec in (data, target) if spec is not None],
        data_root=Path(data_root) if data_root else None,
        classes=[classes] if isinstance(classes, str) else classes,
        mapping=map,
    )
    descriptions = [inspection.describe_dataset(inspected) for inspected in datasets]
    comparison = inspection.compare_datasets(*datasets) if len(datasets) == 2 else None
    if sheet:
        save_contact_sheet([inspected.dataset for inspected in datasets], Path(sheet))

    with console_output(quiet=quiet):
        if not is_quiet():
            for description in descriptions:
                inspection_tables.print_description(description)
            if comparison:
                inspection_tables.print_comparison(comparison)
    if not comparison:
        return descriptions[0]
    return descriptions[0] | {"target": descriptions[1], "comparison": comparison}
