"""The metrics, compared with published values, standard pycocotools and a reference VOC AP."""

import json
from fractions import Fraction

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from daod.data import ANY_CLASS, Kind, open_dataset
from daod.evaluation import METRICS, read_results, score
from daod.evaluation.voc import compute_voc_ap

CLASSES = ("a", "b", "c")


def test_coco_ap_equals_published_values(shared_data):
    directory = shared_data / "metrics" / "coco"
    dataset = open_dataset(directory / "instances_val2014_100.json", role="val", images=False)
    detections = read_results(directory / "instances_val2014_fakebbox100_results.json", dataset)
    scores = score(dataset, detections, dataset.classes)
    expected = (50.45806987, 69.69727247, 57.29816670)
    assert (scores.ap, scores.ap50, scores.ap75) == pytest.approx(expected, abs=5e-9)


@pytest.mark.parametrize(("use_07_metric", "expected"), [(True, 26.83982684), (False, 24.56866805)])
def test_voc_ap_equals_published_values(
    shared_data, build_dataset, build_detections, use_07_metric, expected
):
    def read_boxes(directory):
        for path in sorted((shared_data / "metrics" / "voc" / directory).iterdir()):
            rows = [map(float, line.split()[1:]) for line in path.read_text().splitlines()]
            # Pixel ranges are inclusive. Ground truth has no score, which sums to Kind.OBJECT.
            yield [(x - 1, y - 1, x + w, y + h, 0, sum(extra)) for *extra, x, y, w, h in rows]

    dataset, detections = (
        build_dataset(list(read_boxes("gts"))),
        build_detections(read_boxes("dets")),
    )
    ap = compute_voc_ap(dataset, detections, [0], use_07_metric=use_07_metric, iou_threshold=0.3)
    assert 100 * ap.item() == pytest.approx(expected, abs=5e-9)


def generate_random_case(seed, kinds):
    """Sample boxes on a coarse grid with few distinct scores, so that IoUs and scores tie."""
    rng = np.random.default_rng(seed)

    def sample_box():
        corner = rng.integers(0, 12, 2)
        return np.concatenate([corner, corner + rng.integers(3, 10, 2)])

    ground_truth, predictions = [], []
    for _ in range(6):
        gt_boxes = [
            (*sample_box(), rng.integers(3), rng.choice(kinds)) for _ in range(rng.integers(7))
        ]
        if rng.random() < 0.3:
            gt_boxes.append((*sample_box(), ANY_CLASS, Kind.CROWD))
        jittered = [
            (*(gt_box[:4] + rng.integers(-1, 2, 4) * rng.integers(2)), gt_box[4] % 3)
            for gt_box in gt_boxes
            for _ in range(rng.integers(3))
        ]
        background = [
            (*sample_box(), rng.integers(3))
            for _ in range(rng.choice([0, 4, 330], p=[0.3, 0.65, 0.05]))
        ]
        ground_truth.append(gt_boxes)
        predictions.append([(*row, rng.integers(1, 10) / 10) for row in jittered + background])
    ground_truth[0] += [(*sample_box(), label, Kind.OBJECT) for label in range(3)]
    predictions[0].append((*sample_box(), 0, 0.5))
    return ground_truth, predictions


def iterate_coco_rows(images, ids):
    for image_id, rows in zip(ids, images, strict=True):
        for x1, y1, x2, y2, label, kind_or_score in np.array(rows, float).tolist():
            for category in range(3) if label == ANY_CLASS else [int(label)]:
                bbox = [x1, y1, x2 - x1, y2 - y1]
                yield {"image_id": image_id, "category_id": category, "bbox": bbox}, kind_or_score


def assert_equals_pycocotools(scores, ground_truth, predictions, ids, max_detections=100):
    gt = COCO()
    gt.dataset = build_coco_annotations(ground_truth, ids)
    gt.createIndex()
    results = gt.loadRes(
        [row | {"score": value} for row, value in iterate_coco_rows(predictions, ids)]
    )
    evaluator = COCOeval(gt, results, "bbox")
    evaluator.params.maxDets = [max_detections]
    evaluator.params.areaRng = evaluator.params.areaRng[:1]
    evaluator.evaluate()
    evaluator.accumulate()

    ap = 100 * evaluator.eval["precision"][:, :, :, 0, 0].mean(axis=1)  # [threshold, class]
    expected = [ap.mean(), ap[0].mean(), ap[5].mean(), *ap[0]]
    actual = [scores.ap, scores.ap50, scores.ap75, *scores.per_class.values()]
    assert actual == pytest.approx(expected, abs=1e-9)


def build_coco_annotations(ground_truth, ids, **image_fields):
    return {
        "info": {},
        "images": [
            {"id": image_id, "file_name": f"{image_id}.png", **image_fields} for image_id in ids
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(CLASSES)],
        "annotations": [
            row | {"id": annotation_id, "area": 50, "iscrowd": int(kind == Kind.CROWD)}
            for annotation_id, (row, kind) in enumerate(iterate_coco_rows(ground_truth, ids), 1)
        ],
    }


@pytest.mark.parametrize("seed", range(25))
def test_coco_ap_equals_pycocotools(build_dataset, build_detections, seed):
    ground_truth, predictions = generate_random_case(seed, [Kind.OBJECT] * 4 + [Kind.CROWD])
    ids = [40, 7, 12, 3, 99, 8]
    scores = score(
        build_dataset(ground_truth, CLASSES, ids=ids), build_detections(predictions), CLASSES
    )
    assert_equals_pycocotools(scores, ground_truth, predictions, ids)


