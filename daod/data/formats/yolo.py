"""YOLO text labels, described by an Ultralytics yaml, a darknet `.data` file or a list of names."""

import functools
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from daod.data.files import (
    MAX_INDEX_BYTES,
    find_child,
    get_file_name,
    get_parent_directory,
    get_stem,
    get_suffix,
    has_prediction_output,
    list_directory,
    make_absolute,
    read_file_header,
    read_lines,
    walk_directory,
)
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation, SplitReader
from daod.data.formats.parsing import parse_numbers
from daod.data.formats.sidecar import SidecarReader, parse_rows, read_rows
from daod.data.formats.signatures import find_unsupported_file, identify_format
from daod.data.formats.yolo_manifest import (
    SPLIT_KEYS,
    Manifest,
    count_keypoint_values,
    find_manifest,
    get_class_count,
    load_manifest,
    read_class_names,
    resolve_from_parent,
    resolve_path,
    select_consistent_paths,
)
from daod.data.formats.yolo_names import read_name_list
from daod.data.formats.yolo_rows import (
    ROW_FORMS,
    RowLayout,
    infer_row_layout,
    parse_shape,
    resembles_boxes,
)
from daod.data.path_names import filter_out_masks, is_dataset_subdirectory, is_split_name
from daod.utils.errors import UserError, build_unknown_name_error

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_NOT_LABELS = re.compile(r"(?i)(_?classes|labels|labelmap|readme.*|licen[sc]e.*|notes)\.txt")
_ROW = re.compile(rb"\d+(\.0*)?([ \t,]+-?[0-9.][0-9.e+-]*){4,}")
_MAX_SAMPLED_FILES = 50  # for format detection, if there is no manifest


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    if path := find_manifest(source.path):
        return replace(
            _build_manifest_layout(source, path),
            options=("rows",),
            label_file=str(path),
            has_image_list=True,
        )
    if not source.path.is_dir():
        return None
    text_files = source.list_root_files(".txt")
    labels = select_label_files(text_files, source.images)
    sample = labels[:: len(labels) // _MAX_SAMPLED_FILES + 1]
    directories = {Path(get_parent_directory(file)) for file in sample}
    has_rows = any(
        _ROW.match(read_file_header(file, 256)) and not identify_format(file) for file in sample
    )
    is_named = any(
        directory.name == "labels" or find_name_list(directory) for directory in directories
    )
    if not (has_rows or (is_named and not find_unsupported_file(sample))):
        return None
    layout = _create_reader(source, source.images, text_files, None).build_layout(source)
    return replace(layout, options=("rows",))


def has_manifest_and_labels(source: DatasetLocation) -> bool:
    """Return whether a directory has a manifest at its top, and YOLO labels for its images."""
    if not (source.path.is_dir() and find_manifest(source.path)):
        return False
    stems = set(map(get_stem, source.images))
    return any(get_stem(text_file) in stems for text_file in source.list_root_files(".txt"))


def _build_manifest_layout(source: DatasetLocation, path: Path) -> DatasetLayout:
    manifest = load_manifest(path)
    splits: dict[str, SplitReader] = {}
    missing_splits, listed = {}, {}
    for name in SPLIT_KEYS:
        value = manifest.entries.get(name)
        entries: list[Any] = value if isinstance(value, list) else [value]
        entries = [entry for entry in entries if entry not in (None, "", "null", "~")]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"{path}: `{name}` must be a path or a list of paths.")
        listed[name] = entries
    paths = [entry for entries in listed.values() for entry in entries]
    resolved = {entry: resolve_path(manifest, entry, source) for entry in paths}
    if not any(resolved.values()) and "images" not in source.options:
        resolved = resolve_from_parent(manifest, paths)
    consistent_paths = select_consistent_paths(
        {entry: item for entry, item in resolved.items() if item}
    )
    for name, entries in listed.items():
        split_paths = [consistent_paths.get(entry) for entry in entries]
        if None in split_paths:
            missing_entry = entries[split_paths.index(None)]
            missing_splits[name] = (
                f"{path}: the {name} split's {missing_entry} does not exist. Correct the path."
            )
        elif split_paths:
            splits[name] = partial(_read_split, source, manifest, list(filter(None, split_paths)))
    if splits:
        return DatasetLayout(splits, missing_splits=missing_splits)
    reader = _create_reader(source, source.images, source.list_root_files(".txt"), manifest)
    layout = reader.build_layout(source)
    if not missing_splits or has_prediction_output(path.parent):
        return layout
    # The labels below the manifest are the dataset only if its images are known to be elsewhere.
    if "images" in source.options:
        if UNSPLIT not in layout.splits or len(set(paths)) == 1:
            return layout
    elif not source.images and layout.label_file:
        return layout
    raise UserError(
        f"{next(iter(missing_splits.values()))} None of its splits was found, so set `path` to the "
        "dataset root, or remove the split entries to read every file next to the manifest."
    )


def _read_split(
    source: DatasetLocation, manifest: Manifest, split_paths: list[Path], builder: DatasetBuilder
) -> None:
    for split_path in split_paths:
        if not split_path.is_dir():
            _read_list(source, manifest, split_path, builder)
            continue
        images = filter_out_masks(walk_directory(split_path))
        if "images" in source.options:
            reader = _create_reader(source, source.images, source.list_root_files(".txt"), manifest)
            reader.read(builder, images)
        else:
            reader = _create_reader(source, images, _find_text_files([str(split_path)]), manifest)
            reader.read(builder, images, orphans=reader.orphans if builder.read_labels else ())


