"""Validating a builder's annotations against their images, and building the `Dataset`.

N is the image count and B the box count.
"""

import unicodedata
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from daod.data.cache import map_with_cache
from daod.data.classes import find_case_variants
from daod.data.dataset import Dataset, compute_offsets, make_ids_unique
from daod.data.files import get_file_name, get_stem
from daod.data.formats.box_filters import drop_duplicates, select_by_score
from daod.data.formats.builder import (
    MAX_BOXES_PER_IMAGE,
    MAX_COORDINATE,
    DatasetBuilder,
    check_box_count,
)
from daod.data.images import read_image_header
from daod.data.record import ANY_CLASS, Kind, compute_class_key
from daod.utils.errors import UserError

ImageRequirement = Literal["all", "none", "all or none"]

_BORDER_TOLERANCE = 0.01  # px outside the image that cause no warning
_SIZE_TOLERANCE = 2  # px by which a box may exceed an image size and still fit it

# For each EXIF orientation: whether to swap x and y, then to mirror x, and to mirror y.
_EXIF_TRANSFORMS = np.array(
    [(0, 0, 0)] * 2 + [(0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0, 1)],
    dtype=bool,
)


@dataclass(frozen=True)
class ReadOptions:
    """The options that control validation.

    Attributes:
        images: which image files must exist.
        skip_bad: whether to exclude missing and unreadable images.
        sizes: "declared" or "actual": the size that boxes refer to if the two differ.
        min_score: the score threshold for predictions used as labels, if not the default.
        duplicates: "keep" or "drop", if not the format's default.
        is_benchmark: whether the dataset is a named benchmark.
        clip: whether to clip boxes to their image. Reference evaluators do not.
    """

    images: ImageRequirement
    skip_bad: bool
    sizes: str | None
    min_score: float | None = None
    duplicates: str | None = None
    is_benchmark: bool = False
    clip: bool = True


def build_dataset(
    builder: DatasetBuilder, name: str, options: ReadOptions
) -> tuple[Dataset, dict[str, list[int]]]:
    """Validate and correct the builder's contents.

    Returns:
        The dataset, sorted by path, and the image indices of each split.

    Raises:
        UserError: with every error that was recorded or found.
    """
    actual_sizes, orientations, is_usable = _read_image_headers(builder, options)
    is_usable[builder.excluded_images] = False
    declared_sizes = np.frombuffer(builder.declared_sizes).reshape(-1, 2).round()
    sizes = np.where(actual_sizes > 0, actual_sizes, declared_sizes).astype(np.int64)
    image_indices, labels, kinds = np.frombuffer(builder.tags, np.int64).reshape(-1, 3).T
    corners = np.frombuffer(builder.boxes).reshape(-1, 2, 2)  # [B, corner, xy]
    corners = corners.clip(-MAX_COORDINATE, MAX_COORDINATE)
    builder.boxes = builder.boxes[:0]  # frees the memory

    is_flipped = (corners[:, 0, 0] > corners[:, 1, 0]) | (corners[:, 0, 1] > corners[:, 1, 1])
    builder.add_image_note(
        "boxes with corners in the wrong order, reordered", image_indices[is_flipped]
    )
    corners[is_flipped] = np.sort(corners[is_flipped], axis=1)
    if builder.has_normalized_boxes:
        corners *= np.maximum(sizes, 1)[image_indices, None]
    else:
        _check_units(builder, corners, image_indices, sizes)
        _correct_size_mismatches(
            builder, corners, image_indices, declared_sizes, sizes, orientations, options
        )
    is_kept, is_clipped = _check_borders(builder, corners, image_indices, sizes, options)
    is_kept &= select_by_score(builder, image_indices, options.min_score)
    if options.duplicates == "drop" or (options.duplicates is None and builder.drops_duplicates):
        drop_duplicates(builder, corners, is_kept)

    counts = np.bincount(image_indices, minlength=len(sizes))
    for image in np.flatnonzero(counts > MAX_BOXES_PER_IMAGE):
        with builder.collect_errors():
            check_box_count(int(counts[image]), builder.origins[image])
    builder.raise_errors(name)
    for variants in find_case_variants(builder.classes).values():
        description = "classes that differ only in letter case, kept distinct (--map merges them)"
        builder.add_note(description, " and ".join(variants), len(variants))

    keys = [unicodedata.normalize("NFC", path) for path in builder.paths]
    order = sorted(np.flatnonzero(is_usable).tolist(), key=keys.__getitem__)
    new_indices = np.full(len(sizes), -1)
    new_indices[order] = np.arange(len(order))
    rows = np.flatnonzero(is_kept & is_usable[image_indices])
    box_count = len(image_indices)
    sort_keys = new_indices[image_indices[rows]] * box_count + rows  # by image, then file order
    rows = np.sort(sort_keys) % max(box_count, 1)
    counts = np.bincount(new_indices[image_indices[rows]], minlength=len(order))
    paths = [builder.paths[image] for image in order]
    ids = [builder.ids[image] for image in order]
    ids_or_stems = [
        get_stem(path) if image_id is None else image_id
        for image_id, path in zip(ids, paths, strict=True)
    ]
    dataset = Dataset(
        paths=paths,
        ids=make_ids_unique(ids_or_stems, paths),
        sizes=sizes[order],
        offsets=compute_offsets(counts),
        boxes=corners.reshape(-1, 4).take(rows, axis=0),
        labels=labels[rows],
        kinds=np.where(labels == ANY_CLASS, Kind.CROWD, kinds).astype(np.uint8)[rows],
        classes=tuple(builder.classes),
        category_ids=_get_category_ids(builder),
        labelled=builder.labelled,
        is_clipped=is_clipped,
        notes=builder.notes,
    )
    declared_classes = builder.classes[: builder.declared_class_count]
    if undeclared_classes := builder.classes[len(declared_classes) :]:
        # Sort them, so that their labels do not depend on the order of the files.
        sorted_classes = sorted(sorted(undeclared_classes), key=compute_class_key)
        dataset = dataset.with_classes(declared_classes + sorted_classes)
    split_masks = {split: np.isin(order, images) for split, images in builder.split_indices.items()}
    return dataset, {split: np.flatnonzero(mask).tolist() for split, mask in split_masks.items()}


