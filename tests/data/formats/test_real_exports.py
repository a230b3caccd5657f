"""Real exports, compared with reference readers."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO

from daod.data import Kind, open_dataset


def group_boxes_by_image(dataset):
    """For each image's stem, its sorted (class, x1, y1, x2, y2)."""
    return {
        record.path.stem: sorted(
            (dataset.classes[label], *box)
            for label, box in zip(record.labels, record.boxes.round(2).tolist(), strict=True)
        )
        for record in dataset
    }


def test_voc_matches_torchvision(shared_data):
    from torchvision.datasets import VOCDetection

    root = shared_data / "formats/voc100/voc"
    dataset = open_dataset(root, role="all")
    assert (len(dataset), len(dataset.boxes), sum(dataset.kinds == Kind.DIFFICULT)) == (
        100,
        273,
        38,
    )
    for stem, actual in group_boxes_by_image(dataset).items():
        tree = ElementTree.parse(root / "Annotations" / f"{stem}.xml").getroot()
        expected = []
        for entry in VOCDetection.parse_voc_xml(tree)["annotation"]["object"]:
            x1, y1, x2, y2 = (int(entry["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax"))
            expected.append((entry["name"], x1 - 1, y1 - 1, x2, y2))
        assert actual == sorted(expected)


@pytest.mark.parametrize("name", ["coco", "cvat", "yolo"])
def test_four_formats_give_same_boxes(shared_data, name):
    root = shared_data / "formats/voc100"
    converted = open_dataset(f"{root / name},images={root / 'voc/JPEGImages'}", role="all")
    assert (converted.format, len(converted.boxes), converted.notes) == (name, 273, ())
    # The exporters kept VOC's numbers, which count pixels from 1.
    voc = group_boxes_by_image(open_dataset(root / "voc", role="all"))
    assert group_boxes_by_image(converted) == {
        stem: [(label, x1 + 1, y1 + 1, x2, y2) for label, x1, y1, x2, y2 in boxes]
        for stem, boxes in voc.items()
    }


def test_coco_matches_pycocotools(shared_data):
    file = shared_data / "metrics/coco/instances_val2014_100.json"
    reference, dataset = COCO(file), open_dataset(file, role="val", images=False)
    assert (len(dataset), len(dataset.boxes)) == (len(reference.imgs), len(reference.anns))
    for record in dataset:
        expected = reference.imgToAnns[record.id]
        actual = np.hstack([record.boxes[:, :2], record.boxes[:, 2:] - record.boxes[:, :2]])
        np.testing.assert_allclose(
            actual.ravel(), np.ravel([annotation["bbox"] for annotation in expected]), atol=1e-9
        )
        assert [dataset.category_ids[i] for i in record.labels] == [
            annotation["category_id"] for annotation in expected
        ]
        assert (record.kinds == Kind.CROWD).tolist() == [
            annotation["iscrowd"] for annotation in expected
        ]


def test_kitti_matches_torchvision(shared_data, tmp_path):
    from torchvision.datasets import Kitti

    (tmp_path / "Kitti").mkdir()
    (tmp_path / "Kitti" / "raw").symlink_to(shared_data / "formats/kitti")
    reference, dataset = Kitti(tmp_path), open_dataset(shared_data / "formats/kitti", role="train")
    assert len(dataset) == len(reference) == 3
    for record, index in zip(dataset, np.argsort(reference.images), strict=True):
        image, objects = reference[index]
        assert (record.width, record.height) == image.size
        assert record.boxes.tolist() == [entry["bbox"] for entry in objects]
        names = [(*dataset.classes, "DontCare")[label] for label in record.labels]
        assert names == [entry["type"] for entry in objects]


def test_bdd_matches_raw_json(shared_data):
    file = shared_data / "formats/bdd/track_sample_anns.json"
    labels = [label for frame in json.loads(file.read_text()) for label in frame["labels"]]
    dataset = open_dataset(file, role="val", images=False)
    assert len(dataset) == 202
    assert [dataset.classes[i] for i in dataset.labels] == [label["category"] for label in labels]
    assert (dataset.kinds == Kind.CROWD).tolist() == [
        label["attributes"]["crowd"] for label in labels
    ]


def test_bccd_has_expected_class_counts(shared_data):
    dataset = open_dataset(shared_data / "cells/bccd", role="val")
    counts = dict(zip(dataset.classes, np.bincount(dataset.labels), strict=True))
    assert (len(dataset), counts) == (90, {"WBC": 94, "RBC": 2060, "Platelets": 104})
