"""YOLO's lists of class names, such as `classes.txt`: one name a line."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from daod.data.files import read_lines
from daod.utils.errors import UserError

_MAX_BYTES = 4 << 20


def read_name_list(file: Path, label_files: Sequence[str]) -> dict[int, str]:
    """Return the class name of each id.

    Some tools give a blank line an id and others skip it. The ids in `label_files` decide.

    Raises:
        UserError: the ids fit both interpretations, and those give different names.
    """
    by_line = {number - 1: name for number, name in read_lines(file, _MAX_BYTES)}
    by_order = dict(enumerate(by_line.values()))
    if by_line == by_order:
        return by_order
    nearby_files = [path for path in label_files if path.startswith(f"{file.parent}{os.sep}")]
    used_ids = _collect_class_ids(nearby_files or label_files)
    if not used_ids <= by_line.keys():
        return by_order
    for class_id in sorted(used_ids):
        if used_ids <= by_order.keys() and by_line[class_id] != by_order[class_id]:
            blank_line = min(by_order.keys() - by_line.keys()) + 1
            raise UserError(
                f"{file}:{blank_line}: this line is blank, so the class id {class_id} could be "
                f"{by_line[class_id]!r} or {by_order[class_id]!r}. Write a name on the line if it "
                "has an id, or else delete it."
            )
    return by_line


def _collect_class_ids(label_files: Sequence[str]) -> set[int]:
    class_ids = set()
    for file in label_files:
        with suppress(UserError, ValueError, OverflowError):  # reported when the file is parsed
            for _, line in read_lines(file):
                class_ids.add(int(float(line.split()[0])))
    return class_ids