def _read_list(
    source: DatasetLocation, manifest: Manifest, file: Path, builder: DatasetBuilder
) -> None:
    """Read a list of image paths. Darknet's are relative to the manifest directory's parent."""
    bases = [file.parent, source.root, source.root.parent]
    if "images" in source.options:
        bases = [source.image_root]
    lines = read_lines(file, MAX_INDEX_BYTES)
    listed_directories = {get_parent_directory(line) for _, line in lines} - {""}
    directories = {
        make_absolute(base / directory) for directory in listed_directories for base in bases
    }
    outside = sorted(str(item) for item in directories if not item.is_relative_to(source.root))
    outside_images = filter_out_masks(
        path for directory in outside for path in walk_directory(directory, strict=False)
    )
    images = list(dict.fromkeys(source.images + outside_images))
    text_files = source.list_root_files(".txt") + _find_text_files(outside)
    _create_reader(source, images, text_files, manifest).read_list(builder, str(file), bases)


def _find_text_files(image_directories: list[str]) -> list[str]:
    """Return the text files in `image_directories` and in their parallel `labels` directories."""
    directories = set(image_directories)
    for directory in map(Path, image_directories):
        for ancestor in (directory, *directory.parents):
            if ancestor.name.lower() in ("images", "jpegimages"):
                if label_directory := find_child(ancestor.parent, "labels"):
                    directories.add(str(label_directory / directory.relative_to(ancestor)))
                break
    files = (
        file
        for directory in sorted(directories)
        for file in walk_directory(directory, strict=False)
    )
    return [file for file in files if get_suffix(file) == ".txt"]


def select_label_files(text_files: list[str], images: list[str]) -> list[str]:
    """Drop class lists and image lists from `text_files`, unless an image has the same stem."""
    stems = set(map(get_stem, images))
    return [
        file
        for file in dict.fromkeys(text_files)
        if get_stem(file) in stems
        or not (_NOT_LABELS.fullmatch(get_file_name(file)) or is_split_name(get_stem(file)))
    ]


def _create_reader(
    source: DatasetLocation, images: list[str], text_files: list[str], manifest: Manifest | None
) -> SidecarReader:
    label_files, form = select_label_files(text_files, images), source.options.get("rows")
    if form not in (None, *ROW_FORMS):
        raise build_unknown_name_error("value of ,rows=", str(form), ROW_FORMS)

    @functools.cache
    def find_classes(
        directory: Path, builder: DatasetBuilder
    ) -> tuple[Path | None, dict[int, int], RowLayout]:
        """Return the nearest class list's file, the label of each class id, and the row layout."""
        nearest = manifest
        if nearest is None and (path := find_manifest(directory)):
            nearest = load_manifest(path)
        if nearest and "names" in nearest.entries:
            file, names = nearest.path, read_class_names(nearest, label_files)
        elif listed := find_name_list(directory):
            file, names = listed, read_name_list(listed, label_files)
        elif nearest and (count := get_class_count(nearest)) and directory == nearest.path.parent:
            file, names = nearest.path, {class_id: str(class_id) for class_id in range(count)}
        elif source.root in directory.parents or is_dataset_subdirectory(directory):
            # DATA may be a split directory, with the class list in its parent.
            return find_classes(directory.parent, builder)
        else:
            return None, {}, RowLayout(form)
        labels = dict(zip(names, builder.declare_classes(names.values()), strict=True))
        if nearest and "kpt_shape" in nearest.entries:
            return file, labels, RowLayout("boxes", count_keypoint_values(nearest))
        return file, labels, RowLayout(form)

    @functools.cache
    def dataset_resembles_boxes() -> bool:
        if find_child(source.root, "README.roboflow.txt"):  # Roboflow writes no extra columns
            return False
        rows: list[list[str]] = []
        for file in label_files[:: len(label_files) // _MAX_SAMPLED_FILES + 1]:
            with suppress(UserError):  # reported when the file is parsed
                rows += read_rows(file).values()
        return resembles_boxes(rows)

    def parse_file(builder: DatasetBuilder, image: int, file: str) -> None:
        builder.has_normalized_boxes = builder.drops_duplicates = True
        names_file, labels, layout = find_classes(Path(get_parent_directory(file)), builder)
        if not labels:
            builder.add_note("label files with no list of class names, ids used as names", file)
        rows = read_rows(file)
        if layout.form is None:
            try:
                layout = infer_row_layout(list(rows.values()), dataset_resembles_boxes)
            except UserError as error:
                builder.add_error(f"{file}:{min(rows)}", error)
                return

        def add_row(fields: list[str]) -> None:
            [class_id] = parse_numbers(fields[:1])
            if not class_id.is_integer() or class_id < 0 or (labels and class_id not in labels):
                known = f" It is not among the {len(labels)} in {names_file}" if labels else ""
                raise UserError(f"unknown class id {fields[0][:40]} (ids count from 0).{known}")
            box, score = parse_shape(fields, layout)
            label = (
                labels[int(class_id)] if labels else builder.get_or_add_label(str(int(class_id)))
            )
            builder.add_box(image, label, box, score=score)

        parse_rows(builder, file, rows, add_row)

    return SidecarReader(images, label_files, parse_file, strict=False)


def find_name_list(directory: Path) -> Path | None:
    names = [name for name in list_directory(directory) if name.lower().endswith(".names")]
    return find_child(directory, *_NAME_LISTS, *names)
