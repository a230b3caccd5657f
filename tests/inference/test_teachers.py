"""The detector teacher, and the teachers that combine others."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from daod.data import Dataset, Record
from daod.inference.teachers import DetectorTeacher, EnsembleTeacher, UnionTeacher
from tests import support
from tests.inference.support import make_dataset, make_detections, make_statistics


def make_constant_teacher(*rows):
    return SimpleNamespace(predict_dataset=lambda dataset: [make_detections(*rows)] * len(dataset))


def test_detector_teacher_maps_classes_and_skips_unreadable_images(tmp_path):
    Image.effect_noise((80, 60), 60).save(tmp_path / "a.png")
    empty_labels = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, np.uint8)
    records = [
        Record(Path(tmp_path, name), index, 80, 60, *empty_labels)
        for index, name in enumerate(["missing.png", "a.png"])
    ]
    detector = support.build_test_detector(detections=1000)
    detector.config = detector.config.with_size(64)
    teacher = DetectorTeacher(detector=detector, class_indices=np.array([-1, 5]))
    missing, detections = teacher.predict_dataset(Dataset.from_records(records, ["a"]))
    assert len(missing.scores) == 0
    assert set(detections.labels) == {5}


def test_ensemble_teacher_builds_secondary_from_primary_pseudo_labels():
    datasets = []

    def build_secondary(labelled):
        datasets.append(labelled)
        return make_constant_teacher([0, 0, 9, 9, 0.7, 0])

    teacher = EnsembleTeacher(
        primary=make_constant_teacher([0, 0, 9, 9, 0.9, 0]),
        build_secondary=build_secondary,
        source=make_statistics(9, labels=[0]),
    )
    [detections] = teacher.predict_dataset(make_dataset(50))
    assert datasets[0].boxes.tolist() == [[0, 0, 9, 9]]
    np.testing.assert_allclose(detections.scores, [0.8])


def test_union_teacher_concatenates_detections():
    teachers = [make_constant_teacher([0, 0, 9, 9, score, 0]) for score in (0.9, 0.7)]
    [detections] = UnionTeacher(teachers=teachers).predict_dataset(make_dataset(9))
    assert detections.scores.tolist() == [0.9, 0.7]
