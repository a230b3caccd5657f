"""Detecting images that two datasets share (data leakage)."""

import functools
import hashlib
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from daod.data.dataset import Dataset


def find_shared_images(dataset: Dataset, other: Dataset) -> list[Path]:
    """Return the images of `dataset` that are in `other`, by path or identical content."""
    shared_paths = set(dataset.paths) & set(other.paths)
    paths_by_size, other_paths_by_size = _group_by_file_size(dataset), _group_by_file_size(other)
    digest = functools.cache(_hash_file)
    for size in paths_by_size.keys() & other_paths_by_size.keys():
        matches, other_paths = (
            [path for path in paths_by_size[size] if path not in shared_paths],
            other_paths_by_size[size],
        )
        for length in (4096, -1):  # most files of one size already differ near their start
            other_digests = {digest(path, length) for path in other_paths} if matches else set()
            matches = [path for path in matches if digest(path, length) in other_digests]
            match_digests = {digest(path, length) for path in matches}
            other_paths = [
                path for path in other_paths if matches and digest(path, length) in match_digests
            ]
        shared_paths.update(matches)
    return [Path(path) for path in dataset.paths if path in shared_paths]


def _group_by_file_size(dataset: Dataset) -> dict[int, list[str]]:
    groups = defaultdict(list)
    for path in dataset.paths:
        with suppress(OSError, ValueError):  # labels may be open without their images
            groups[os.stat(path).st_size].append(path)  # noqa: PTH116
    return groups


def _hash_file(path: str, length: int) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.sha256(file.read(length)).digest()
