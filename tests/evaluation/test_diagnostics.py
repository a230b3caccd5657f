"""AP by object size, the worst errors, and the confidence interval of AP50."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from daod.evaluation.bootstrap import compute_ap_interval
from daod.evaluation.diagnostics import compute_ap_by_size, find_worst_errors
from daod.evaluation.voc import RankedDetections


def to_coco(images):
    rows = [(image_id, *row) for image_id, image in enumerate(images) for row in image.tolist()]
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [
            {"id": number, "image_id": image_id, "category_id": int(label), "score": score}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            for number, (image_id, x1, y1, x2, y2, label, score) in enumerate(rows, 1)
        ],
    }
    index.createIndex()
    return index


def test_ap_by_size_matches_pycocotools(build_dataset, build_detections):
    rng = np.random.default_rng(0)
    corners, sides = rng.uniform(0, 300, (8, 12, 2)), 2 ** rng.uniform(3, 7.5, (8, 12, 1))
    boxes = np.concatenate([corners, corners + sides], axis=2)
    labels = rng.integers(2, size=(8, 12, 1)) * (sides > 32)  # class 1 has no small object
    objects = np.concatenate([boxes, labels, 0 * labels], axis=2)
    jittered = boxes + sides * rng.uniform(-0.25, 0.25, boxes.shape)
    predictions = np.concatenate([jittered, labels, rng.random(labels.shape)], axis=2)
    evaluator = COCOeval(to_coco(objects), to_coco(predictions), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    precisions = np.moveaxis(evaluator.eval["precision"][0, :, :, 1:, -1], -1, 0)
    expected = [100 * values[values >= 0].mean() for values in precisions]

    records = list(build_dataset(objects, ("a", "b")))
    scores = compute_ap_by_size(records, build_detections(predictions), [0, 1])
    assert [score.ap50 for score in scores.values()] == pytest.approx(expected)
    assert sum(score.object_count for score in scores.values()) == 8 * 12


def test_worst_errors_are_categorized_and_ordered(build_dataset, build_detections):
    box, larger_box, far_box = (0, 0, 100, 100), (0, 0, 200, 200), (300, 300, 400, 400)
    objects = [[(*box, 0, 0)], [(*box, 1, 0)], [(*larger_box, 0, 0)], [(*far_box, 0, 2)], []]
    predictions = [
        [(*box, 0, 0.99), (*box, 0, 0.6)],
        [(*box, 0, 0.7), (*box, 1, 0.79)],
        [(*box, 0, 0.8)],
        [(*far_box, 0, 0.99)],  # in a crowd region
        [(*box, 0, 0.9), (*far_box, 0, 0.85)],
    ]
    records = list(build_dataset(objects, ("a", "b")))
    errors = find_worst_errors(records, build_detections(predictions), {0: 0.5, 1: 0.8}, count=9)
    assert [(error.image_index, error.kind) for error in errors] == [
        (4, "background"),
        (2, "mislocalised"),
        (1, "wrong class"),
        (0, "duplicate"),
        (2, "missed"),
        (1, "missed"),
    ]


def test_ap_interval_covers_true_score_with_correlated_objects():
    """Without false positives AP is the recall, whose mean over these images is 0.7."""
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(60):
        gt_images = np.repeat(np.arange(20), 8)
        is_found = rng.random(160) < rng.beta(0.7, 0.3, 20)[gt_images]
        ranking = RankedDetections(is_found[is_found], gt_images[is_found], gt_images)
        low, high = compute_ap_interval([ranking], 20, 100 * ranking.compute_ap())
        covered_count += low <= 70 <= high
        assert high - low < 45
    assert covered_count >= 54


def test_ap_interval_of_perfect_score_has_width():
    ranking = RankedDetections(np.ones(10, bool), np.arange(10), np.arange(10))
    low, high = compute_ap_interval([ranking], 10, 100)
    assert (60 < low < 75, high) == (True, pytest.approx(100))
