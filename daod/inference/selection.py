"""Ranking unlabelled images for labelling, from their detections and their appearance.

An image's priority is the product of its uncertainty, its typicality, and its distance from the
images that are already selected. Time is linear in the image count for each selected image.

Shapes: N images, K classes, F features.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from daod.evaluation import Detections

DUPLICATE_SIMILARITY = 0.7  # the correlation of two thumbnails' gradients

_THUMBNAIL_SIDE = 16
_GRID_SIDE = 4  # of the appearance features
_SIZE_BIN_EDGES = (1 / 32, 1 / 8)  # a box's size, as a fraction of the image's
_MAX_CLASS_WEIGHT = 4
_MIN_RELATIVE_UNCERTAINTY = 0.05  # an image without detections may have missed objects
_MAX_REFERENCE_COUNT = 256  # the images that typicality is measured against


class ImageSummary(NamedTuple):
    """What the ranking keeps of an image."""

    thumbnail: np.ndarray  # [side, side, 3] uint8
    size: tuple[int, int]  # (width, height)
    detections: Detections

    @classmethod
    def from_image(cls, image: Image.Image, detections: Detections) -> "ImageSummary":
        thumbnail = image.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
        return cls(np.asarray(thumbnail.convert("RGB")), image.size, detections)


class RankedImage(NamedTuple):
    image_index: int
    uncertainty: float  # about the number of detections that could be right or wrong
    is_near_duplicate: bool  # of an image with a higher rank, or of a labelled one


def rank_images(
    images: Sequence[ImageSummary],
    class_count: int,
    count: int,
    labelled: Sequence[ImageSummary] = (),
) -> list[RankedImage]:
    """Greedily select up to `count` of `images`, best first.

    A near-duplicate is selected only if no other image remains, as with a fixed camera. An
    identical image is never selected.

    Args:
        labelled: images that count as already selected.
    """
    all_images = [*images, *labelled]
    thumbnails = np.stack([image.thumbnail for image in all_images])
    gradients = _compute_unit_gradients(thumbnails)
    _, content_ids = np.unique(thumbnails.reshape(len(thumbnails), -1), axis=0, return_inverse=True)
    histograms = np.stack([_compute_histogram(image, class_count) for image in all_images])
    features = np.hstack([_standardize(_pool_thumbnails(thumbnails)), _standardize(histograms)])

    uncertainties = _compute_uncertainties(all_images, class_count)
    floor = _MIN_RELATIVE_UNCERTAINTY * uncertainties.mean() or 1
    values: np.ndarray = np.sqrt((uncertainties + floor) * _compute_typicalities(features))

    novelties = np.ones(len(all_images))
    is_available = np.ones(len(all_images), bool)
    is_near_duplicate = np.zeros(len(all_images), bool)

    def mark_selected(index: int) -> None:
        np.minimum(novelties, 1 - _compute_similarities(features, index), out=novelties)
        is_available[content_ids == content_ids[index]] = False
        is_near_duplicate[gradients @ gradients[index] >= DUPLICATE_SIMILARITY] = True

    for index in range(len(images), len(all_images)):
        mark_selected(index)
    ranked: list[RankedImage] = []
    while len(ranked) < count and is_available.any():
        is_distinct = is_available & ~is_near_duplicate
        candidates = np.flatnonzero(is_distinct if is_distinct.any() else is_available)
        index = int(candidates[np.argmax((values * novelties)[candidates])])
        ranked.append(RankedImage(index, float(uncertainties[index]), not is_distinct[index]))
        mark_selected(index)
    return ranked


def _compute_uncertainties(images: Sequence[ImageSummary], class_count: int) -> np.ndarray:
    """Return [N] the sum of 4 p (1 - p) over the detections, weighted towards rare classes."""
    expected_counts = np.ones(class_count)
    variances = np.zeros((len(images), class_count), np.float32)
    for index, (_, _, (_, scores, labels)) in enumerate(images):
        expected_counts += np.bincount(labels, scores, class_count)
        variances[index] = np.bincount(labels, 4 * scores * (1 - scores), class_count)
    class_weights: np.ndarray = np.sqrt(expected_counts.max() / expected_counts)
    return variances @ class_weights.clip(max=_MAX_CLASS_WEIGHT)


def _compute_histogram(image: ImageSummary, class_count: int) -> np.ndarray:
    """Return the square roots of the expected object counts, by class and by size."""
    boxes, scores, labels = image.detections
    areas: np.ndarray = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / np.prod(image.size)
    size_bins = np.digitize(areas, np.square(_SIZE_BIN_EDGES))
    by_size = np.bincount(size_bins, scores, len(_SIZE_BIN_EDGES) + 1)
    return np.sqrt(np.concatenate([np.bincount(labels, scores, class_count), by_size]))


def _pool_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return [N, F]: the mean colour and the contrast of each cell of a grid."""
    cell_side = _THUMBNAIL_SIDE // _GRID_SIDE
    cells = thumbnails.reshape(len(thumbnails), _GRID_SIDE, cell_side, _GRID_SIDE, cell_side, 3)
    means: np.ndarray = cells.mean(axis=(2, 4), dtype=np.float32)
    deviations: np.ndarray = cells.std(axis=(2, 4), dtype=np.float32)
    return np.concatenate([means, deviations], axis=-1).reshape(len(thumbnails), -1)


def _compute_unit_gradients(thumbnails: np.ndarray) -> np.ndarray:
    """Return [N, F] unit vectors that do not depend on brightness, contrast or a smooth ramp."""
    intensities: np.ndarray = thumbnails.mean(axis=-1, dtype=np.float32)
    parts = []
    for axis, other_axis in ((1, 2), (2, 1)):
        differences: np.ndarray = np.diff(intensities, axis=axis)
        differences -= differences.mean(axis=other_axis, keepdims=True)  # removes a horizon
        parts.append(differences.reshape(len(thumbnails), -1))
    gradients = np.hstack(parts)
    return gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(min=1e-3)


def _standardize(features: np.ndarray) -> np.ndarray:
    """Centre `features` [N, F], and scale them to a total variance of 1/4.

    With two such blocks, the mean squared distance between two images is 1.
    """
    centred: np.ndarray = (features - features.mean(axis=0)).astype(np.float32)
    return centred / max(2 * float(np.sqrt(centred.var(axis=0).sum())), 1e-6)


def _compute_similarities(features: np.ndarray, index: int) -> np.ndarray:
    """Return [N] the Gaussian kernel between every image and image `index`."""
    differences = features - features[index]
    return np.exp(-2 * np.einsum("nf,nf->n", differences, differences))


def _compute_typicalities(features: np.ndarray) -> np.ndarray:
    """Return [N] a kernel density estimate, which is low for an outlier."""
    stride = math.ceil(len(features) / _MAX_REFERENCE_COUNT)
    references = range(0, len(features), stride)
    densities = np.zeros(len(features))
    for index in references:
        densities += _compute_similarities(features, index)
    return densities / len(references)
