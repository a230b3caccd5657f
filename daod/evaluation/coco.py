"""COCO average precision, with matching and accumulation by pycocotools.

Three optimizations leave the results unchanged:

- `COCOeval` runs on one area range and one class at a time, so it skips the unreported ranges and
  the images without that class.
- Detections that overlap no ground-truth box bypass matching. They are assigned to a dummy image
  without annotations, where they are false positives too.
- Matching is quadratic in the boxes of an image, so a dense image is split into groups of boxes
  that cannot match across groups. Each group is a separate image for `COCOeval`.

Shapes: D detections and G ground-truth boxes of one image, K classes, T IoU thresholds.
"""

import contextlib
import io
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from daod.data import Kind, Record
from daod.evaluation.detections import Detections, compute_box_areas, compute_overlaps, is_object

MAX_DETECTIONS = 100  # the standard maxDets, per image and class; the caller applies it
_GROUP_SIZE = 64  # ground-truth boxes per group, before connected components are merged
_MIN_CANDIDATE_IOU = 0.499  # just below the lowest threshold, since pycocotools rounds differently
_DUMMY_IMAGE_ID = -1
_TABLE_DTYPE = [
    ("label", np.int64),
    ("image_id", np.int64),
    ("box", np.float64, 4),
    ("score", np.float64),
    ("is_ignored", bool),
    ("is_crowd", bool),
]


def compute_coco_ap(
    records: Sequence[Record],
    detections: Sequence[Detections],
    labels: Sequence[int],
    area_range: tuple[float, float] = (0, math.inf),
) -> np.ndarray:
    """Compute per-class AP at the IoU thresholds 0.5:0.05:0.95.

    Args:
        records: the ground truth of each image.
        detections: one entry per record.
        labels: the K classes to evaluate. Each must have a ground-truth object.
        area_range: objects and unmatched detections with a box area outside it are ignored.

    Returns:
        [K, T] AP in [0, 1], or -1 for a class with no object in `area_range`.
    """
    gt_tables, pred_tables = [], []
    group_offset = 0
    for record, pred in zip(records, detections, strict=True):
        is_candidate = compute_overlaps(pred, record) >= _MIN_CANDIDATE_IOU
        gt_groups = group_offset + _group_gt_boxes(is_candidate)
        group_offset += len(gt_groups) // _GROUP_SIZE + 1
        gt_tables.append(_build_gt_table(record, gt_groups, pred.labels, is_candidate))

        pred_indices, gt_indices = np.nonzero(is_candidate)
        pred_groups = np.full(len(is_candidate), _DUMMY_IMAGE_ID)
        pred_groups[pred_indices] = gt_groups[gt_indices]
        pred_tables.append(
            _build_table(pred.labels, image_id=pred_groups, box=pred.boxes, score=pred.scores)
        )

    gt_table, pred_table = np.concatenate(gt_tables), np.concatenate(pred_tables)
    # Replace scores by negative ranks, so that the new image ids cannot reorder ties.
    order = np.argsort(-pred_table["score"], kind="stable")
    pred_table["score"] = -np.argsort(order)
    class_aps = [
        _compute_class_ap(
            gt_table[gt_table["label"] == k], pred_table[pred_table["label"] == k], area_range
        )
        for k in labels
    ]
    return np.array(class_aps)


def _group_gt_boxes(is_candidate: np.ndarray) -> np.ndarray:
    """Return [G] group indices, equal for boxes that are candidates [D, G] of one detection."""
    detection_count, gt_count = is_candidate.shape
    gt_roots = np.arange(gt_count)  # the lowest box index of each connected component
    if gt_count > _GROUP_SIZE:
        pred_indices, gt_indices = np.nonzero(is_candidate)
        while True:
            pred_roots = np.full(detection_count, gt_count)
            np.minimum.at(pred_roots, pred_indices, gt_roots[gt_indices])
            if np.array_equal(pred_roots[pred_indices], gt_roots[gt_indices]):
                break
            np.minimum.at(gt_roots, gt_indices, pred_roots[pred_indices])
    return gt_roots // _GROUP_SIZE


