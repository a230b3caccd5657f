"""The input and output of a format's `find_layout`, and grouping files into splits."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from daod.data.files import get_parent_directory, get_suffix, walk_directory
from daod.data.formats.builder import DatasetBuilder
from daod.data.path_names import (
    filter_out_masks,
    find_split_word,
    is_split_name,
    normalize_split_name,
)

UNSPLIT = ""
"""The split name used for a dataset without splits."""
OTHER_SPLIT = "other"
"""The split name for files outside every split directory."""

SplitReader = Callable[[DatasetBuilder], None]


@dataclass(frozen=True)
class DatasetLocation:
    """The absolute path and the options of a DATA string, with cached file listings."""

    path: Path
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def image_root(self) -> Path:
        return Path(self.options.get("images", self.root))

    @cached_property
    def images(self) -> list[str]:
        """The image files under `image_root`, without segmentation masks."""
        return filter_out_masks(
            walk_directory(self.image_root) if "images" in self.options else self.all_files
        )

    def list_label_files(self, *suffixes: str) -> list[str]:
        """Return the files with these suffixes under `path`, or `path` itself if it is one."""
        if self.path.is_dir():
            return self.list_root_files(*suffixes)
        return [str(self.path)] if self.path.suffix.lower() in suffixes else []

    def list_root_files(self, *suffixes: str) -> list[str]:
        """Return the files with these suffixes under `root`."""
        return [path for path in self.all_files if path.lower().endswith(suffixes)]

    @cached_property
    def all_files(self) -> list[str]:
        return [path for path in walk_directory(self.root) if get_suffix(path)]


@dataclass(frozen=True)
class DatasetLayout:
    """The structure of a dataset that has been detected but not yet read.

    Attributes:
        splits: the reader of each split. A dataset without splits has only `UNSPLIT`.
        options: the format-specific options that the DATA string may have.
        missing_splits: the error message for each split that is declared but does not exist.
        label_file: one of the label files, if there is any.
        has_image_list: whether a file or a fixed directory structure defines the image list.
        allows_extra_images: whether the format's directories normally contain other images too.
    """

    splits: Mapping[str, SplitReader]
    options: tuple[str, ...] = ()
    missing_splits: Mapping[str, str] = field(default_factory=dict)
    label_file: str | None = None
    has_image_list: bool = False
    allows_extra_images: bool = False


def find_directory_split(
    directory: str, root: Path, *, match_substring: bool = False
) -> str | None:
    """Return the first component of `directory` under `root` that is a split name.

    Args:
        match_substring: if there is none, also accept a name that contains one, as `night_val`.
    """
    components = directory.removeprefix(str(root)).split(os.sep)[:4]  # noqa: PTH206
    words = filter(None, map(find_split_word, components if match_substring else ()))
    return next(filter(is_split_name, components), None) or next(words, None)


def group_paths_by_split(paths: Iterable[str], root: Path) -> dict[str, list[str]]:
    """Group files by their split directory.

    A single `train` or `test` among other directories is not a split: it may be a class name.
    Names such as `night_val` count only if they give two splits and exact names do not.
    """
    paths = list(paths)
    directories = set(map(get_parent_directory, paths))
    exact_names, substring_names = (
        {
            directory: find_directory_split(directory, root, match_substring=match_substring)
            for directory in directories
        }
        for match_substring in (False, True)
    )
    names = next(
        (
            candidate
            for candidate in (exact_names, substring_names)
            if len(set(candidate.values()) - {None}) > 1
        ),
        exact_names,
    )
    split_names = {name and normalize_split_name(name) for name in names.values()}
    if not split_names or (
        None in split_names and len(split_names) < 3 and "val" not in split_names
    ):
        return {UNSPLIT: paths}
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(names[get_parent_directory(path)] or OTHER_SPLIT, []).append(path)
    return groups
