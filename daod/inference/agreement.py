"""Label-free scores of a detector: its AP50 against pseudo-labels."""

from daod.data import Dataset, Kind
from daod.detector import Detector
from daod.evaluation import score
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset
from daod.inference.tta import View, predict_with_tta

MAX_IMAGE_COUNT = 48
# This scale is not one of a teacher's views, which would agree with their own pseudo-labels.
_AGREEMENT_VIEW = View(scale=0.84, flip=True)
CONSISTENCY_VIEW = View(scale=0.7, flip=True)


def compute_agreement(
    detector: Detector, labelled: Dataset, precision: str = "fp32", view: View = _AGREEMENT_VIEW
) -> float | None:
    """Return the detector's AP50 against pseudo-labels, or None if they contain no object.

    The images are downscaled and flipped, so that the pseudo-labels' own teacher is scored fairly.
    """
    images = labelled.sample_evenly(MAX_IMAGE_COUNT)
    if not (images.kinds == Kind.OBJECT).any():
        return None
    detections = predict_with_tta(detector, images, [view], precision)
    return score(images, detections, detector.classes, metric="voc").ap50


def compute_self_consistency(
    detector: Detector, dataset: Dataset, precision: str = "fp32"
) -> float | None:
    """Return `compute_agreement` of `detector` with its own pseudo-labels on `dataset`."""
    images = dataset.sample_evenly(MAX_IMAGE_COUNT)
    detections = predict_with_tta(detector, images, [View()], precision)
    labelled = build_pseudo_labelled_dataset(images, detections, detector.classes)
    return compute_agreement(detector, labelled, precision, CONSISTENCY_VIEW)
