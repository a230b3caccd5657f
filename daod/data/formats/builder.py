"""The builder that format readers fill with images, boxes, warnings and errors."""

from array import array
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, NDArray

from daod.data.classes import NO_MATCH, fold_word_case, match_class_names
from daod.data.files import get_file_name
from daod.data.record import ANY_CLASS, Kind, compute_class_key, normalize_class_name
from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable

MAX_BOXES_PER_IMAGE = 100_000
MAX_COORDINATE = 1e12  # px: outside any image, and safe from overflow
_MAX_REPORTED_ERRORS = 20  # per type, so that image errors do not hide label errors


class DatasetBuilder:
    """Accumulates raw annotations. `validation.build_dataset` converts them to a `Dataset`.

    Attributes:
        read_labels: if false, a reader must list the images without reading their labels.
        has_normalized_boxes: whether coordinates are fractions of the image size, not pixels.
        trusts_declared_sizes: whether boxes are known to refer to the declared image sizes.
        drops_duplicates: whether duplicate boxes are dropped by default.
        scored_rows, scores: the indices of the boxes that have a score, and their scores.
        split_indices: the image indices of each split. An image in several splits is read once.
        origins: for each image, the file that lists or annotates it.
        missing_images: by image index, the listed name of each image that was not found.
        cross_split_paths: the images that were found only in another split's directory.
        excluded_images: the indices of the images to exclude from the dataset.
    """

    def __init__(self, *, read_labels: bool) -> None:
        self.read_labels = read_labels
        self.has_normalized_boxes = False
        self.trusts_declared_sizes = False
        self.drops_duplicates = False
        self.split_indices: dict[str, list[int]] = {}

        self.paths: list[str] = []
        self.ids: list[int | str | None] = []
        self.origins: list[str] = []
        self.declared_sizes = array("d")
        self.missing_images: dict[int, str] = {}
        self.cross_split_paths: list[str] = []
        self.excluded_images: list[int] = []

        self.boxes = array("d")
        self.tags = array("q")  # per box: image index, label, kind
        self.scored_rows = array("q")
        self.scores = array("d")

        self.classes: list[str] = []
        self.declared_class_count = 0  # the leading classes, from class lists
        self.category_ids: dict[int, set[int]] = {}  # by label

        self.label_errors: list[str] = []
        self.image_errors: list[str] = []
        self._notes: dict[str, tuple[int, str]] = {}
        self._labels: dict[str, int] = {}  # by a box's class name, as it is written
        self._exact_labels: dict[str, int] = {}  # by `normalize_class_name`
        self._word_labels: dict[str, int] = {}  # by `fold_word_case`
        self._earlier_split_images: dict[str, int] = {}
        self._current_split: list[int] = []
        self._has_labels: list[bool] = []  # for each split

    def start_split(self, name: str) -> None:
        self._earlier_split_images.update(
            (self.paths[index], index) for index in self._current_split
        )
        self._current_split = self.split_indices[name] = []
        self._has_labels.append(False)

    def mark_split_labelled(self) -> None:
        """Mark the current split as labelled, even if it has no boxes."""
        self._has_labels[-1] = True

    @property
    def labelled(self) -> bool:
        return all(self._has_labels)

    def add_image(
        self,
        path: str,
        origin: str,
        *,
        missing_name: str | None = None,
        image_id: int | str | None = None,
    ) -> int | None:
        """Add an image to the current split.

        Args:
            origin: the file that lists or annotates the image.
            missing_name: the name as listed, if the image was not found.

        Returns:
            The image index, or None if an earlier split already contains the image.
        """
        if path in self._earlier_split_images:
            self._current_split.append(self._earlier_split_images[path])
            return None
        index = len(self.paths)
        self.paths.append(path)
        self.ids.append(image_id)
        self.origins.append(origin)
        self.declared_sizes.extend((0, 0))
        self._current_split.append(index)
        if missing_name is not None:
            self.missing_images[index] = missing_name
        return index

    def set_declared_size(self, image_index: int, width: object, height: object) -> None:
        """Record the image size that a label file declares. An invalid size is ignored."""
        try:
            size = float(width), float(height)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            return
        if 1 <= size[0] < 1e9 and 1 <= size[1] < 1e9:
            self.declared_sizes[2 * image_index], self.declared_sizes[2 * image_index + 1] = size

    def get_or_add_label(self, name: str) -> int:
        """Return the label of class `name`, adding the class if it is new.

        Per-box names are typed manually, so `Car` is merged into `car`. `K` and `k` stay distinct.
        """
        if name not in self._labels:
            spelling = _clean_class_name(name)
            variant = self._word_labels.get(fold_word_case(spelling))
            if variant is not None and normalize_class_name(spelling) not in self._exact_labels:
                self.add_note("class names in another letter case, merged", spelling)
                spelling = self.classes[variant]
            self._labels[name] = self._add_class(spelling)
        return self._labels[name]

    def declare_classes(self, names: Iterable[str]) -> list[int]:
        """Register a class list in order, including classes without boxes, and return its labels.

        Each spelling is a distinct class. `match_class_names` matches them with earlier lists.
        """
        spellings = list(map(_clean_class_name, names))
        matches = match_class_names(spellings, self.classes)
        labels = [
            self._add_class(spelling) if label == NO_MATCH else label
            for spelling, label in zip(spellings, matches, strict=True)
        ]
        self.declared_class_count = len(self.classes)
        return labels

    def _add_class(self, spelling: str) -> int:
        if compute_class_key(spelling) == "dontcare":
            return ANY_CLASS
        label = self._exact_labels.setdefault(normalize_class_name(spelling), len(self.classes))
        if label == len(self.classes):
            self.classes.append(spelling)
            self._word_labels.setdefault(fold_word_case(spelling), label)
        return label

    @property
    def box_count(self) -> int:
        return len(self.tags) // 3

    def add_box(
        self,
        image_index: int,
        label: int,
        box: Iterable[float],
        kind: Kind = Kind.OBJECT,
        *,
        score: float | None = None,
    ) -> None:
        if score is not None:
            self.set_score(self.box_count, score)
        self.boxes.extend(box)
        self.tags.extend((image_index, label, kind))

    def set_score(self, row: int, score: float) -> None:
        """Mark the box of index `row` as a prediction."""
        self.scored_rows.append(row)
        self.scores.append(score)

    def add_boxes(
        self, images: ArrayLike, labels: ArrayLike, boxes: ArrayLike, kinds: ArrayLike
    ) -> None:
        self.boxes.frombytes(np.asarray(boxes, np.float64).tobytes())
        self.tags.frombytes(np.array([images, labels, kinds], np.int64).T.tobytes())

    def get_rounded_boxes(self, paths: Container[str]) -> dict[str, set[tuple[float, ...]]]:
        """Return the boxes, rounded to pixels, of each image in `paths` that has any."""
        boxes_by_path: dict[str, set[tuple[float, ...]]] = {}
        for row, image_index in enumerate(self.tags[::3]):
            if (path := self.paths[image_index]) in paths:
                box = tuple(round(x, 0) for x in self.boxes[4 * row : 4 * row + 4])
                boxes_by_path.setdefault(path, set()).add(box)
        return boxes_by_path

    def add_note(self, description: str, path: str, count: int = 1) -> None:
        """Add `count` to the warning `description`, which names the first affected file."""
        if count:
            total, first_file = self._notes.get(description, (0, get_file_name(path)))
            self._notes[description] = (total + count, first_file)

    def add_image_note(self, description: str, images: NDArray[np.integer]) -> None:
        """Add a warning that counts each entry of `images`, an array of image indices."""
        if len(images):
            self.add_note(description, self.paths[images[0]], len(images))

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(
            escape_unprintable(f"{description}: {count:,} (first: {first_file})")
            for description, (count, first_file) in self._notes.items()
        )

    def add_error(self, location: str, error: object) -> None:
        self.label_errors.append(f"{location}: {str(error).rstrip('.')}.")

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a `UserError` from the block for `raise_errors`, and continue."""
        try:
            yield
        except UserError as error:
            self.label_errors.append(str(error))

    def raise_errors(self, name: str) -> None:
        """Raise one `UserError` that lists the recorded errors, if there are any."""
        lines = []
        for errors in (list(dict.fromkeys(self.label_errors)), self.image_errors):
            lines += errors[:_MAX_REPORTED_ERRORS]
            if len(errors) > _MAX_REPORTED_ERRORS:
                lines.append(f"... and {len(errors) - _MAX_REPORTED_ERRORS:,} more.")
        if self.image_errors:
            lines.append("To skip these images, add ,bad=skip to the DATA string.")
        if lines:
            raise UserError("\n  ".join(map(escape_unprintable, [f"Cannot use {name}:", *lines])))


def _clean_class_name(name: str) -> str:
    spelling = escape_unprintable(" ".join(name.split()))
    if not compute_class_key(spelling):
        raise UserError("the class name is empty")
    return spelling


def check_box_count(count: int, file: str) -> None:
    """Raise `UserError` if `count` exceeds `MAX_BOXES_PER_IMAGE`."""
    if count > MAX_BOXES_PER_IMAGE:
        raise UserError(
            f"{file}: {count:,} boxes on one image are over the limit of {MAX_BOXES_PER_IMAGE:,}. "
            "Cut the image into tiles."
        )
