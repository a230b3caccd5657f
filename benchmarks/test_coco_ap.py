"""COCO AP of 500,000 detections in 5,000 images, from the two JSON files to the metrics."""

import json

import numpy as np
import pytest

import daod
from benchmarks.measure import measure_seconds
from benchmarks.reference_inference import compute_coco_stats
from benchmarks.synthetic_data import generate_coco_labels

IMAGE_COUNT, DETECTION_COUNT, CLASSES = 5000, 500_000, [f"class {i}" for i in range(80)]

pytestmark = pytest.mark.headline


def write_labels_and_results(directory):
    """Write 7.5 objects per image, as in COCO. A fifth of the detections overlap an object."""
    rng = np.random.default_rng(0)
    ground_truth = generate_coco_labels(
        rng, IMAGE_COUNT, 640, 480, boxes_per_image=7.5, classes=CLASSES
    )
    background = generate_coco_labels(
        rng,
        IMAGE_COUNT,
        640,
        480,
        boxes_per_image=0.8 * DETECTION_COUNT / IMAGE_COUNT,
        classes=CLASSES,
    )
    matched_objects = rng.choice(ground_truth["annotations"], DETECTION_COUNT // 5)
    results = [
        {
            "image_id": row["image_id"],
            "category_id": row["category_id"],
            "bbox": box,
            "score": score,
        }
        for rows, max_score in ((matched_objects, 1.0), (background["annotations"], 0.6))
        for row, box, score in zip(
            rows,
            ([row["bbox"] for row in rows] * rng.uniform(0.85, 1.15, (len(rows), 4))).tolist(),
            rng.uniform(0, max_score, len(rows)).tolist(),
            strict=True,
        )
    ]
    for name, content in (("labels", ground_truth), ("results", results)):
        (directory / f"{name}.json").write_text(json.dumps(content))
    return str(directory / "labels.json"), str(directory / "results.json")


def test_coco_ap(add_note, tmp_path):
    """One round each, because pycocotools takes most of a minute."""
    labels, results = write_labels_and_results(tmp_path)
    outputs = []
    daod_seconds = measure_seconds(
        lambda: outputs.append(daod.evaluate(data=labels, detections=results))
    )
    reference_seconds = measure_seconds(lambda: outputs.append(compute_coco_stats(labels, results)))
    scores, stats = outputs
    assert [scores.ap, scores.ap50, scores.ap75] == pytest.approx(100 * stats[:3], abs=1e-9)
    add_note(
        f"{daod_seconds:.1f} s, pycocotools {reference_seconds:.1f} s "
        f"({reference_seconds / daod_seconds:.1f}x), with equal metrics"
    )
