"""The summary of a detector's training set that its model file stores."""

from typing import Self

import msgspec
import numpy as np

from daod.data import Dataset, Kind

SIZE_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
_LARGE_IMAGE_QUANTILE = 0.99


class ImageSizes(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes of a dataset's images before resizing, from which `--tile auto` decides.

    Attributes:
        median: the medians of the shorter and of the longer side.
        max_area: in pixels, without the largest 1% of the images.
    """

    median: tuple[int, int]
    max_area: int

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        shorter_side, longer_side = np.median(np.sort(dataset.sizes, axis=1), axis=0)
        max_area = np.quantile(dataset.sizes.prod(1), _LARGE_IMAGE_QUANTILE)
        return cls(median=(int(shorter_side), int(longer_side)), max_area=int(max_area))


class SourceStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """Object counts and sizes of the source dataset, for stages that run without it.

    Attributes:
        classes: the class names.
        image_count: the number of images.
        object_counts: per class, without crowd and difficult regions.
        size_quantiles: per class, the `SIZE_QUANTILES` of the square root of the box area, in
            pixels of the resized image. Empty for a class with no objects.
        image_sizes, target_image_sizes: of the source, and of the target if the run had one. None
            in older model files.
    """

    classes: tuple[str, ...]
    image_count: int
    object_counts: tuple[int, ...]
    size_quantiles: tuple[tuple[float, ...], ...]
    image_sizes: ImageSizes | None = None
    target_image_sizes: ImageSizes | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, size: int, max_size: int) -> Self:
        """Summarize `dataset`, with its images resized to the shorter side `size`."""
        image_scales = np.minimum(size / dataset.sizes.min(1), max_size / dataset.sizes.max(1))
        areas = (dataset.boxes[:, 2:] - dataset.boxes[:, :2]).prod(1)
        object_sizes = np.sqrt(areas) * image_scales[dataset.box_image_indices]
        labels = np.where(dataset.kinds == Kind.OBJECT, dataset.labels, -1)
        class_sizes = [object_sizes[labels == label] for label in range(len(dataset.classes))]
        return cls(
            classes=tuple(dataset.classes),
            image_count=len(dataset),
            object_counts=tuple(map(len, class_sizes)),
            size_quantiles=tuple(
                tuple(np.quantile(sizes, SIZE_QUANTILES).tolist()) if len(sizes) else ()
                for sizes in class_sizes
            ),
            image_sizes=ImageSizes.from_dataset(dataset),
        )

    def with_target(self, target: Dataset | None) -> Self:
        """Return a copy with the image sizes of `target`, if there is one."""
        if target is None:
            return self
        return msgspec.structs.replace(self, target_image_sizes=ImageSizes.from_dataset(target))
