"""A dataset in columnar storage. N is the image count and B the total box count."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from daod.data.classes import (
    NO_MATCH,
    check_classes,
    find_case_variants,
    fold_word_case,
    match_class_names,
    merge_class_lists,
)
from daod.data.files import count_common_prefix
from daod.data.intensity import IntensityMapping
from daod.data.record import ANY_CLASS, Record, compute_class_key, normalize_class_name
from daod.utils.errors import UserError

_SAMPLED_FILES = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dataset(Sequence[Record]):
    """A sequence of `Record`s, stored as arrays.

    Attributes:
        paths, ids, sizes: [N], [N] and [N, 2] (width, height).
        offsets: [N + 1]. The boxes of image i are rows `offsets[i]:offsets[i + 1]`.
        boxes, labels, kinds: [B, 4], [B] and [B], as in `Record`.
        name: the display name: the DATA string as typed, without the split.
        spec: a DATA string, without the split, that is independent of the working directory.
        category_ids: the COCO category ids, parallel to `classes`.
        labelled: whether every split has annotations, even if they are empty.
        is_clipped: whether any box was clipped to its image.
        metric: the default metric of a named benchmark.
        intensity: the mappings to 8-bit RGB; empty for 8-bit images.
        notes: one warning for each type of correction made while reading.
    """

    paths: Sequence[str]
    ids: Sequence[int | str]
    sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    kinds: NDArray[np.uint8]
    classes: tuple[str, ...]
    name: str = "records"
    spec: str = ""
    format: str = "records"
    split: str | None = None
    category_ids: tuple[int, ...] | None = None
    labelled: bool = True
    is_clipped: bool = False
    metric: str | None = None
    intensity: tuple[IntensityMapping, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def from_records(
        cls, records: Iterable[Record], classes: Sequence[str], **attributes: Any
    ) -> "Dataset":
        """Build a dataset from records. `attributes` set other fields, such as `name`."""
        records = list(records)
        return cls(
            paths=[str(record.path) for record in records],
            ids=[record.id for record in records],
            sizes=_concatenate_arrays(
                [(record.width, record.height) for record in records], np.int64, 2
            ),
            offsets=compute_offsets([len(record.boxes) for record in records]),
            boxes=_concatenate_arrays([record.boxes for record in records], np.float64, 4),
            labels=_concatenate_arrays([record.labels for record in records], np.int64),
            kinds=_concatenate_arrays([record.kinds for record in records], np.uint8),
            classes=tuple(classes),
            **attributes,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {len(self)} images, {len(self.boxes)} boxes>"

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Record | Dataset":
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        index = range(len(self))[index]
        rows = slice(*self.offsets[index : index + 2])
        width, height = self.sizes[index].tolist()
        return Record(
            Path(self.paths[index]),
            self.ids[index],
            width,
            height,
            self.boxes[rows].copy(),
            self.labels[rows].copy(),
            self.kinds[rows].copy(),
        )

    @property
    def box_image_indices(self) -> NDArray[np.int64]:
        """[B] the image index of each box."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def select(self, indices: Iterable[int]) -> "Dataset":
        """Return the subset of images at `indices`, in that order."""
        image_indices = np.fromiter(indices, np.int64)
        counts = np.diff(self.offsets)[image_indices]
        offsets = compute_offsets(counts)
        rows = np.repeat(self.offsets[:-1][image_indices] - offsets[:-1], counts) + np.arange(
            offsets[-1]
        )
        return replace(
            self,
            paths=[self.paths[index] for index in image_indices.tolist()],
            ids=[self.ids[index] for index in image_indices.tolist()],
            sizes=self.sizes[image_indices],
            offsets=offsets,
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            kinds=self.kinds[rows],
        )

    def sample_evenly(self, count: int) -> "Dataset":
        """Return an evenly spaced subset of at most `count` images."""
        count = min(count, len(self))
        return self.select(np.arange(count) * len(self) // max(count, 1))

    def with_classes(
        self, classes: Sequence[str] | None, mapping: Mapping[str, str] | None = None
    ) -> "Dataset":
        """Rename classes by `mapping`, then keep exactly `classes`, in that order.

        Boxes of other classes are dropped; `None` keeps every class. `category_ids` is kept only
        if each new class corresponds to exactly one original class.
        """
        renamed = rename_classes(self.classes, mapping)
        classes = deduplicate_classes(renamed) if classes is None else tuple(classes)
        if len(deduplicate_classes(classes)) < len(classes):
            raise UserError(
                f"A class is named twice in {', '.join(classes)}. Remove the duplicate."
            )
        indices = match_class_names(renamed, classes)
        case_variants = find_case_variants(classes)
        for name, index in zip(renamed, indices, strict=True):
            if index == NO_MATCH and (variants := case_variants.get(compute_class_key(name))):
                raise UserError(
                    f"The class {name!r} of {self.name} is named twice, as "
                    f"{' and '.join(variants)}. Choose one with --map {name}={variants[0]}."
                )

        dropped_label = ANY_CLASS - 1
        label_map = [dropped_label if index == NO_MATCH else index for index in indices]
        labels = np.array([*label_map, ANY_CLASS])[self.labels]  # ANY_CLASS indexes the last entry
        keep = labels != dropped_label
        category_ids = None
        if self.category_ids is not None:
            pairs = sorted(zip(label_map, self.category_ids, strict=True))
            if [label for label, _ in pairs if label != dropped_label] == list(range(len(classes))):
                category_ids = tuple(
                    category_id for label, category_id in pairs if label != dropped_label
                )
        return replace(
            self,
            offsets=compute_offsets(keep)[self.offsets],
            boxes=self.boxes[keep],
            labels=labels[keep],
            kinds=self.kinds[keep],
            classes=classes,
            category_ids=category_ids,
        )

    def filter_classes(self, classes: Sequence[str] | None) -> "Dataset":
        """Keep only `classes`, if given. Raise `UserError` if a labelled dataset lacks one."""
        if self.labelled:
            check_classes(classes, self.classes)
        return self.with_classes(classes or None)

    def compute_fingerprint(self) -> str:
        """Return a hash of the images and labels that is independent of their directory."""
        digest = hashlib.sha256(ascii((self.compute_image_fingerprint(), self.classes)).encode())
        for column in (self.sizes, self.offsets, self.boxes, self.labels, self.kinds):
            digest.update(column.tobytes())
        return digest.hexdigest()[:16]

    def compute_image_fingerprint(self) -> str:
        """Return a hash of all image file names and sizes, and the contents of a sample."""
        digest, stride = hashlib.sha256(), len(self) // _SAMPLED_FILES + 1
        for index, path in enumerate(map(Path, self.paths)):
            digest.update(ascii(path.name).encode())
            with suppress(OSError):  # a dataset may be opened without its images
                digest.update(b"%d" % path.stat().st_size)
                digest.update(path.read_bytes() if index % stride == 0 else b"")
        digest.update(b"".join(b"%d," % band for item in self.intensity for band in item.bands))
        return digest.hexdigest()[:16]


def concatenate(datasets: Iterable[Dataset]) -> Dataset:
    """Concatenate datasets, merging their classes by name. The result has no `spec`."""
    parts = list(datasets)
    if len(parts) == 1:
        return parts[0]
    classes = merge_class_lists(part.classes for part in parts)
    parts = [part.with_classes(classes) for part in parts]
    paths = [path for part in parts for path in part.paths]

    def get_common_value(attribute: str) -> Any:
        values = {getattr(part, attribute) for part in parts}
        return values.pop() if len(values) == 1 else None

    return Dataset(
        paths=paths,
        ids=make_ids_unique([image_id for part in parts for image_id in part.ids], paths),
        sizes=_concatenate_arrays([part.sizes for part in parts], np.int64, 2),
        offsets=compute_offsets(
            _concatenate_arrays([np.diff(part.offsets) for part in parts], np.int64)
        ),
        boxes=_concatenate_arrays([part.boxes for part in parts], np.float64, 4),
        labels=_concatenate_arrays([part.labels for part in parts], np.int64),
        kinds=_concatenate_arrays([part.kinds for part in parts], np.uint8),
        classes=classes,
        name=" + ".join(part.name for part in parts),
        format=get_common_value("format") or "mixed",
        split=get_common_value("split"),
        category_ids=get_common_value("category_ids"),
        labelled=all(part.labelled for part in parts),
        is_clipped=any(part.is_clipped for part in parts),
        metric=get_common_value("metric"),
        intensity=tuple(dict.fromkeys(mapping for part in parts for mapping in part.intensity)),
        notes=tuple(f"{part.name}: {note}" for part in parts for note in part.notes),
    )


def rename_classes(names: Iterable[str], mapping: Mapping[str, str] | None) -> list[str]:
    """Apply `mapping` to `names`.

    A new name joins the unrenamed class that has the same words in another letter case, under
    whichever spelling comes first.
    """
    names = list(names)
    if not mapping:
        return names
    new_names = list(mapping.values())
    indices = match_class_names(names, mapping)
    pairs = list(zip(names, indices, strict=True))
    unrenamed = [name for name, index in pairs if index == NO_MATCH]
    joined = {
        new_name: unrenamed[index]
        for new_name, index in zip(new_names, match_class_names(new_names, unrenamed), strict=True)
        if index != NO_MATCH and fold_word_case(new_name) == fold_word_case(unrenamed[index])
    }
    renamed = [name if index == NO_MATCH else new_names[index] for name, index in pairs]
    first_spellings: dict[str, str] = {}
    return [first_spellings.setdefault(joined.get(name, name), name) for name in renamed]


def deduplicate_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of one class list without repeats. Letter case is significant."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_class_name(name), name)
    return tuple(spellings.values())


def make_ids_unique(ids: Sequence[int | str], paths: Sequence[str]) -> Sequence[int | str]:
    """Return `ids` if they are unique, else the relative paths, else the indices."""
    if len(set(ids)) == len(ids):
        return ids
    if len(set(paths)) < len(paths):
        return list(range(len(paths)))
    prefix_length = count_common_prefix([min(paths), max(paths)])
    start = paths[0].rfind(os.sep, 0, prefix_length) + 1
    return [path[start:] for path in paths]


def compute_offsets(counts: ArrayLike) -> NDArray[np.int64]:
    """Return the [N + 1] cumulative sum of `counts`, starting at 0."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _concatenate_arrays(
    parts: Sequence[ArrayLike], dtype: DTypeLike, *row_shape: int
) -> NDArray[Any]:
    arrays = [np.asarray(part, dtype).reshape(-1, *row_shape) for part in parts]
    return np.concatenate(arrays) if arrays else np.empty((0, *row_shape), dtype)
