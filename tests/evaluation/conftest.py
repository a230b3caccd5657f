from pathlib import Path

import numpy as np
import pytest

from daod.data import Dataset, Record
from daod.evaluation import Detections


def _to_array(rows):
    return np.array(rows, float).reshape(-1, 6)


@pytest.fixture(scope="session")
def build_dataset():
    """A dataset factory. It takes one list per image of (x1, y1, x2, y2, label, kind)."""

    def build(images, classes=("car",), *, ids=None, paths=None, **attributes):
        ids = ids or [f"image{index}" for index in range(len(images))]
        paths = paths or [f"{image_id}.jpg" for image_id in ids]
        records = [
            Record(Path(path), image_id, 640, 480, rows[:, :4], *rows[:, 4:].astype(int).T)
            for path, image_id, rows in zip(paths, ids, map(_to_array, images), strict=True)
        ]
        return Dataset.from_records(records, classes, **attributes)

    return build


@pytest.fixture(scope="session")
def build_detections():
    """A detections factory. It takes one list per image of (x1, y1, x2, y2, label, score)."""
    return lambda images: [
        Detections(rows[:, :4], rows[:, 5], rows[:, 4].astype(int))
        for rows in map(_to_array, images)
    ]
