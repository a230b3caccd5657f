"""Selecting the input size at which a detector predicts, from unlabelled target images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daod.data import Dataset, Kind
from daod.detector import Detector, SourceStatistics
from daod.evaluation import Detections, score
from daod.evaluation.detections import compute_overlaps, concatenate_detections
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset
from daod.inference.tta import View, fuse_detections, get_scale_pair, predict_with_tta
from daod.pipelines.object_sizes import (
    compute_object_sizes,
    compute_small_object_scale,
    round_to_pad_multiple,
)

# Candidate factors on a detector's input size. The first is the one that it trained for.
_CANDIDATE_SCALES = (1.0, 0.5, 0.63, 0.8, 1.25, 1.6, 2.0)
_MAX_TEACHER_SCALE = 1.5  # the cost of attention grows with the square of the image area
_PYRAMID_SCALES = tuple(_MAX_TEACHER_SCALE / 2**octave for octave in range(3))
_PYRAMID_IMAGE_COUNT = 16
_LARGE_OBJECT_QUANTILE = 0.9
_TRAINED_SCALE_QUANTILE = 0.8  # of the training scales, which are log-uniform
_AGREEMENT_IMAGE_COUNT = 24
_MIN_AGREEMENT_GAIN = 2.0  # in AP50, to move a detector from the size that it trained for

# A detector that was pretrained on many scales runs at the lowest one that suits small objects.
_MIN_PRETRAINED_SCALE = 0.5
_PRETRAINED_IMAGE_COUNT = 8
_PRETRAINED_SMALL_OBJECT_SIZE = 64  # in pixels, of the lower quartile of the object sizes


def compute_pretrained_scale(labelled: Dataset, detector: Detector) -> float:
    """Return the factor on a pretrained detector's input size for the objects of `labelled`."""
    config = detector.config
    one_class = replace(labelled, labels=np.zeros_like(labelled.labels))
    sizes = compute_object_sizes(one_class, config.size, config.max_size)
    if not sizes:
        return 1.0
    scale = _PRETRAINED_SMALL_OBJECT_SIZE / float(np.quantile(sizes[0], 0.25))
    return min(max(scale, _MIN_PRETRAINED_SCALE), 1.0)


def estimate_pretrained_size(detector: Detector, target: Dataset, precision: str) -> int:
    """Return the input size for the objects that `detector` finds in `target` at its own size."""
    images = target.sample_evenly(_PRETRAINED_IMAGE_COUNT)
    detections = predict_with_tta(detector, images, [View()], precision)
    labelled = build_pseudo_labelled_dataset(images, detections, detector.classes)
    return round_to_pad_multiple(
        detector.config.size * compute_pretrained_scale(labelled, detector)
    )


def estimate_teacher_size(
    detector: Detector,
    *,
    source: Dataset,
    source_size_limits: tuple[int, int],
    source_scale_range: tuple[float, float],
    target: Dataset,
    crop: int,
    precision: str,
) -> int:
    """Return the input size for the small target objects, within the trained scales.

    The target's object sizes are those detected at any level of an image pyramid. A single scale
    that is too large splits objects into fragments, which then seem to need a larger scale still.

    Args:
        detector: trained on `source`.
        source_size_limits: the size and max_size of the source's images in that training.
        source_scale_range: the range of the scales that it applied to them.
        crop: the side of its training crops.
    """
    config, images = detector.config, target.sample_evenly(_PYRAMID_IMAGE_COUNT)
    levels = [
        predict_with_tta(detector, images, get_scale_pair(scale), precision)
        for scale in _PYRAMID_SCALES
    ]
    detections = [
        fuse_detections([concatenate_detections(per_level)])
        for per_level in zip(*levels, strict=True)
    ]
    labelled = build_pseudo_labelled_dataset(images, detections, detector.classes)
    statistics = SourceStatistics.from_dataset(source, *source_size_limits)
    scale = (
        compute_small_object_scale(labelled, config.size, config.max_size, crop, source=statistics)
        or 1
    )
    source_sizes = compute_object_sizes(source, *source_size_limits)
    size_ratios = [
        sizes / np.quantile(source_sizes[label], _LARGE_OBJECT_QUANTILE)
        for label, sizes in compute_object_sizes(labelled, config.size, config.max_size).items()
        if label in source_sizes
    ]
    if size_ratios:
        size_ratio = float(np.quantile(np.concatenate(size_ratios), _LARGE_OBJECT_QUANTILE))
        min_scale, max_scale = source_scale_range
        trained_scale = min_scale * (max_scale / min_scale) ** _TRAINED_SCALE_QUANTILE
        scale = min(scale, trained_scale / size_ratio)
    return round_to_pad_multiple(
        config.size * min(max(scale, _PYRAMID_SCALES[-1]), _MAX_TEACHER_SCALE)
    )


def select_detector_size(detector: Detector, labelled: Dataset, precision: str) -> int:
    """Return the input size at which `detector` agrees best with the pseudo-labels of `labelled`.

    Its own size is kept unless another scores clearly higher. The detector must not have trained
    on these pseudo-labels, or it would agree best at the size at which their teacher ran.
    """
    images, size = labelled.sample_evenly(_AGREEMENT_IMAGE_COUNT), detector.config.size
    if not (images.kinds == Kind.OBJECT).any():
        return size
    scores = [
        _score_detections(predict_with_tta(detector, images, [View(scale)], precision), images)
        for scale in _CANDIDATE_SCALES
    ]
    scores[0] += _MIN_AGREEMENT_GAIN
    return round(size * _CANDIDATE_SCALES[scores.index(max(scores))])


def _score_detections(detections: Sequence[Detections], labelled: Dataset) -> float:
    """Return the AP50 against pseudo-labels, without the small detections that match none of them.

    Those are mostly objects that the teacher missed. As false positives, they would favour an
    input size at which the detector misses them too.
    """
    sizes = _compute_relative_sizes(labelled.boxes, labelled.sizes[labelled.box_image_indices])
    min_sizes = np.zeros(len(labelled.classes))
    is_object = labelled.kinds == Kind.OBJECT
    for label in np.unique(labelled.labels[is_object]):
        min_sizes[label] = np.median(sizes[is_object & (labelled.labels == label)])
    counted = []
    for image_detections, record in zip(detections, labelled, strict=True):
        image_size = np.array([[record.width, record.height]])
        sizes = _compute_relative_sizes(image_detections.boxes, image_size)
        is_matched = (compute_overlaps(image_detections, record) >= 0.5).any(1)
        is_large = sizes >= min_sizes[image_detections.labels]
        counted.append(image_detections.select(is_matched | is_large))
    return score(labelled, counted, labelled.classes, metric="voc").ap50


def _compute_relative_sizes(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return the square root of each box's area, as a fraction of its image's shorter side."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) / image_sizes.min(1)
