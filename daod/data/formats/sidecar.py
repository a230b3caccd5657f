"""Shared logic of the formats that have one label file (a sidecar) per image."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from daod.data.files import (
    MAX_INDEX_BYTES,
    get_file_name,
    get_parent_directory,
    get_stem,
    read_lines,
)
from daod.data.formats.builder import DatasetBuilder, check_box_count
from daod.data.formats.image_matching import locate_images, match_label_files, strip_image_suffix
from daod.data.formats.layout import (
    OTHER_SPLIT,
    UNSPLIT,
    DatasetLayout,
    DatasetLocation,
    find_directory_split,
    group_paths_by_split,
)
from daod.data.images import is_image
from daod.data.path_names import normalize_file_name
from daod.utils.errors import UserError


@dataclass(frozen=True)
class SidecarReader:
    """Reads images and their sidecar files. Only the images determine a split's contents.

    Attributes:
        parse: reads one label file into the builder, for the given image index.
        strict: whether a label file without an image is a missing-image error.
        read_image_name: returns the image name in a label file, if the format stores one.
    """

    images: Sequence[str]
    labels: Sequence[str]
    parse: Callable[[DatasetBuilder, int, str], None]
    strict: bool = True
    read_image_name: Callable[[str], str] | None = None

    def build_layout(self, source: DatasetLocation) -> DatasetLayout:
        """Derive splits from the image directories, or the label directories if those have none."""
        groups = group_paths_by_split(self.images, source.image_root)
        if not self.images or (UNSPLIT in groups and "images" in source.options):
            by_label = group_paths_by_split(self.labels, source.root)
            if UNSPLIT not in by_label:
                image_by_label = {label: image for image, label in self._pairs.items()}
                groups = {
                    name: [image_by_label[label] for label in labels if label in image_by_label]
                    for name, labels in by_label.items()
                }

        def get_split(label: str) -> str:
            directory = get_parent_directory(label)
            return find_directory_split(directory, source.root, match_substring=True) or OTHER_SPLIT

        def read_split(name: str, builder: DatasetBuilder) -> None:
            orphans = self.orphans if builder.read_labels else []
            orphans = [label for label in orphans if name in (UNSPLIT, get_split(label))]
            self.read(builder, groups[name], orphans=orphans)

        stems = set(map(get_stem, self.images))  # prefer a file that labels an image
        label = min(self.labels, key=lambda file: get_stem(file) not in stems, default=None)
        return DatasetLayout({name: partial(read_split, name) for name in groups}, label_file=label)

    def read_list(self, builder: DatasetBuilder, file: str, bases: Iterable[Path] = ()) -> None:
        """Read the images that a text file lists, one path or stem per line."""
        lines = {
            name: line_number for line_number, name in reversed(read_lines(file, MAX_INDEX_BYTES))
        }
        image_paths = locate_images(
            list(lines),
            bases=bases,
            list_images=lambda: self.images,
            origin=file,
            split=get_stem(file),
            key=lambda name: normalize_file_name(strip_image_suffix(name)),
        )
        missing = {
            f"{get_parent_directory(file)}/{name}{'' if is_image(name) else '.jpg'}": (
                name,
                f"{file}:{lines[name]}",
            )
            for name, path in zip(lines, image_paths, strict=True)
            if path is None
        }
        self.read(builder, list(dict.fromkeys(filter(None, image_paths))), missing=missing)

    def read(
        self,
        builder: DatasetBuilder,
        images: Sequence[str],
        *,
        orphans: Sequence[str] = (),
        missing: dict[str, tuple[str, str]] | None = None,
    ) -> None:
        """Read one split.

        Args:
            orphans: the split's label files that have no image.
            missing: maps a placeholder path for each listed image that was not found to its
                listed name and `file:line`.
        """
        missing = dict(missing or {})
        labels: dict[str, str] = {}
        if builder.read_labels:
            labels = self._pairs | (
                match_label_files(list(missing), self.orphans) if missing else {}
            )
        if self.strict or not self.images:
            for orphan in orphans:
                path = f"{get_parent_directory(orphan)}/{strip_image_suffix(get_stem(orphan))}.jpg"
                missing[path], labels[path] = (
                    (strip_image_suffix(get_stem(orphan)) + ".*", orphan),
                    orphan,
                )
        elif orphans:
            builder.add_note("label files without an image, skipped", orphans[0], len(orphans))

        paths = [*images, *missing]
        if has_labels := any(path in labels for path in paths):
            builder.mark_split_labelled()
        for path in paths:
            label = labels.get(path)
            missing_name, origin = missing.get(path, (None, label or path))
            image = builder.add_image(path, origin, missing_name=missing_name)
            if image is not None and label:
                with builder.collect_errors():
                    self.parse(builder, image, label)
            elif image is not None and has_labels:
                builder.add_note("images without a label file, treated as background", path)

    @cached_property
    def orphans(self) -> list[str]:
        paired = set(self._pairs.values())
        return [label for label in self.labels if label not in paired]

    @cached_property
    def _pairs(self) -> dict[str, str]:
        pairs = match_label_files(self.images, self.labels)
        unpaired_images: dict[str, list[str]] = {}
        for image in self.images:
            if image not in pairs:
                unpaired_images.setdefault(normalize_file_name(get_stem(image)), []).append(image)
        if self.read_image_name and unpaired_images:
            for label in sorted(set(self.labels) - set(pairs.values())):
                name = get_file_name(self.read_image_name(label).replace("\\", "/"))
                if (
                    len(
                        images := unpaired_images.pop(
                            normalize_file_name(strip_image_suffix(name)), []
                        )
                    )
                    == 1
                ):
                    pairs[images[0]] = label
        return pairs


def read_rows(file: str) -> dict[int, list[str]]:
    """Return the fields of each line of a text file that is not blank, by line number."""
    lines = read_lines(file)
    check_box_count(len(lines), file)
    return {line_number: line.split() for line_number, line in lines}


def parse_rows(
    builder: DatasetBuilder,
    file: str,
    rows: dict[int, list[str]],
    parse: Callable[[list[str]], None],
) -> None:
    """Call `parse` on the fields of each row, and record its errors with their line numbers."""
    for line_number, fields in rows.items():
        try:
            parse(fields)
        except UserError as error:
            builder.add_error(f"{file}:{line_number}", error)
