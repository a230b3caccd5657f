"""The dataset statistics of `daod inspect`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageStat

from daod.data.classes import NO_MATCH, check_classes, match_class_names, merge_class_lists
from daod.data.dataset import Dataset, rename_classes
from daod.data.discovery.opening import open_splits
from daod.data.files import path_exists
from daod.data.formats.layout import UNSPLIT
from daod.data.images import read_image
from daod.data.overlap import find_shared_images
from daod.data.path_names import normalize_split_name
from daod.data.record import ANY_CLASS, Kind

PERCENTILES = (10, 50, 90)
_MAX_SAMPLED_IMAGES = 48  # for the color statistics


@dataclass(frozen=True)
class InspectedDataset:
    """A dataset with each image once, and its splits by name."""

    dataset: Dataset
    splits: dict[str, Dataset]

    def get_splits(self, *roles: str) -> dict[str, Dataset]:
        """Return the splits whose normalized name is in `roles`."""
        return {
            name: subset
            for name, subset in self.splits.items()
            if normalize_split_name(name) in roles
        }


def open_for_inspection(
    specs: Sequence[str],
    *,
    data_root: Path | None = None,
    classes: Sequence[str] | None = None,
    mapping: Mapping[str, str] | None = None,
) -> list[InspectedDataset]:
    """Open all splits of each dataset. Labels are read even if every image is missing."""
    opened = [
        open_splits(spec, role="all", data_root=data_root, labels=True, images="all or none")
        for spec in specs
    ]
    check_classes(
        classes,
        merge_class_lists(rename_classes(dataset.classes, mapping) for dataset, _ in opened),
    )
    datasets = []
    for original, split_indices in opened:
        dataset = (
            original.with_classes(classes, mapping)
            if original.classes and (classes or mapping)
            else original
        )
        splits = {
            name: dataset.select(rows) for name, rows in split_indices.items() if name != UNSPLIT
        }
        datasets.append(InspectedDataset(dataset, splits))
    return datasets


def describe_dataset(inspected: InspectedDataset) -> dict[str, Any]:
    """Return counts, sizes, warnings, and the overlap of training and evaluation splits."""
    dataset = inspected.dataset
    box_sizes = _compute_box_sizes(dataset)
    sizes = Counter(zip(*dataset.sizes[dataset.sizes.all(1)].T.tolist(), strict=True))
    has_size = ~np.isnan(box_sizes)
    overlaps = [
        _find_overlap(train_name, train_data, eval_name, eval_data)
        for train_name, train_data in inspected.get_splits("train", "trainval").items()
        for eval_name, eval_data in inspected.get_splits("val", "test").items()
        if (normalize_split_name(train_name), normalize_split_name(eval_name))
        != ("trainval", "val")
    ]
    return {
        "name": dataset.name,
        "format": dataset.format,
        **_count_annotations(dataset),
        "splits": {name: _count_annotations(subset) for name, subset in inspected.splits.items()},
        "image_sizes": [
            {"width": width, "height": height, "images": count}
            for (width, height), count in sizes.most_common(3)
        ],
        "box_sizes": {
            name: np.percentile(box_sizes[rows], PERCENTILES).round(1).tolist()
            for label, name in enumerate(dataset.classes)
            if len(rows := np.flatnonzero((dataset.labels == label) & has_size))
        },
        "repairs": list(dataset.notes),
        "overlaps": list(filter(None, overlaps)),
    }


def compare_datasets(source: InspectedDataset, target: InspectedDataset) -> dict[str, Any]:
    """Return the differences between two domains. An unavailable statistic is None."""

    def find_unmatched_classes(train_subset: Dataset, eval_subset: Dataset) -> list[str]:
        pairs = zip(
            train_subset.classes,
            match_class_names(train_subset.classes, eval_subset.classes),
            strict=True,
        )
        return [name for name, index in pairs if eval_subset.classes and index == NO_MATCH]

    train_data = source.get_splits("train", "trainval") or {"images": source.dataset}
    eval_data = target.get_splits("val", "test") or {"images": target.dataset}
    overlaps = [
        _find_overlap(
            f"the source's {train_name}", train_subset, f"the target's {eval_name}", eval_subset
        )
        for train_name, train_subset in train_data.items()
        for eval_name, eval_subset in eval_data.items()
    ]
    return {
        "only_in_source": find_unmatched_classes(source.dataset, target.dataset),
        "only_in_target": find_unmatched_classes(target.dataset, source.dataset),
        "source": _compute_domain_statistics(source.dataset),
        "target": _compute_domain_statistics(target.dataset),
        "overlaps": list(filter(None, overlaps)),
    }


def _count_annotations(dataset: Dataset) -> dict[str, Any]:
    def count_by_class(rows: NDArray[np.bool_]) -> dict[str, int]:
        counts = np.bincount(dataset.labels[rows] - ANY_CLASS, minlength=len(dataset.classes) + 1)
        return dict(zip(("(any class)", *dataset.classes), counts.tolist(), strict=True))

    is_object = dataset.kinds != Kind.CROWD
    return {
        "images": len(dataset),
        "images_without_objects": len(dataset)
        - int(np.count_nonzero(np.bincount(dataset.box_image_indices[is_object]))),
        "boxes": dict(list(count_by_class(is_object).items())[1:]),
        "difficult": {
            name: count
            for name, count in count_by_class(dataset.kinds == Kind.DIFFICULT).items()
            if count
        },
        "ignored": {name: count for name, count in count_by_class(~is_object).items() if count},
    }


def _compute_box_sizes(dataset: Dataset) -> NDArray[np.float64]:
    """Return [B] sqrt(area) of each box; NaN for crowd regions and unknown image sizes."""
    box_sizes = np.sqrt((dataset.boxes[:, 2:] - dataset.boxes[:, :2]).prod(1))
    has_size = dataset.sizes[dataset.box_image_indices, 0] > 0
    return np.where((dataset.kinds != Kind.CROWD) & has_size, box_sizes, np.nan)


def _compute_domain_statistics(dataset: Dataset) -> dict[str, float | None]:
    shorter_sides = np.where(dataset.sizes.all(1), dataset.sizes.min(1), np.nan)
    color_statistics = []
    for path in filter(path_exists, dataset.sample_evenly(_MAX_SAMPLED_IMAGES).paths):
        image = read_image(Path(path), min_size=(128, 128), intensity=dataset.intensity)
        image.thumbnail((128, 128))
        gray, hsv = (ImageStat.Stat(image.convert(mode)) for mode in ("L", "HSV"))
        color_statistics.append((gray.mean[0], gray.stddev[0], hsv.mean[1]))
    brightness, contrast, saturation = np.reshape(color_statistics, (-1, 3)).T * 100 / 255
    object_counts = np.bincount(
        dataset.box_image_indices[dataset.kinds != Kind.CROWD], minlength=len(dataset)
    )
    columns = {
        "shorter_side_px": shorter_sides,
        "object_size_percent": 100
        * _compute_box_sizes(dataset)
        / shorter_sides[dataset.box_image_indices],
        "objects_per_image": object_counts[object_counts > 0],
        "brightness_percent": brightness,
        "contrast_percent": contrast,
        "saturation_percent": saturation,
    }
    return {
        name: None if np.isnan(values).all() else round(float(np.nanmedian(values)), 1)
        for name, values in columns.items()
    }


def _find_overlap(
    train_name: str, train_data: Dataset, eval_name: str, eval_data: Dataset
) -> dict[str, Any] | None:
    paths = list(map(str, find_shared_images(eval_data, train_data)))
    return {"trained": train_name, "scored": eval_name, "images": paths} if paths else None
