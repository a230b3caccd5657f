"""Teachers: the sources of the detections that become pseudo-labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from daod.data import Dataset
from daod.detector import Detector, SourceStatistics
from daod.evaluation import Detections
from daod.evaluation.detections import EMPTY_DETECTIONS, concatenate_detections
from daod.evaluation.scoring import remap_labels
from daod.inference.prediction_files import Predictions
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset, ensemble_detections
from daod.inference.tta import View, fuse_detections, predict_with_tta


class Teacher(Protocol):
    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        """Return each image's detections in its own pixels, with the student's class indices."""
        ...


@dataclass(frozen=True, kw_only=True)
class DetectorTeacher:
    """A detector, whose detections are fused over `views`.

    Attributes:
        class_indices: for each of the detector's classes, the student's class index, or -1 to drop
            its detections. By default it has the student's classes.
    """

    detector: Detector
    class_indices: np.ndarray | None = None
    views: Sequence[View] = (View(),)
    precision: str = "fp32"

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        results = predict_with_tta(self.detector, dataset, self.views, self.precision, quiet=False)
        if self.class_indices is None:
            return results
        return [remap_labels(detections, self.class_indices) for detections in results]


@dataclass(frozen=True, kw_only=True)
class StoredTeacher:
    """A file's `predictions` on `images`. An image that the file does not list has none."""

    images: Dataset
    predictions: Predictions

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        by_id = dict(zip(self.images.ids, self.predictions.detections, strict=True))
        return [by_id[image_id] or EMPTY_DETECTIONS for image_id in dataset.ids]


@dataclass(frozen=True, kw_only=True)
class FusedTeacher:
    """Weighted box fusion of teachers, each in the classes of its mask [K]."""

    teachers: Sequence[Teacher]
    class_masks: Sequence[np.ndarray]

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        results = [teacher.predict_dataset(dataset) for teacher in self.teachers]
        class_weights = np.array(self.class_masks, float)
        return [
            fuse_detections([result[index] for result in results], class_weights=class_weights)
            for index in range(len(dataset))
        ]


@dataclass(frozen=True, kw_only=True)
class EnsembleTeacher:
    """Fuses two teachers in the classes on which they agree. See `ensemble_detections`.

    Attributes:
        build_secondary: builds the secondary teacher from the images with the primary teacher's
            pseudo-labels, from which it may select its input size.
        source: of the student's training set.
    """

    primary: Teacher
    build_secondary: Callable[[Dataset], Teacher]
    source: SourceStatistics

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        primary_detections = self.primary.predict_dataset(dataset)
        labelled = build_pseudo_labelled_dataset(dataset, primary_detections, self.source.classes)
        secondary_detections = self.build_secondary(labelled).predict_dataset(dataset)
        return ensemble_detections(primary_detections, secondary_detections, dataset, self.source)


@dataclass(frozen=True, kw_only=True)
class UnionTeacher:
    """Concatenates the detections of several teachers, with no fusion."""

    teachers: Sequence[Teacher]

    def predict_dataset(self, dataset: Dataset) -> list[Detections]:
        results = [teacher.predict_dataset(dataset) for teacher in self.teachers]
        return [concatenate_detections(per_teacher) for per_teacher in zip(*results, strict=True)]
