"""Pseudo-labels, incomplete classes and ensembling."""

import numpy as np
import pytest
import torch

from daod import ops
from daod.data import Kind
from daod.evaluation import Detections
from daod.inference.pseudo_labels import (
    build_pseudo_labelled_dataset,
    ensemble_detections,
    find_incomplete_classes,
)
from tests.inference.support import make_dataset, make_detections, make_statistics


def test_pseudo_label_kinds_follow_score_and_class_threshold():
    common = [[20 * index, 0, 20 * index + 10, 10, 0.95, 0] for index in range(10)]
    nested, ignored, noise = [0, 0, 5, 5, 0.4, 0], [0, 50, 9, 59, 0.4, 0], [50, 50, 59, 59, 0.06, 0]
    rare_class = [0, 0, 6, 6, 0.35, 1]
    [record] = build_pseudo_labelled_dataset(
        make_dataset(9), [make_detections(noise, nested, ignored, rare_class, *common)], "ab"
    )
    assert record.labels.tolist() == [0] * 11 + [1]
    assert record.kinds.tolist() == [Kind.OBJECT] * 10 + [Kind.DIFFICULT, Kind.OBJECT]


@pytest.mark.parametrize("seed", range(5))
def test_no_confident_detection_is_matched_as_background(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (40, 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 100, (40, 2))])
    detections = Detections(boxes, rng.uniform(0.5, 1, 40), np.zeros(40, np.int64))
    [record] = build_pseudo_labelled_dataset(make_dataset(9), [detections], "ab")
    labels = np.where(record.kinds == Kind.OBJECT, 1, -1)
    tensors = (torch.from_numpy(array)[None] for array in (boxes, record.boxes, labels))
    assert (ops.match_boxes(*tensors, 0.5, 0.5, False) != ops.BACKGROUND).all()
    assert (labels < 0).any()  # some boxes are nested


@pytest.mark.parametrize(
    ("rare_count", "incomplete"), [(0, True), (4, True), (6, False), (70, False)]
)
def test_class_far_rarer_than_in_source_is_incomplete(rare_count, incomplete):
    source = make_statistics(9, labels=[0] * 8 + [1] * 2)
    labelled = make_dataset(9, labels=[0] * (100 - rare_count) + [1] * rare_count)
    assert find_incomplete_classes(labelled, source).tolist() == [False, incomplete]


def test_all_classes_are_incomplete_at_low_object_density():
    source = make_statistics(9, labels=[0, 1] * 15)
    assert find_incomplete_classes(make_dataset(9, labels=[0, 1]), source).all()
    assert not find_incomplete_classes(make_dataset(9, labels=[0, 1] * 2), source).any()


@pytest.mark.parametrize(
    ("match_count", "is_fused"), [(10, True), (8, True), (6, False), (0, False)]
)
def test_ensemble_fuses_only_classes_with_agreement(match_count, is_fused):
    rows = [
        [
            [20 * index, 20 * label, 20 * index + 9, 20 * label + 9, 0.9, label]
            for index in range(10)
        ]
        for label in (0, 1)
    ]
    primary, source = make_detections(*rows[0], *rows[1]), make_statistics(9, labels=[0, 1] * 4)
    extra_rows = [[0, 90, 9, 99, 0.8, 0], [50, 90, 59, 99, 0.8, 1]]
    secondary = make_detections(*rows[0], *rows[1][:match_count], *extra_rows)
    [ensembled] = ensemble_detections([primary], [secondary], make_dataset(9), source)
    scores = [sorted(ensembled.scores[ensembled.labels == label]) for label in (0, 1)]
    assert scores[0] == [0.4] + [0.9] * 10  # one model's detection gets half its score
    assert scores[1] == (
        [0.4] + [0.45] * (10 - match_count) + [0.9] * match_count if is_fused else [0.9] * 10
    )


def test_ensemble_ignores_class_that_only_secondary_detects():
    source, primary = make_statistics(9, labels=[0, 1] * 4), make_detections([0, 0, 9, 9, 0.9, 0])
    secondary = make_detections([50, 50, 59, 59, 0.9, 0], [50, 50, 59, 59, 0.9, 1])
    ensembled = ensemble_detections([primary], [secondary], make_dataset(9), source)
    labelled = build_pseudo_labelled_dataset(make_dataset(9), ensembled, "ab")
    assert labelled.labels.tolist() == [0, 1]
    assert labelled.kinds.tolist() == [Kind.OBJECT, Kind.DIFFICULT]
    assert find_incomplete_classes(labelled, source).tolist() == [False, True]


def test_large_box_around_small_object_is_not_nested():
    near, far = [0, 0, 40, 200, 0.95, 0], [5, 5, 13, 23, 0.96, 0]
    assert (
        build_pseudo_labelled_dataset(
            make_dataset(9), [make_detections(near, far)], "ab"
        ).kinds.tolist()
        == [Kind.OBJECT] * 2
    )