@pytest.mark.parametrize("max_detections", [None, 100])
@pytest.mark.parametrize("seed", range(3))
def test_coco_ap_equals_pycocotools_on_dense_images(
    build_dataset, build_detections, seed, max_detections
):
    rng = np.random.default_rng(seed)
    ground_truth, predictions = [], []
    for object_count in (340, 70):  # boxes overlap, so that detections compete for them
        corners = rng.integers(0, 40, (object_count, 2))
        boxes = np.hstack([corners, corners + rng.integers(8, 12, corners.shape)])
        labels = np.arange(object_count) % 3
        kinds = np.where(np.arange(object_count) < 2, Kind.CROWD, Kind.OBJECT)
        ground_truth.append(np.column_stack([boxes, labels, kinds]).tolist())
        shifted_boxes = boxes + rng.integers(-2, 3, boxes.shape)
        confidences = rng.integers(1, 10, object_count) / 10
        predictions.append(np.column_stack([shifted_boxes, labels, confidences]).tolist())
    dataset, detections = (
        build_dataset(ground_truth, CLASSES, ids=[2, 1]),
        build_detections(predictions),
    )
    scores = score(dataset, detections, CLASSES, max_detections=max_detections)
    assert_equals_pycocotools(scores, ground_truth, predictions, [2, 1], max_detections or 1000)


def write_and_open_dataset(directory, ground_truth, ids, role):
    """Write `ground_truth` as a COCO file of 12 x 10 images, and open it."""
    path = directory / "labels.json"
    path.write_text(json.dumps(build_coco_annotations(ground_truth, ids, width=12, height=10)))
    return open_dataset(path, role=role, images=False)


@pytest.mark.parametrize("seed", range(10))
def test_coco_ap_equals_pycocotools_with_out_of_bounds_boxes(tmp_path, build_detections, seed):
    ground_truth, predictions = (
        [[(*np.subtract(row[:4], 4).tolist(), *row[4:]) for row in rows] for rows in images]
        for images in generate_random_case(seed, [Kind.OBJECT] * 4 + [Kind.CROWD])
    )
    ids = list(range(1, 7))
    scores = score(
        write_and_open_dataset(tmp_path, ground_truth, ids, "val"),
        build_detections(predictions),
        CLASSES,
    )
    assert_equals_pycocotools(scores, ground_truth, predictions, ids)


@pytest.mark.parametrize("role", ["val", "all"])
@pytest.mark.parametrize("metric", METRICS)
def test_score_is_100_for_exact_out_of_bounds_detections(tmp_path, build_detections, metric, role):
    boxes = [(-9, 1, 2, 4), (10, 5, 30, 19), (4, 4, 8, 8), (20, 20, 25, 25)]
    dataset = write_and_open_dataset(
        tmp_path, [[(*box, 0, Kind.OBJECT) for box in boxes]], [1], role
    )
    predictions = [
        (*box, 0, confidence) for box, confidence in zip(boxes, (1, 2, 3, 4), strict=True)
    ]
    scores = score(dataset, build_detections([predictions]), CLASSES, metric=metric)
    assert scores.ap50 == pytest.approx(100)


def compute_reference_overlap(box, gt_box):
    """Compute the overlap by counting pixels."""
    pred_pixels, gt_pixels = (
        {(x, y) for x in range(x1, x2) for y in range(y1, y2)}
        for x1, y1, x2, y2, _, _ in (box, gt_box)
    )
    denominator = pred_pixels if gt_box[5] == Kind.CROWD else pred_pixels | gt_pixels
    return Fraction(len(pred_pixels & gt_pixels), len(denominator))


def compute_reference_voc_ap(ground_truth, predictions, label, use_07_metric):
    object_count = sum(
        gt_box[4:] == (label, Kind.OBJECT) for gt_boxes in ground_truth for gt_box in gt_boxes
    )
    boxes = [
        (image, box) for image, rows in enumerate(predictions) for box in rows if box[4] == label
    ]
    matched, curve = set(), []
    for image, box in sorted(boxes, key=lambda pair: -pair[1][5]):
        max_overlap, gt_index, in_crowd = 0, None, False
        for index, gt_box in enumerate(ground_truth[image]):
            overlap = (
                compute_reference_overlap(box, gt_box) if gt_box[4] in (label, ANY_CLASS) else 0
            )
            if gt_box[5] == Kind.CROWD:
                in_crowd |= overlap >= 0.5
            elif overlap > max_overlap:
                max_overlap, gt_index = overlap, index
        if max_overlap >= 0.5 and ground_truth[image][gt_index][5] == Kind.DIFFICULT:
            continue
        if max_overlap >= 0.5 and (image, gt_index) not in matched:
            matched.add((image, gt_index))
        elif in_crowd:
            continue
        curve.append((Fraction(len(matched), object_count), len(matched) / (len(curve) + 1)))
    if use_07_metric:
        recall_thresholds = [Fraction(step, 10) for step in range(11)]
    else:
        recall_thresholds = [Fraction(step + 1, object_count) for step in range(object_count)]
    precisions = [
        max((precision for recall, precision in curve if recall >= threshold), default=0)
        for threshold in recall_thresholds
    ]
    return np.mean(precisions)


@pytest.mark.parametrize("metric", ["voc07", "voc"])
@pytest.mark.parametrize("seed", range(25))
def test_voc_ap_equals_reference_implementation(build_dataset, build_detections, seed, metric):
    ground_truth, predictions = generate_random_case(
        seed, [Kind.OBJECT] * 4 + [Kind.DIFFICULT, Kind.CROWD]
    )
    scores = score(
        build_dataset(ground_truth, CLASSES), build_detections(predictions), CLASSES, metric=metric
    )
    expected = [
        100 * compute_reference_voc_ap(ground_truth, predictions, label, metric == "voc07")
        for label in range(3)
    ]
    assert list(scores.per_class.values()) == pytest.approx(expected, abs=1e-9)
