from pathlib import Path

import numpy as np
import pytest

from daod.data import Dataset, Kind, Record
from daod.evaluation import Detections
from daod.evaluation.analysis import (
    ERROR_PROTOCOLS,
    ErrorProtocol,
    compute_best_overlaps,
    count_errors,
)

# A cat, a dog and a crowd region of cats, each 10 x 10 px.
RECORD = Record(
    Path("a.png"),
    1,
    100,
    10,
    np.array([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]),
    np.array([0, 1, 0]),
    np.array([Kind.OBJECT, Kind.OBJECT, Kind.CROWD], np.uint8),
)


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        (ERROR_PROTOCOLS["daf"], (1, 2, 3)),
        (ERROR_PROTOCOLS["divmatch"], (1, 3, 2)),
        (ErrorProtocol(top_k=2, background_iou_threshold=0.3), (1, 1, 0)),
    ],
)
def test_count_errors_applies_protocol_thresholds(protocol, expected):
    # Cat detections by descending score: in the crowd; IoU 0.6, 0.5, 0.4, 0.2, 0.05; on the dog.
    x_ranges = [(41, 45), (0, 6), (0, 5), (0, 4), (0, 2), (0, 0.5), (20, 30)]
    boxes = np.array([(left, 0, right, 10) for left, right in x_ranges], float)
    detections = Detections(boxes, -np.arange(7.0), np.ones(7, int))
    dataset = Dataset.from_records([RECORD], ["cat", "dog"])
    counts = count_errors(dataset, [detections], ["dog", "Cat"], protocol)
    assert (counts["correct"], counts["mislocalised"], counts["background"]) == expected


def test_compute_best_overlaps_is_class_agnostic():
    proposals = np.array([[0.0, 0, 5, 10], [0, 0, 8, 10], [20, 0, 60, 10]])
    assert compute_best_overlaps(RECORD, proposals).tolist() == [0.8, 0.25]
    assert compute_best_overlaps(RECORD, proposals[:0]).tolist() == [0, 0]
