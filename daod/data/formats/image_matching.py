"""Matching labels to image files, also after directories were moved or renamed."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from daod.data.files import (
    count_common_prefix,
    get_file_name,
    get_parent_directory,
    get_stem,
    list_file_names,
    make_absolute,
    path_exists,
)
from daod.data.images import is_image
from daod.data.path_names import (
    compute_directory_key,
    find_split_word,
    is_image_directory,
    normalize_file_name,
    normalize_split_name,
    split_path,
)
from daod.utils.errors import UserError

_Matches = dict[int, str]  # image paths by the index of the listed name


def strip_image_suffix(name: str) -> str:
    """Return `name` without its extension if that is an image extension."""
    return get_stem(name) if is_image(name) else name


def locate_images(
    names: Sequence[str],
    *,
    bases: Iterable[Path],
    list_images: Callable[[], Iterable[str]],
    origin: str,
    split: str | None = None,
    key: Callable[[str], str] = normalize_file_name,
) -> list[str | None]:
    """Return the image path for each of `names`, or None if it is not found.

    Names with the same directory part are resolved together, so that a missing `train/1.jpg` is
    not matched to `val/1.jpg`.

    Args:
        bases: the directories from which the names are first tried as relative paths.
        list_images: returns the images to search if that fails.
        origin: the file that lists the names.
        split: the split that `origin` describes.
        key: normalizes a file name for comparison.
    """
    bases = list(bases)
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        directory, slash, file = name.replace("\\", "/").rpartition("/")
        groups[directory or slash][index] = file

    @functools.cache
    def index_images() -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in list_images():
            paths[key(get_file_name(path))].append(path)
        return paths

    def search_images(files: dict[int, str], matches: dict[str, _Matches]) -> None:
        """Add the images with a matching name in any directory. An exact name takes precedence."""
        paths_by_key = index_images()
        for index, file in files.items() if paths_by_key else ():
            spellings = (normalize_file_name(file), key(file), key(unquote(file)))
            for path in next(filter(None, map(paths_by_key.get, spellings)), ()):
                directory_matches = matches[get_parent_directory(path)]
                if get_file_name(path) == file or index not in directory_matches:
                    directory_matches[index] = path

    image_paths: dict[int, str] = {}
    for directory, files in groups.items():
        candidates = list(dict.fromkeys(str(make_absolute(base / directory)) for base in bases))
        matches: dict[str, _Matches] = defaultdict(dict)
        for candidate in candidates:
            existing_names = list_file_names(candidate)
            matches[candidate] = {
                index: f"{candidate}{os.sep}{file}"
                for index, file in files.items()
                if file in existing_names
            }
            if len(matches[candidate]) == len(files):
                matches = {candidate: matches[candidate]}
                break
        else:
            search_images(files, matches)
        image_paths |= _merge_matches(matches, directory, candidates, split, origin)
    return list(map(image_paths.get, range(len(names))))


def _merge_matches(
    matches: dict[str, _Matches],
    declared_directory: str,
    direct_directories: list[str],
    split: str | None,
    origin: str,
) -> _Matches:
    """Merge the matches of the best-ranked directory and of those that do not conflict with it.

    Args:
        matches: the images found in each directory.
        declared_directory: the directory part of the listed names.
        direct_directories: `declared_directory`, resolved from each base directory.
    """
    declared_parts = split_path(declared_directory)
    expected_splits = _find_split_names([*declared_parts, split or ""])

    def compute_rank(directory: str) -> tuple[int, ...]:
        parts = split_path(directory)
        return (
            _count_common_suffix(parts, declared_parts),
            bool(split) and normalize_split_name(split or "") in _find_split_names(parts[-3:]),
            directory in direct_directories,
            len(matches[directory]),
            count_common_prefix([parts, split_path(origin)]),
            any(map(is_image_directory, parts[-2:])),
        )

    ranks = {directory: compute_rank(directory) for directory in matches if matches[directory]}
    ranked = sorted(ranks, key=ranks.__getitem__, reverse=True)
    has_split_directory = _find_split_names(declared_parts[-2:]) or any(
        path_exists(directory) and expected_splits & _find_split_names(split_path(directory)[-1:])
        for directory in direct_directories
    )
    if has_split_directory:  # so the split is not a subset of another split's images
        ranked = [
            directory
            for directory in ranked
            if directory in direct_directories
            or not is_other_split_directory(directory, origin, expected_splits)
        ]

    selected: _Matches = {}
    for directory in ranked:
        repeated = next((index for index in matches[directory] if index in selected), None)
        if repeated is not None:
            other = get_parent_directory(selected[repeated])
            if ranks[directory] == ranks[other]:
                name = get_file_name(selected[repeated])
                raise UserError(
                    f"{origin}: {name} is in both {other} and {directory}. "
                    "Specify the directory by adding ,images=DIR to the DATA string."
                )
            continue
        # If the declared night/ exists, do not substitute its sibling day/.
        best = ranked[0]
        is_misnamed = ranks[best][0] and not ranks[directory][0]
        is_sibling = is_misnamed and get_parent_directory(directory) == get_parent_directory(best)
        if not is_sibling and not _is_conflicting_split(directory, best, expected_splits):
            selected |= matches[directory]
    return selected


def is_other_split_directory(directory: str, origin: str, expected_splits: set[str]) -> bool:
    """Return whether the part of `directory` not shared with `origin` names an unexpected split."""
    other_splits, _ = _find_distinct_splits(directory, origin)
    return bool(
        expected_splits and other_splits and not other_splits & {*expected_splits, "trainval"}
    )


def _is_conflicting_split(directory: str, best: str, expected_splits: set[str]) -> bool:
    """Return whether `best` belongs to an expected split and `directory` to a different one."""
    best_splits, other_splits = _find_distinct_splits(best, directory)
    return bool(best_splits & expected_splits and other_splits and not best_splits & other_splits)


def _find_distinct_splits(*paths: str) -> list[set[str]]:
    """Return the split names in each path after the common prefix of `paths`."""
    components = list(map(split_path, paths))
    prefix_length = count_common_prefix(components)
    return [_find_split_names(parts[prefix_length:]) for parts in components]


def _find_split_names(parts: Iterable[str]) -> set[str]:
    return {normalize_split_name(word) for word in map(find_split_word, parts) if word}


def match_label_files(images: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """Map each image to its label file, if it has one.

    That is `a.txt` or `a.jpg.txt` for `a.jpg`, in the same or a parallel directory (`labels/train`
    for `images/train`). A label directory with no parallel directory is matched by stem only.
    """
    # Directory trees of the same structure are parallel, whatever their root paths.
    image_tree, label_tree = _get_relative_directories(images), _get_relative_directories(labels)
    is_mirror = set(image_tree.values()) == set(label_tree.values())
    if not is_mirror:
        image_tree = {directory: compute_directory_key(directory) for directory in image_tree}
        label_tree = {directory: compute_directory_key(directory) for directory in label_tree}

    by_stem: dict[str, list[str]] = defaultdict(list)
    by_directory: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    for label in labels:
        by_stem[normalize_file_name(get_stem(label))].append(label)
        by_directory[
            label_tree[get_parent_directory(label)], normalize_file_name(get_stem(label))
        ].append(label)
    stems = {(get_parent_directory(image), get_stem(image)) for image in images}

    pairs = {}
    for image in images:
        directory, name, stem = get_parent_directory(image), get_file_name(image), get_stem(image)
        keys = [stem] if (directory, name) in stems else [name, stem]
        lookups = (
            by_directory.get((image_tree[directory], normalize_file_name(key))) for key in keys
        )
        if matches := next(filter(None, lookups), None):
            # Prefer an exact stem, then a label directory to the image's directory.
            pairs[image] = max(
                matches,
                key=lambda path: (get_stem(path) in keys, get_parent_directory(path) != directory),
            )

    paired_directories = set(map(get_parent_directory, pairs.values()))
    scored_pairs = [
        (
            _count_common_suffix(
                image_tree[get_parent_directory(image)], label_tree[get_parent_directory(label)]
            ),
            image,
            label,
        )
        for image in images
        if image not in pairs
        for label in by_stem.get(normalize_file_name(get_stem(image)), ())
        if get_parent_directory(label) not in paired_directories
    ]
    paired_similarity: dict[str, int] = {}  # for each paired image and label file
    for similarity, image, label in sorted(scored_pairs, reverse=True):
        earlier_similarities = [
            paired_similarity[file] for file in (image, label) if file in paired_similarity
        ]
        if not earlier_similarities:
            pairs[image] = label
            paired_similarity[image] = paired_similarity[label] = similarity
        elif max(earlier_similarities) == similarity:
            raise UserError(
                f"{label}: the image is ambiguous, because several are named "
                f"{get_stem(image)}. Use the same names for the label and image "
                "directories, or specify one of each with LABELS,images=DIR."
            )
    return pairs


def _get_relative_directories(files: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Map each directory of `files` to its path components after their common prefix."""
    components = {
        directory: split_path(directory) for directory in set(map(get_parent_directory, files))
    }
    prefix_length = count_common_prefix(list(components.values()))
    return {directory: tuple(parts[prefix_length:]) for directory, parts in components.items()}


def _count_common_suffix(a: Sequence[str], b: Sequence[str]) -> int:
    return count_common_prefix([a[::-1], b[::-1]])
