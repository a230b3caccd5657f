"""Helpers shared by the data tests."""

from pathlib import Path

import numpy as np
import pytest

from daod import UserError
from daod.data import ANY_CLASS, Dataset, Kind, Record, open_dataset
from daod.data.files import PREDICTION_SUMMARY_FILE
from tests.data import exports
from tests.data.exports import Scene, write_file, write_random_image

CAR = Scene("a", 40, 30, (("car", 4, 6, 20, 18),))


def read_box_rows(spec, **options):
    """Return (class, kind, x1, y1, x2, y2) of every box."""
    dataset = open_dataset(spec, role="all", **options)
    names = ["any" if label == ANY_CLASS else dataset.classes[label] for label in dataset.labels]
    columns = zip(names, dataset.kinds, dataset.boxes.round(3).tolist(), strict=True)
    return [(name, Kind(kind), *box) for name, kind, box in columns]


def write_coco_annotations(root, *annotations):
    write_random_image(root / "a.jpg")
    content = exports.build_coco_json([CAR])
    content["annotations"] = [
        {"image_id": 100, "category_id": 7} | annotation for annotation in annotations
    ]
    return write_file(root / "labels.json", content)


def get_error_message(spec, **options):
    with pytest.raises(UserError) as error_info:
        open_dataset(spec, **{"role": "all"} | options)
    return str(error_info.value)


def build_dataset_from_labels(classes, *images, directory="/a", **attributes):
    """Build a dataset with one list of labels per image. A box's x1 is its index in the image."""
    records = [
        Record(
            Path(directory, f"{index}.jpg"),
            index,
            64,
            48,
            np.array([[x, 0, x + 5, 5] for x in range(len(labels))]),
            np.array(labels),
            np.zeros(len(labels), np.uint8),
        )
        for index, labels in enumerate(images)
    ]
    return Dataset.from_records(records, classes, **attributes)


def get_labels(dataset):
    return [record.labels.tolist() for record in dataset]


def mark_as_prediction_output(directory):
    """Write the marker file of a finished `daod predict`."""
    write_file(directory / PREDICTION_SUMMARY_FILE, {})
