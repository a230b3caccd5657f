"""Learning which of a detector's classes are the user's."""

from pathlib import Path

import numpy as np
import pytest

from daod.data import Dataset, Record
from daod.evaluation import Detections
from daod.inference.class_correspondence import learn_class_correspondence, sample_class_balanced

BOX = np.array([[10.0, 10, 40, 40]])


def make_labelled(labels, class_count):
    records = [
        Record(Path(f"{index}.png"), index, 99, 99, BOX, np.array([label]), np.zeros(1, np.uint8))
        for index, label in enumerate(labels)
    ]
    return Dataset.from_records(records, [f"class{label}" for label in range(class_count)])


@pytest.mark.parametrize("seed", range(5))
def test_correspondence_recovers_a_random_merge_of_classes(seed):
    generator = np.random.default_rng(seed)
    user_labels = generator.permutation([0, 0, 0, 1, 1, 2])  # of the detector's six classes
    detector_labels = np.arange(36) // 6
    detections = [Detections(BOX, np.array([0.9]), np.array([x])) for x in detector_labels]
    matches = learn_class_correspondence(detections, make_labelled(user_labels[detector_labels], 3))
    for label, match in enumerate(matches):
        assert sorted(match.indices) == np.flatnonzero(user_labels == label).tolist()
        assert match.ap == pytest.approx(1)


def test_class_that_is_never_localized_has_no_match():
    labels = [0, 0, 1, 1]
    detections = [Detections(BOX + 50 * x, np.array([0.9]), np.array([4 + x])) for x in labels]
    assert learn_class_correspondence(detections, make_labelled(labels, 2)) == [((4,), 1), ((), 0)]


def test_best_match_of_one_class_is_not_added_to_another():
    scores = [0.99] + [0.9] * 7
    pairs = zip([1, 0, 0, 0, 1, 1, 1, 1], scores, strict=True)
    detections = [Detections(BOX, np.array([score]), np.array([label])) for label, score in pairs]
    matches = learn_class_correspondence(detections, make_labelled([0] * 4 + [1] * 4, 2))
    assert [match.indices for match in matches] == [(0,), (1,)]


def test_arbitrary_classes_fail_cross_validation():
    detections = [Detections(BOX, np.array([0.9]), np.array([index])) for index in range(8)]
    [match] = learn_class_correspondence(detections, make_labelled([0] * 8, 1))
    assert (len(match.indices), match.ap) == (8, 0)


def test_balanced_sample_includes_rare_class():
    sample = sample_class_balanced(make_labelled([0] * 50 + [1], 2), 8)
    assert np.bincount(sample.labels).tolist() == [4, 1]