def _build_gt_table(
    record: Record, gt_groups: np.ndarray, pred_labels: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """Return one image's objects, plus a copy of each ignore region per candidate detection.

    Each copy has the label of its detection. An ignore region can therefore match any number of
    detections, and a class-agnostic region can match any class.
    """
    object_mask = is_object(record)
    pred_indices, ignore_indices = np.nonzero(is_candidate & ~object_mask)
    gt_indices = np.concatenate([np.flatnonzero(object_mask), ignore_indices])
    return _build_table(
        np.concatenate([record.labels[object_mask], pred_labels[pred_indices]]),
        image_id=gt_groups[gt_indices],
        box=record.boxes[gt_indices],
        is_ignored=~object_mask[gt_indices],
        is_crowd=record.kinds[gt_indices] == Kind.CROWD,
    )


def _build_table(labels: np.ndarray, **columns: np.ndarray) -> np.ndarray:
    """Return a structured array of `_TABLE_DTYPE`. Omitted columns are zero."""
    table = np.zeros(len(labels), _TABLE_DTYPE)
    for name, column in {"label": labels, **columns}.items():
        table[name] = column
    return table


def _compute_class_ap(
    gt_table: np.ndarray, pred_table: np.ndarray, area_range: tuple[float, float]
) -> np.ndarray:
    """Return the AP [T] of one class."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def build_index(table: np.ndarray) -> COCO:
        index = COCO()
        index.dataset = {"annotations": _build_annotations(table), "categories": [{"id": 0}]}
        index.createIndex()
        return index

    is_unmatched = pred_table["image_id"] == _DUMMY_IMAGE_ID
    unmatched_areas = compute_box_areas(pred_table["box"][is_unmatched])
    is_out_of_range = (unmatched_areas < area_range[0]) | (unmatched_areas > area_range[1])
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = COCOeval(build_index(gt_table), build_index(pred_table[~is_unmatched]), "bbox")
        evaluator.params.imgIds = [_DUMMY_IMAGE_ID, *gt_table["image_id"].tolist()]
        evaluator.params.areaRng = [list(area_range)]
        evaluator.params.maxDets = [sys.maxsize]  # the caller has applied the limit
        evaluator.evaluate()
        no_matches = np.zeros((len(evaluator.params.iouThrs), is_unmatched.sum()), bool)
        evaluator.evalImgs[0] = {  # the dummy image has the lowest id
            "dtScores": pred_table["score"][is_unmatched],
            "dtMatches": no_matches,
            "dtIgnore": no_matches | is_out_of_range,
            "gtIgnore": np.zeros(0),
        }
        evaluator.accumulate()
    return evaluator.eval["precision"][:, :, 0, 0, 0].mean(axis=1)


def _build_annotations(table: np.ndarray) -> list[dict[str, Any]]:
    top_left, bottom_right = np.hsplit(table["box"], 2)
    xywh_boxes = np.hstack([top_left, bottom_right - top_left]).tolist()
    columns = [table[name].tolist() for name in ("image_id", "score", "is_ignored", "is_crowd")]
    rows = zip(xywh_boxes, *columns, strict=True)
    return [
        {
            "id": annotation_id,  # 1-based, because COCOeval uses 0 for "no match"
            "image_id": image_id,
            "category_id": 0,
            "bbox": box,
            "score": score,
            "iscrowd": is_crowd,
            # COCOeval overwrites the "ignore" key, but it ignores areas outside `areaRng`.
            "area": -1 if is_ignored else max(box[2], 0) * max(box[3], 0),
        }
        for annotation_id, (box, image_id, score, is_ignored, is_crowd) in enumerate(rows, 1)
    ]
