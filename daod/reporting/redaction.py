"""Removing absolute paths from the text of a page, which may be sent to other people."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from daod.data.files import make_absolute

_PATH_START = r"(?<![^\s(\[='\",;])"
_ANY_ABSOLUTE_PATH = re.compile(
    _PATH_START
    + r"(?:[A-Za-z]:)?[/\\]+(?:[^\s/\\,]+[/\\])*?((?:[^\s/\\,]+[/\\])?[^\s/\\,]+)(?=[\s,]|$)"
)


def build_path_redactor(
    run_paths: Iterable[Path], data_paths: Iterable[Path]
) -> Callable[[str], str]:
    """Return a function that shortens every absolute path in a text.

    A path becomes relative to the nearest directory that contains a run, or that is two levels
    above a dataset. Knowing those directories makes it exact for names with spaces. Any other
    path keeps its last two components.
    """
    directories = {parent for path in run_paths for parent in make_absolute(path).parents}
    directories |= {parent for path in data_paths for parent in make_absolute(path).parents[1:]}
    for directory in (Path.cwd(), make_absolute("~")):
        directories |= {directory, *directory.parents}
    prefixes = [str(path) + os.sep for path in directories if path != path.parent]
    alternatives = map(re.escape, sorted(prefixes, key=len, reverse=True))
    known_prefix = re.compile(f"{_PATH_START}(?:{'|'.join(alternatives)})")

    def redact_paths(text: str) -> str:
        return _ANY_ABSOLUTE_PATH.sub(r"\1", known_prefix.sub("", text))

    return redact_paths
