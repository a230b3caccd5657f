"""YOLO labels together with their images, as Ultralytics and Label Studio import them.

Ultralytics resolves a symbolic link to the image directory, and then finds a label by replacing
the last `/images/` in the image's path with `/labels/`. So `images` must be a real directory with
no subdirectory of that name. Label Studio's converter reads `classes.txt`, `images` and `labels`
from one directory, does not recurse, and takes only lower-case .jpg, .jpeg and .png.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from daod.data.files import IMAGES_MARKER, MODEL_LABELLED_NOTICE, read_file_header
from daod.data.formats.writers import LabelledImage, YoloWriter
from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable

_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png")
_PNG_BIT_DEPTH_OFFSET = 24
_FLAT_DIRECTORY = ".label-studio"  # hidden, so that no reader counts its images a second time


def is_portable_image(path: Path) -> bool:
    """Return whether `path` is a JPEG or an 8-bit PNG, which needs no conversion."""
    suffix = path.suffix.lower()
    if suffix != ".png":
        return suffix in _PORTABLE_SUFFIXES
    return read_file_header(path, _PNG_BIT_DEPTH_OFFSET + 1)[_PNG_BIT_DEPTH_OFFSET:] != b"\x10"


def check_existing_files(
    output_directory: Path,
    classes: Sequence[str],
    paths: Sequence[Path],
    names: Sequence[PurePosixPath],
) -> None:
    """Reject an `output_directory` whose `classes.txt` or `images` would contradict the labels.

    Args:
        paths, names: the image files, and their relative names.
    """
    class_file, images = output_directory / "classes.txt", output_directory / "images"
    conflict = None
    if class_file.exists():
        existing_text = class_file.read_text("utf-8-sig", "replace")
        if existing_text.split() != " ".join(classes).split():
            conflict = "a classes.txt with other classes"
    is_in_place = paths[0].resolve().is_relative_to(images.resolve())
    if (images / IMAGES_MARKER).exists() and not is_in_place:
        # Those of its images that get no label file would be trained as background.
        conflict = "the images directory of an earlier prediction"
    elif os.path.lexists(images):
        for path, name in zip(paths, names, strict=True):
            copy = images / name
            if path.exists() and not (copy.exists() and copy.stat().st_size == path.stat().st_size):
                conflict = f"an images directory without {name}"
                break
    if conflict:
        raise UserError(
            escape_unprintable(
                f"--out {output_directory} already has {conflict}. Choose another directory."
            )
        )


class YoloDatasetWriter(YoloWriter):
    """Adds `classes.txt` and `images/` to the YOLO labels.

    Args:
        names: those of all the images that will be added.
        with_images: false if the destination already has its own `images` directory.
    """

    def __init__(
        self,
        output_directory: Path,
        classes: Sequence[str],
        *,
        names: Sequence[PurePosixPath],
        with_images: bool,
    ) -> None:
        super().__init__(output_directory, classes)
        self._with_images = with_images
        self._needs_flat_copy = not with_images or any(len(name.parts) > 1 for name in names)
        self._flat_count = 0

    def _start_output(self, resources: ExitStack) -> None:
        super()._start_output(resources)
        self._write_class_list(self.output_directory / "classes.txt")
        if self._needs_flat_copy:
            self._write_class_list(self.output_directory / _FLAT_DIRECTORY / "classes.txt")
        if self._with_images:
            (self.output_directory / "images").mkdir(exist_ok=True)
            (self.output_directory / "images" / IMAGES_MARKER).touch()

    def _get_header(self) -> str:
        directory = _FLAT_DIRECTORY if self._needs_flat_copy else "."
        return (
            f"# {MODEL_LABELLED_NOTICE}. In this directory:\n"
            '#   Ultralytics:  yolo detect train data="$PWD/data.yaml"\n'
            f"#   Label Studio: label-studio-converter import yolo -i {directory} -o tasks.json\n"
        )

    def _write_labels(self, image: LabelledImage) -> None:
        name = image.name
        if self._with_images:
            directories = [f"{part}_" if part == "images" else part for part in name.parent.parts]
            name = PurePosixPath(*directories, name.name)
        label_file = self._write_label_file(image._replace(name=name))
        suffix = image.source.suffix.lower()
        if self._with_images:
            relative = label_file.relative_to(self.output_directory / "labels")
            _link_or_copy(
                image.source, self.output_directory / "images" / relative.with_suffix(suffix)
            )
        if self._needs_flat_copy:
            self._flat_count += 1
            flat, stem = (
                self.output_directory / _FLAT_DIRECTORY,
                f"{self._flat_count:06d}_{label_file.stem}",
            )
            _link_or_copy(image.source, flat / "images" / f"{stem}{suffix}")
            _link_or_copy(label_file, flat / "labels" / f"{stem}.txt")

    def _warn_renamed(
        self, name: PurePosixPath, default_name: PurePosixPath, unique_name: PurePosixPath
    ) -> None:
        if not self._with_images:  # otherwise the image is renamed with its labels
            super()._warn_renamed(name, default_name, unique_name)


def _link_or_copy(source: Path, destination: Path) -> None:
    """Create a hard link, which takes no space and survives a move, or else a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, destination)