def _read_image_headers(
    builder: DatasetBuilder, options: ReadOptions
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """Return [N, 2] image sizes (0 if unknown), [N] EXIF orientations and an [N] keep mask."""
    present = [image for image in range(len(builder.paths)) if image not in builder.missing_images]
    paths = [builder.paths[image] for image in present]
    results = map_with_cache(
        read_image_header, paths, name="images-1", result_type=tuple[int, int, int]
    )
    headers = np.zeros((len(builder.paths), 3), np.int64)
    pairs = zip(present, results, strict=True)
    unreadable = {image: str(header) for image, header in pairs if isinstance(header, UserError)}
    rows = ((0, 0, 0) if isinstance(header, UserError) else header for header in results)
    headers[present] = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 3)

    bad_images = np.flatnonzero(headers[:, 0] == 0)
    is_usable = np.ones(len(headers), bool)
    if options.images == "all or none" and not present:
        builder.add_image_note(
            "images not found (specify their directory with ,images=DIR)", bad_images
        )
    elif options.images == "none" and not builder.has_normalized_boxes:
        pass  # pixel coordinates need no image
    elif not present and len(bad_images):
        builder.add_error(
            builder.origins[0],
            f"its image {_get_image_name(builder, 0)} is missing, and so are all the dataset's "
            f"images ({len(bad_images):,}). Specify their directory by adding ,images=DIR to the "
            "DATA string",
        )
    elif options.skip_bad:
        builder.add_image_note("missing or unreadable images, excluded", bad_images)
        is_usable[bad_images] = False
    else:
        builder.image_errors += [
            unreadable.get(image)
            or f"{builder.origins[image]}: its image {_get_image_name(builder, image)} is missing."
            for image in bad_images.tolist()
        ]
    return headers[:, :2], headers[:, 2], is_usable


def _get_image_name(builder: DatasetBuilder, image: int) -> str:
    return builder.missing_images.get(image) or get_file_name(builder.paths[image])


