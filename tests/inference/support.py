"""Small detections and datasets for the pseudo-label tests."""

from pathlib import Path

import numpy as np

from daod.data import Dataset, Record
from daod.detector import SourceStatistics
from daod.evaluation import Detections


def make_detections(*rows):
    """Each row is (x1, y1, x2, y2, score, label)."""
    table = np.array(rows, float)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def make_dataset(object_sizes, size=(2000, 1000), labels=(0,) * 8):
    """Return one image of `size` with a square object for each of `labels`."""
    sides = np.broadcast_to(object_sizes, len(labels))
    boxes = np.array([[0, 0, side, side] for side in sides], float)
    record = Record(Path("a.png"), 0, *size, boxes, np.array(labels), np.zeros(len(labels), "u1"))
    return Dataset.from_records([record], ["a", "b"])


def make_statistics(object_sizes, labels):
    return SourceStatistics.from_dataset(make_dataset(object_sizes, labels=labels), 1000, 2000)
