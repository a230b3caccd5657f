"""A directory tree of unlabelled images."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from daod.data.files import is_prediction_directory, list_directory, walk_directory
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation, group_paths_by_split
from daod.data.formats.signatures import describe_unsupported_format, find_unsupported_file
from daod.data.images import IMAGE_SUFFIXES, is_image
from daod.data.path_names import filter_out_masks
from daod.data.video import VIDEO_SUFFIXES
from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    if is_image(str(source.path)) and not source.path.is_dir():
        return DatasetLayout({UNSPLIT: partial(add_unlabelled_images, [str(source.path)])})
    if not (source.path.is_dir() and source.images):
        return None

    def read_split(images: list[str], builder: DatasetBuilder) -> None:
        add_unlabelled_images(images, builder)
        other_files = source.list_root_files(".csv", ".json", ".txt", ".xml")
        if len(builder.split_indices) > 1:
            return
        if masks := sorted(set(source.list_root_files(*IMAGE_SUFFIXES)) - set(source.images)):
            builder.add_note("segmentation masks, skipped", masks[0], len(masks))
        if heic_files := source.list_root_files(".heic", ".heif"):
            builder.add_note(
                "HEIC photos, skipped (save them as JPEG)", heic_files[0], len(heic_files)
            )
        if videos := source.list_root_files(*VIDEO_SUFFIXES):
            builder.add_note("videos, skipped (,format=video reads them)", videos[0], len(videos))
        for name in list_directory(source.root) if builder.read_labels else ():
            if is_prediction_directory(directory := str(source.root / name)):
                description = "predicted labels, skipped (LABELS,images=DIR reads them)"
                builder.add_note(description, directory)
        if builder.read_labels and (unsupported := find_unsupported_file(source.all_files)):
            builder.add_note(describe_unsupported_format(unsupported[1]), unsupported[0])
        elif other_files and builder.read_labels:
            builder.add_note(
                "files in no known label format, skipped", other_files[0], len(other_files)
            )

    groups = group_paths_by_split(source.images, source.image_root)
    return DatasetLayout({name: partial(read_split, images) for name, images in groups.items()})


def add_unlabelled_images(images: list[str], builder: DatasetBuilder) -> None:
    for path in images:
        builder.add_image(path, path)


def find_images(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each file in `paths`, and the non-mask images under each directory in sorted order."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from map(Path, filter_out_masks(walk_directory(path)))
        elif path.exists():
            yield path
        else:
            raise UserError(
                escape_unprintable(f"{path}: no such image or directory. Check the path.")
            )
