"""Shared logic of the formats that have one label file (an index file) per split."""

import os
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from pathlib import Path

from daod.data.files import get_file_name, get_parent_directory, get_stem, walk_directory
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.image_directory import add_unlabelled_images
from daod.data.formats.image_matching import is_other_split_directory, locate_images
from daod.data.formats.layout import (
    OTHER_SPLIT,
    UNSPLIT,
    DatasetLayout,
    DatasetLocation,
    SplitReader,
    find_directory_split,
    group_paths_by_split,
)
from daod.data.path_names import (
    filter_out_masks,
    find_split_word,
    is_label_directory,
    normalize_file_name,
    normalize_split_name,
)
from daod.utils.errors import UserError

_MAX_DEPTH = 5


def find_index_files(source: DatasetLocation, suffix: str) -> list[str]:
    """Return the possible index files: those near the root and not named after an image."""
    files = source.list_label_files(suffix)
    if not files or not source.path.is_dir():
        return files
    stems = set(map(get_stem, source.images))
    depth = str(source.root).count(os.sep) + _MAX_DEPTH
    return [file for file in files if file.count(os.sep) <= depth and get_stem(file) not in stems]


def build_index_layout(
    source: DatasetLocation,
    files: Sequence[str],
    read: Callable[[DatasetLocation, str, DatasetBuilder], None],
    *,
    options: tuple[str, ...] = (),
    filters: tuple[str, ...] = (),
    merge_sibling_files: bool = False,
) -> DatasetLayout:
    """Assign each index file to the split in its name or directory.

    A split directory without an index file becomes an unlabelled split.

    Args:
        read: reads one index file into the builder.
        options, filters: the format's options, and those that filter images by their labels.
        merge_sibling_files: whether files in one directory are shards of one split. Otherwise
            each is a separate split, named by its stem.
    """
    groups = _group_files_by_split(source, files, merge_sibling_files)

    def read_group(group: list[str], builder: DatasetBuilder) -> None:
        first_image = len(builder.paths)
        for file in group:
            with builder.collect_errors():
                read(source, file, builder)
        origins: dict[str, str] = {}
        paths, listing_files = builder.paths[first_image:], builder.origins[first_image:]
        for path, file in zip(paths, listing_files, strict=True):
            if origins.get(path, file) != file:
                raise UserError(
                    f"{origins[path]} and {file} both label {path}. Pass only one of them."
                )
            if path in origins and builder.read_labels:
                raise UserError(f"{file} lists {path} twice. Merge the two entries.")
            origins[path] = file

    def read_split(name: str, builder: DatasetBuilder) -> None:
        start = len(builder.cross_split_paths)
        read_group(groups[name], builder)
        if not (builder.read_labels and builder.cross_split_paths[start:]):
            return
        boxes_by_path = builder.get_rounded_boxes(set(builder.cross_split_paths[start:]))
        for other, group in groups.items():
            if _get_split_role(other) not in (_get_split_role(name), None):
                other_builder = DatasetBuilder(read_labels=True)
                other_builder.start_split(other)
                read_group(group, other_builder)
                for path, boxes in other_builder.get_rounded_boxes(boxes_by_path).items():
                    if boxes != boxes_by_path[path]:
                        raise UserError(
                            f"{groups[name][0]}: its images seem to be missing, as {group[0]} has "
                            f"other boxes on {path}. Specify their directory with ,images=DIR."
                        )

    splits: dict[str, SplitReader] = {name: partial(read_split, name) for name in groups}
    if UNSPLIT not in splits and not set(filters) & set(source.options):
        indexed_splits = {
            UNSPLIT,
            OTHER_SPLIT,
            *(normalize_split_name(find_split_word(name) or name) for name in splits),
        }
        for name, images in group_paths_by_split(source.images, source.image_root).items():
            if normalize_split_name(name) not in indexed_splits:
                splits[name] = partial(add_unlabelled_images, images)
    return DatasetLayout(
        splits,
        options + filters,
        label_file=files[0],
        has_image_list=True,
        allows_extra_images=bool(filters),
    )