def _check_units(
    builder: DatasetBuilder,
    corners: NDArray[np.float64],
    image_indices: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> None:
    """Record an error if a format that uses pixels has normalized coordinates."""
    if len(corners) and corners.max() <= 1.01 and (corners % 1).any() and sizes.max() > 4:
        builder.add_error(
            builder.origins[image_indices[0]],
            "every box lies within the first pixel, so these look like fractions of the image. "
            "This format needs pixels: multiply them by the width and height",
        )


def _correct_size_mismatches(
    builder: DatasetBuilder,
    corners: NDArray[np.float64],
    image_indices: NDArray[np.int64],
    declared_sizes: NDArray[np.float64],
    sizes: NDArray[np.int64],
    orientations: NDArray[np.int64],
    options: ReadOptions,
) -> None:
    """Transform `corners` in place for images whose declared size is not their actual size."""
    is_mismatched = (declared_sizes > 0).all(1) & (declared_sizes != sizes).any(1)
    if not is_mismatched.any():
        return
    max_coordinates = np.zeros(declared_sizes.shape)
    np.maximum.at(max_coordinates, image_indices, corners[:, 1])
    fits_declared, fits_actual = (
        (max_coordinates <= size + _SIZE_TOLERANCE).all(1) for size in (declared_sizes, sizes)
    )

    # A tool that ignores EXIF declares the stored size and annotates the stored pixels.
    # The same then holds for flipped images, whose size does not reveal it.
    is_transposed = (orientations >= 5) & (sizes[:, 0] != sizes[:, 1])
    needs_rotation = is_transposed & (declared_sizes == sizes[:, ::-1]).all(1)
    if (needs_rotation & fits_actual & ~fits_declared).any():  # only the size ignores EXIF
        needs_rotation &= ~fits_actual
    if needs_rotation.any() and (needs_rotation == is_transposed).all():
        needs_rotation |= orientations > 1
    rows = np.flatnonzero(needs_rotation[image_indices])
    transforms = _EXIF_TRANSFORMS[orientations[image_indices[rows]], None]
    transposed_corners = np.where(transforms[..., :1], corners[rows, :, ::-1], corners[rows])
    corners[rows] = np.sort(
        np.where(
            transforms[..., 1:],
            sizes[image_indices[rows], None] - transposed_corners,
            transposed_corners,
        ),
        1,
    )
    builder.add_image_note(
        "images labelled before their EXIF rotation, boxes rotated", np.flatnonzero(needs_rotation)
    )

    is_mismatched &= ~needs_rotation
    scales = np.where(is_mismatched[:, None], sizes / np.maximum(declared_sizes, 1), 1)
    if options.sizes == "stated" or builder.trusts_declared_sizes:
        corners *= scales[image_indices, None]
        builder.add_image_note(
            "images resized since labelling, boxes scaled", np.flatnonzero(is_mismatched)
        )
        return
    builder.add_image_note(
        "incorrect stated image sizes, replaced by the actual sizes", np.flatnonzero(is_mismatched)
    )
    if options.sizes is not None:
        return
    is_ambiguous = (
        is_mismatched
        & fits_declared
        & max_coordinates.any(1)
        & (abs(declared_sizes - sizes) > _SIZE_TOLERANCE).any(1)
    )
    # Boxes that overflow a declared size disprove it, for all images with the same two sizes.
    _, size_pairs = np.unique(np.hstack([declared_sizes, sizes]), axis=0, return_inverse=True)
    size_pairs = size_pairs.ravel()
    is_disproved = np.isin(size_pairs, size_pairs[is_mismatched & fits_actual & ~fits_declared])
    if options.is_benchmark and is_mismatched.mean() < 0.5:  # errors of the official files
        is_disproved[:] = True
    overflows = (max_coordinates > 1.1 * sizes + _SIZE_TOLERANCE).any(1)
    if len(images := np.flatnonzero(is_ambiguous & (overflows | ~is_disproved))):
        image = int(images[0])
        width, height = sizes[image]
        declared_width, declared_height = declared_sizes[image]
        only = "only " if overflows[image] else ""
        builder.add_error(
            builder.origins[image],
            f"{_get_image_name(builder, image)} is {width}x{height}, but its boxes fit {only}the "
            f"stated {declared_width:.0f}x{declared_height:.0f} (affected images: "
            f"{len(images):,}). If they were resized after labelling, add ,sizes=stated to the "
            "DATA string to scale the boxes; if the stated sizes are wrong, add ,sizes=actual",
        )


def _check_borders(
    builder: DatasetBuilder,
    corners: NDArray[np.float64],
    image_indices: NDArray[np.int64],
    sizes: NDArray[np.int64],
    options: ReadOptions,
) -> tuple[NDArray[np.bool_], bool]:
    """Clip `corners` in place if `options.clip` is set.

    Returns:
        [B] which boxes still have an area, and whether any box was clipped.
    """
    is_outside, is_kept = np.zeros(len(corners), bool), np.ones(len(corners), bool)
    for axis in (0, 1):
        limit = np.where(sizes[:, axis] > 0, sizes[:, axis], np.inf)[image_indices]
        low, high = corners[:, 0, axis], corners[:, 1, axis]
        is_outside |= (low < -_BORDER_TOLERANCE) | (high > limit + _BORDER_TOLERANCE)
        if options.clip:
            low.clip(0, limit, out=low)
            high.clip(0, limit, out=high)
        is_kept &= low < high
    outcome = "clipped" if options.clip else "not clipped for scoring"
    builder.add_image_note(
        f"boxes crossing the image border, {outcome}", image_indices[is_outside & is_kept]
    )
    dropped = "empty or outside the image" if options.clip else "empty"
    builder.add_image_note(f"boxes that are {dropped}, dropped", image_indices[~is_kept])
    return is_kept, options.clip and bool(is_outside.any())


def _get_category_ids(builder: DatasetBuilder) -> tuple[int, ...] | None:
    """Return the files' category ids if they map one-to-one to the classes."""
    ids_by_class = [builder.category_ids.get(label, set()) for label in range(len(builder.classes))]
    ids = tuple(category_id for class_ids in ids_by_class for category_id in class_ids)
    is_one_to_one = len(set(ids)) == len(ids) == len(ids_by_class) and all(ids_by_class)
    return ids if ids and is_one_to_one else None
