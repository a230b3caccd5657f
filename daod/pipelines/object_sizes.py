"""Input sizes, scales, crops and anchors that suit the sizes of the objects.

An object's size is the square root of its area, in pixels of the resized image.
"""

import numpy as np

from daod.data import Dataset, Kind
from daod.detector import SourceStatistics
from daod.inference.pseudo_labels import find_incomplete_classes
from daod.utils.geometry import PAD_MULTIPLE

AnchorSizes = tuple[tuple[float, ...], ...]

MIN_DETECTABLE_SIZE = 16  # every run upscales its images until small objects have this size
_PREFERRED_SIZE = 28  # of small objects, where the scale is selected automatically
_PREFERRED_PSEUDO_LABEL_SIZE = 38  # of the 10th percentile of the pseudo-labels
_MIN_SCALE, _MAX_SCALE = 0.75, 2.0
_MAX_INPUT_SIZE = 2048
_MAX_UPSCALING = 2.0  # relative to an image's original resolution
_MAX_CROP_GROWTH = 1.5  # the factor by which a crop may grow to contain large objects
_MIN_VISIBLE_FRACTION = 2 / 3  # of an elongated object's length, in a crop
_MIN_OBJECT_COUNT = 5  # of a class, to estimate its object sizes
_MAX_QUARTILE_RATIO = 1.8  # of a class's object sizes, for it to have a typical size


def compute_object_sizes(
    dataset: Dataset, size: int, max_size: int, *, min_length_fraction: float = 0
) -> dict[int, np.ndarray]:
    """Return the object sizes by class, for the classes that have enough objects.

    Args:
        min_length_fraction: a lower bound on each size, as a fraction of the box's longer side.
    """
    scales = np.minimum(size / dataset.sizes.min(1), max_size / dataset.sizes.max(1))
    sides = dataset.boxes[:, 2:] - dataset.boxes[:, :2]
    original_sizes = np.maximum(np.sqrt(sides.prod(1)), min_length_fraction * sides.max(1))
    sizes = original_sizes * scales[dataset.box_image_indices]
    labels = np.where(dataset.kinds == Kind.OBJECT, dataset.labels, -1)
    sizes_by_class = {label: sizes[labels == label] for label in range(len(dataset.classes))}
    return {
        label: class_sizes
        for label, class_sizes in sizes_by_class.items()
        if len(class_sizes) >= _MIN_OBJECT_COUNT
    }


def compute_small_object_size(dataset: Dataset, size: int, max_size: int) -> float | None:
    """Return the minimum over the classes of the lower quartile of the object sizes."""
    sizes_per_class = compute_object_sizes(dataset, size, max_size).values()
    return min((float(np.quantile(sizes, 0.25)) for sizes in sizes_per_class), default=None)


def round_to_pad_multiple(size: float) -> int:
    return max(round(size / PAD_MULTIPLE), 1) * PAD_MULTIPLE


def _compute_large_object_size(dataset: Dataset, size: int, max_size: int) -> float:
    """Return the maximum over the classes of the upper quartile of the object sizes."""
    sizes_by_class = compute_object_sizes(
        dataset, size, max_size, min_length_fraction=_MIN_VISIBLE_FRACTION
    )
    return max((float(np.quantile(sizes, 0.75)) for sizes in sizes_by_class.values()), default=1)


def _compute_max_scale(dataset: Dataset, size: int, max_size: int, crop_size: int) -> float:
    """Return the scale above which the crops or the images would be too large."""
    large_size = _compute_large_object_size(dataset, size, max_size)
    crop_scale_limit = _MAX_CROP_GROWTH * crop_size / large_size
    max_input_size = min(_MAX_UPSCALING * float(np.median(dataset.sizes.min(1))), _MAX_INPUT_SIZE)
    return max(min(crop_scale_limit, max_input_size / size), 1)


def compute_crop_size(dataset: Dataset, size: int, max_size: int, crop_size: int) -> int:
    """Return `crop_size`, increased if necessary to contain the large objects."""
    large_size = _compute_large_object_size(dataset, size, max_size)
    return max(crop_size, round_to_pad_multiple(min(large_size, size)))


def compute_min_input_size(dataset: Dataset, size: int, max_size: int) -> int:
    """Return `size`, increased if necessary to make the small objects detectable."""
    small_size = compute_small_object_size(dataset, size, max_size) or MIN_DETECTABLE_SIZE
    scale = min(MIN_DETECTABLE_SIZE / small_size, _compute_max_scale(dataset, size, max_size, size))
    return max(round_to_pad_multiple(scale * size), size) if scale > 1 else size


def compute_small_object_scale(
    dataset: Dataset,
    size: int,
    max_size: int,
    crop_size: int,
    *,
    source: SourceStatistics | None = None,
) -> float | None:
    """Return the scale that gives small objects their preferred size, or None for too few objects.

    Args:
        source: the teacher's source statistics, if `dataset` has pseudo-labels. These omit objects
            too small to detect, so the scale has a margin, and is at least 1 if a class is missing.
    """
    if (small_size := compute_small_object_size(dataset, size, max_size)) is None:
        return None
    scale = _PREFERRED_SIZE / small_size
    if source is not None:
        sizes_by_class = compute_object_sizes(dataset, size, max_size)
        lowest_decile = float(np.quantile(np.concatenate(list(sizes_by_class.values())), 0.1))
        scale = max(scale, _PREFERRED_PSEUDO_LABEL_SIZE / lowest_decile)
        has_missing_class = len(sizes_by_class) < len(source.classes)
        if has_missing_class or find_incomplete_classes(dataset, source).any():
            scale = max(scale, 1)
    max_scale = min(_MAX_SCALE, _compute_max_scale(dataset, size, max_size, crop_size))
    return min(max(scale, _MIN_SCALE), max_scale)


def compute_scale_ratio(
    source: dict[int, np.ndarray], target: dict[int, np.ndarray]
) -> float | None:
    """Return the weighted geometric mean over the classes of target size / source size."""
    shared_labels = sorted(source.keys() & target.keys())
    if not shared_labels:
        return None
    log_ratios = [
        np.log(np.median(target[label]) / np.median(source[label])) for label in shared_labels
    ]
    weights = [len(target[label]) ** 0.5 for label in shared_labels]
    return float(np.exp(np.average(log_ratios, weights=weights)))


def have_typical_sizes(sizes: dict[int, np.ndarray]) -> bool:
    """Return whether the object sizes vary little within most classes, as in microscopy."""
    quartile_ratios = [
        np.divide(*np.percentile(class_sizes, [75, 25])) for class_sizes in sizes.values()
    ]
    return bool(quartile_ratios and np.median(quartile_ratios) < _MAX_QUARTILE_RATIO)


def rescale_anchors(sizes: AnchorSizes, min_size: float, max_size: float) -> list[list[int]]:
    """Map anchor `sizes` log-linearly onto the range from `min_size` to `max_size`."""
    logs = np.log(sizes)
    rescaled_logs = np.interp(logs, (logs.min(), logs.max()), np.log([min_size, max_size]))
    return np.exp(rescaled_logs).round().astype(int).tolist()


def extend_anchors_to_small_objects(
    sizes: AnchorSizes, small_size: float | None
) -> list[list[int]] | None:
    """Return anchor sizes that start at `small_size`, or None if `sizes` already cover it."""
    if small_size is None or small_size >= 0.75 * np.min(sizes) or not np.ptp(sizes):
        return None
    return rescale_anchors(sizes, max(small_size, 8), float(np.max(sizes)))
