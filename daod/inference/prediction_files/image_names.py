"""Matching the image names in a predictions file to the paths of the target."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from daod.data import NO_MATCH, Dataset
from daod.data.files import count_common_prefix, get_stem
from daod.data.images import is_image
from daod.data.path_names import split_path
from daod.inference.prediction_files.table import build_no_common_image_error, is_in_other_split
from daod.utils.errors import UserError


def match_image_names(path: Path, names: Sequence[str], images: Dataset) -> np.ndarray:
    """Return for each of `names` the index of the image whose path ends in it, or `NO_MATCH`.

    A name is a path, a file name or a stem. If no name matches, the leading directories that all
    names share are removed one at a time, because the images may have moved since the prediction.

    Raises:
        UserError: if no name matches, or a match is ambiguous.
    """
    are_stems = not all(map(is_image, names))
    name_parts = [_split_name(name, are_stems) for name in names]
    image_parts = [_split_name(image_path, are_stems) for image_path in images.paths]
    for prefix_length in range(count_common_prefix([parts[:-1] for parts in name_parts]) + 1):
        name_index_by_parts: dict[tuple[str, ...], int] = {}
        for name_index, parts in enumerate(name_parts):
            if name_index_by_parts.setdefault(parts[prefix_length:], name_index) != name_index:
                raise UserError(f"{path} lists the image {names[name_index]} twice. Remove one.")
        image_indices = np.full(len(names), NO_MATCH)
        for image_index, parts in enumerate(image_parts):
            suffixes = (parts[start:] for start in range(len(parts)))  # longest first
            suffix = next(filter(name_index_by_parts.__contains__, suffixes), None)
            if suffix is None:
                continue
            name_index, image_path = name_index_by_parts[suffix], images.paths[image_index]
            if prefix_length and is_in_other_split(image_path, name_parts[name_index][-3:-1], path):
                continue
            if image_indices[name_index] != NO_MATCH:
                raise UserError(
                    f"{path}: the image {names[name_index]} matches both "
                    f"{images.paths[image_indices[name_index]]} and {image_path}. Write a relative "
                    "path that distinguishes them as its file_name."
                )
            image_indices[name_index] = image_index
        if (image_indices != NO_MATCH).any():
            return image_indices
    raise build_no_common_image_error(path, names[0], images)


def _split_name(name: str, as_stem: bool) -> tuple[str, ...]:
    """Return the normalized components of a POSIX or Windows path."""
    *directories, file_name = split_path(name) or [""]
    if as_stem:
        file_name = get_stem(file_name) if is_image(file_name) else file_name
        if file_name.isdecimal():  # Ultralytics converts a numeric stem to an integer
            file_name = file_name.lstrip("0")
    return (*directories, file_name)