def _group_files_by_split(
    source: DatasetLocation, files: Sequence[str], merge_sibling_files: bool
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for file in files:
        directory, stem = get_parent_directory(file), get_stem(file)
        split_name = (
            find_directory_split(directory, source.root)
            or find_split_word(stem)
            or find_directory_split(directory, source.root, match_substring=len(files) > 1)
            or (OTHER_SPLIT if merge_sibling_files else stem)
        )
        groups.setdefault(split_name, []).append(file)
    if not source.path.is_dir() or (len(groups) == 1 and not find_split_word(*groups)):
        groups = {UNSPLIT: list(files)}
    for name, group in list(groups.items()):
        has_siblings = len(group) > 1 and len(set(map(get_parent_directory, group))) == 1
        if has_siblings and not merge_sibling_files:
            del groups[name]
            groups |= {get_stem(file): [file] for file in group}
    return groups


def _get_split_role(name: str) -> str | None:
    return normalize_split_name(split_name) if (split_name := find_split_word(name)) else None


def add_images(
    builder: DatasetBuilder,
    source: DatasetLocation,
    file: str,
    names: Sequence[str],
    *,
    image_directories: Sequence[str],
    ids: Sequence[int | str | None] | None = None,
    split: str | None = None,
    key: Callable[[str], str] = normalize_file_name,
    selected_paths: Container[str] | None = None,
) -> list[int | None]:
    """Locate the images that `file` lists, and add them to `builder`.

    Args:
        image_directories: the format's image directories, from the root, with {} for the split.
        split: by default, the split in the name of `file` or its directory.
        key: normalizes a file name for comparison.
        selected_paths: if given, other images are not added.

    Returns:
        For each name, its image index, or None if it was not added.
    """
    directory = Path(file).parent
    label_directory = next(filter(is_label_directory, (directory, directory.parent)), None)
    root = label_directory.parent if label_directory else directory
    split = split or find_split_word(get_stem(file)) or find_split_word(directory.name)
    bases = [
        directory,
        *(root / pattern.format(split or "") for pattern in image_directories),
        root,
    ]
    if "images" in source.options:
        bases = [source.image_root]

    def list_images() -> Iterable[str]:
        is_inside_source = source.path.is_dir() and root.is_relative_to(source.root)
        if "images" in source.options or is_inside_source:
            return source.images
        return filter_out_masks(walk_directory(root, strict=False))

    image_paths = locate_images(
        names, bases=bases, list_images=list_images, origin=file, split=split, key=key
    )

    if split and "images" not in source.options:
        # Only names without a directory part are ambiguous.
        inferred_paths = [
            path
            for name, path in zip(names, image_paths, strict=True)
            if path and name == get_file_name(path)
        ]
        _add_cross_split_images_note(builder, inferred_paths, file, split)

    # Missing images with the same name in two splits need distinct placeholder paths.
    missing_directory = str(bases[0] / (split if split and split != directory.name else ""))
    indices: list[int | None] = []
    for name, path, image_id in zip(names, image_paths, ids or [None] * len(names), strict=True):
        if not path:
            placeholder = f"{missing_directory}/{name}"
            indices.append(
                builder.add_image(placeholder, file, missing_name=name, image_id=image_id)
            )
        elif selected_paths is None or path in selected_paths:
            indices.append(builder.add_image(path, file, image_id=image_id))
        else:
            indices.append(None)
    return indices


def _add_cross_split_images_note(
    builder: DatasetBuilder, paths: list[str], file: str, split: str
) -> None:
    """Record those of `paths` that are in the directory of a split other than `split`."""
    other_directories = {
        directory
        for directory in set(map(get_parent_directory, paths))
        if is_other_split_directory(directory, file, {normalize_split_name(split)})
    }
    paths = [path for path in paths if get_parent_directory(path) in other_directories]
    if paths:
        builder.cross_split_paths += paths
        builder.add_note("images found in another split's directory", paths[0], len(paths))
