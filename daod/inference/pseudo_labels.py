"""Converting detections into pseudo-labels.

Detections above their class's score threshold become objects. Those from `IGNORE_THRESHOLD` up to
it become ignore regions, not negatives.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daod.data import Dataset, Kind
from daod.detector import SourceStatistics
from daod.evaluation import Detections
from daod.evaluation.detections import concatenate_detections
from daod.evaluation.voc import rank_detections
from daod.inference.tta import fuse_detections

IGNORE_THRESHOLD = 0.1
_MIN_CLASS_THRESHOLD, _MAX_CLASS_THRESHOLD = 0.3, 0.5
_IGNORED_SCORE = (IGNORE_THRESHOLD + _MIN_CLASS_THRESHOLD) / 2  # an ignore region in any class
_TOP_SCORE_COUNT = 10
_TOP_SCORE_FACTOR = 0.7  # a class's threshold, as a fraction of the mean of its top scores
_MIN_FREQUENCY_RATIO = 0.25  # of a class's fraction of the objects, to that in the source
_MIN_DENSITY_RATIO = 0.1  # of the number of objects per image, to that in the source
_MIN_AGREEMENT_AP = 0.7  # of the secondary model, against the primary model's pseudo-labels
_MIN_NESTED_OVERLAP = 0.7  # the intersection over the smaller area, for boxes of one object
_MAX_NESTED_AREA_RATIO = 4  # a larger lower-scoring box is another object, such as a nearer car


def build_pseudo_labelled_dataset(
    images: Dataset,
    predictions: Sequence[Detections],
    classes: Sequence[str],
    *,
    for_scoring: bool = False,
) -> Dataset:
    """Return `images` with pseudo-labels from `predictions`, which has one item per image.

    Args:
        for_scoring: give every class the lowest threshold. A weak student also finds the most
            confident objects, so only the harder ones distinguish it from its teacher.
    """
    thresholds = compute_class_thresholds(predictions, len(classes))
    if for_scoring:
        thresholds[:] = _MIN_CLASS_THRESHOLD
    records = []
    for record, detections in zip(images, predictions, strict=True):
        detections = detections.select(detections.scores >= IGNORE_THRESHOLD)
        detections = detections.select(np.argsort(-detections.scores, kind="stable"))
        is_confident = detections.scores >= thresholds[detections.labels]
        is_nested = _find_nested(detections, is_confident)
        # A confident nested box is ignored, since it may be a part or an occluding object.
        kinds = np.where(is_confident & ~is_nested, Kind.OBJECT, Kind.DIFFICULT).astype(np.uint8)
        keep = is_confident | ~is_nested
        boxes, _, labels = detections.select(keep)
        records.append(replace(record, boxes=boxes, labels=labels, kinds=kinds[keep]))
    return Dataset.from_records(records, classes, name=images.name, intensity=images.intensity)


def compute_class_thresholds(predictions: Sequence[Detections], class_count: int) -> np.ndarray:
    """Return each class's score threshold, which follows the class's top scores.

    Rare classes and small objects have low scores. With one threshold they would get no
    pseudo-labels, and the student would unlearn them.
    """
    _, scores, labels = concatenate_detections(predictions)
    mean_top_scores = []
    for label in range(class_count):
        top_scores = np.sort(scores[labels == label])[-_TOP_SCORE_COUNT:]
        mean_top_scores.append(top_scores.mean() if len(top_scores) else 1)
    thresholds = _TOP_SCORE_FACTOR * np.array(mean_top_scores)
    return thresholds.clip(_MIN_CLASS_THRESHOLD, _MAX_CLASS_THRESHOLD)


def count_objects_per_class(dataset: Dataset) -> np.ndarray:
    labels = dataset.labels[dataset.kinds == Kind.OBJECT]
    return np.bincount(labels, minlength=len(dataset.classes))


def find_incomplete_classes(labelled: Dataset, source: SourceStatistics) -> np.ndarray:
    """Return a mask of the classes that are far rarer in the pseudo-labels than in the source.

    Either the target has few such objects, or the teacher misses them.
    """
    counts, source_counts = count_objects_per_class(labelled), np.array(source.object_counts)
    is_rare = counts * source_counts.sum() < _MIN_FREQUENCY_RATIO * source_counts * counts.sum()
    min_density = _MIN_DENSITY_RATIO * source_counts.sum() / source.image_count
    return is_rare | (counts.sum() / len(labelled) < min_density)


def ensemble_detections(
    primary: Sequence[Detections],
    secondary: Sequence[Detections],
    images: Dataset,
    source: SourceStatistics,
) -> list[Detections]:
    """Fuse two models' detections in the classes where `secondary` agrees with `primary`.

    In those classes fusion corrects false negatives, false positives and localization errors. The
    others keep the primary detections. If one of them is incomplete, either model may be wrong, so
    its secondary detections are added as ignore regions.
    """
    labelled = build_pseudo_labelled_dataset(images, primary, source.classes)
    rankings = rank_detections(list(labelled), secondary, range(len(source.classes)))
    is_fused = np.array(
        [
            ranking.is_true_positive.any() and ranking.compute_ap() >= _MIN_AGREEMENT_AP
            for ranking in rankings
        ]
    )
    is_ignored = find_incomplete_classes(labelled, source) & ~is_fused

    results = []
    for pair in zip(primary, secondary, strict=True):
        image_primary, image_secondary = pair
        fused = fuse_detections([view.select(is_fused[view.labels]) for view in pair])
        unfused = image_primary.select(~is_fused[image_primary.labels])
        ignored = image_secondary.select(is_ignored[image_secondary.labels])
        ignored = ignored._replace(scores=np.minimum(ignored.scores, _IGNORED_SCORE))
        results.append(concatenate_detections([fused, unfused, ignored]))
    return results


def _find_nested(detections: Detections, is_confident: np.ndarray) -> np.ndarray:
    """Return a mask of the detections inside or loosely around a confident one of their class.

    `detections` are sorted by descending score, and only a higher-scoring one suppresses another.
    """
    top_left, bottom_right = detections.boxes[:, :2], detections.boxes[:, 2:]
    overlap_starts = np.maximum(top_left[:, None], top_left)
    overlap_ends = np.minimum(bottom_right[:, None], bottom_right)
    intersections = (overlap_ends - overlap_starts).clip(0).prod(2)
    areas = intersections.diagonal()
    is_nested_pair = intersections > _MIN_NESTED_OVERLAP * np.minimum(areas[:, None], areas)
    is_nested_pair &= areas[:, None] < _MAX_NESTED_AREA_RATIO * areas
    is_nested_pair &= detections.labels[:, None] == detections.labels
    keep = np.zeros(len(is_confident), bool)
    for index in range(len(is_confident)):
        keep[index] = not (is_nested_pair[index] & keep & is_confident).any()
    return ~keep
