"""The layout of label files that may list only a subset of the images: CSV and Label Studio."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.image_directory import add_unlabelled_images
from daod.data.formats.index_file import build_index_layout
from daod.data.formats.layout import (
    UNSPLIT,
    DatasetLayout,
    DatasetLocation,
    SplitReader,
    group_paths_by_split,
)
from daod.data.path_names import normalize_split_name

ListReader = Callable[[Container[str] | None, DatasetLocation, str, DatasetBuilder], None]
"""Reads a label file. Its first argument, unless None, holds the only image paths to add."""


def build_list_layout(
    source: DatasetLocation, files: Sequence[str], read: ListReader, options: tuple[str, ...] = ()
) -> DatasetLayout:
    """Return splits named by the label files, or else by the directories of the images.

    A target takes its images from the directories wherever they show the split, as the label files
    often cover only the few images that it is scored on.
    """

    def build_layout(selected_paths: Container[str] | None) -> DatasetLayout:
        read_file = partial(read, selected_paths)
        return build_index_layout(
            source, files, read_file, options=options, merge_sibling_files=True
        )

    layout = replace(build_layout(None), has_image_list=False)
    if not (source.path.is_dir() and source.images):
        return layout
    paths_by_split = group_paths_by_split(source.images, source.image_root)
    readers = dict(layout.splits)
    if UNSPLIT in readers and UNSPLIT not in paths_by_split:
        readers = {
            name: build_layout(set(paths)).splits[UNSPLIT] for name, paths in paths_by_split.items()
        }
    images_by_split = {normalize_split_name(name): paths for name, paths in paths_by_split.items()}
    if len(readers) == 1 and UNSPLIT in paths_by_split:
        images_by_split = dict.fromkeys(map(normalize_split_name, readers), source.images)
    splits = {
        name: partial(_read_split, reader, images_by_split.get(normalize_split_name(name)))
        for name, reader in readers.items()
    }
    return replace(layout, splits=splits)


def _read_split(
    read_labelled: SplitReader, images: list[str] | None, builder: DatasetBuilder
) -> None:
    if builder.read_labels or images is None:
        read_labelled(builder)
    else:
        add_unlabelled_images(images, builder)
