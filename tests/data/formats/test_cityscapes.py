"""Cityscapes, against instance maps rendered by cityscapesscripts."""

import shutil

import numpy as np
import pytest
from PIL import Image

from daod import UserError
from daod.data import Kind, open_dataset
from tests.data.exports import write_random_image

WIDTH, HEIGHT = 96, 160
BETAS = ("0.005", "0.01", "0.02")


def write_frame(root, split, stem, instances):
    write_random_image(
        root / "leftImg8bit" / split / "ulm" / f"{stem}_leftImg8bit.png", WIDTH, HEIGHT
    )
    for beta in BETAS:
        name = f"{stem}_leftImg8bit_foggy_beta_{beta}.png"
        write_random_image(root / "leftImg8bit_foggy" / split / "ulm" / name, WIDTH, HEIGHT)
    path = root / "gtFine" / split / "ulm" / f"{stem}_gtFine_instanceIds.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(instances).astype(np.uint16)).save(path)
    return path


@pytest.fixture
def root(tmp_path):
    """A data root. The first frame of each split has a car, and the second no object."""
    instances = np.full((2, HEIGHT, WIDTH), 7)
    instances[0, 10:20, 30:50] = 26000
    for split in ("train", "val", "test"):
        for index in range(2):
            write_frame(tmp_path / "cityscapes", split, f"ulm_{split}{index}", instances[index])
    return tmp_path


def test_cityscapes_boxes_match_cityscapesscripts(tmp_path):
    pytest.importorskip("cityscapesscripts")
    from cityscapesscripts.helpers.annotation import Annotation, CsPoly, Point
    from cityscapesscripts.helpers.labels import id2label
    from cityscapesscripts.preparation.json2instanceImg import createInstanceImage

    rng = np.random.default_rng(0)
    names = [label.name for label in id2label.values() if label.hasInstances]
    names += ["cargroup", "persongroup", "road", "pole"]
    expected = []
    for index in range(8):
        annotation = Annotation()
        annotation.imgWidth, annotation.imgHeight = WIDTH, HEIGHT
        for name in rng.choice(names, 12):
            shape = CsPoly()
            points = rng.integers(0, (WIDTH, HEIGHT)) + rng.integers(-25, 25, (5, 2))
            shape.label, shape.polygon = str(name), [Point(*point) for point in points.tolist()]
            annotation.objects.append(shape)
        instances = np.asarray(createInstanceImage(annotation, "ids"))
        write_frame(tmp_path, "val", f"ulm_{index}", instances)
        boxes = set()
        for value in np.unique(instances):
            label = id2label[value // 1000 or value]
            if label.hasInstances and not label.ignoreInEval:
                y, x = np.nonzero(instances == value)
                kind = Kind.OBJECT if value >= 1000 else Kind.CROWD
                boxes.add((label.name, kind, x.min(), y.min(), x.max() + 1, y.max() + 1))
        expected.append(boxes)

    dataset = open_dataset(tmp_path, role="val")
    assert set(dataset.kinds) == {Kind.OBJECT, Kind.CROWD}
    for record, boxes in zip(dataset, expected, strict=True):
        rows = zip(record.labels, record.kinds, record.boxes, strict=True)
        assert {(dataset.classes[label], kind, *box) for label, kind, box in rows} == boxes


@pytest.mark.parametrize(
    ("spec", "suffixes"),
    [
        ("cityscapes", ["leftImg8bit"]),
        ("foggy", ["0.02"]),
        ("foggy:val,beta=0.005", ["0.005"]),
        ("foggy,beta=all", BETAS),
        ("{}/cityscapes", ["leftImg8bit"]),
        ("{}/cityscapes,beta=0.01", ["0.01"]),
        ("{}/cityscapes/leftImg8bit_foggy", ["0.02"]),
    ],
)
def test_cityscapes_clear_and_foggy_share_labels(root, spec, suffixes):
    dataset = open_dataset(spec.format(root), role="val", data_root=root)
    assert [record.path.stem.rpartition("_")[2] for record in dataset] == [*suffixes] * 2
    assert dataset.boxes.tolist() == [[30, 10, 50, 20]] * len(suffixes)
    assert (len(dataset.classes), dataset.classes[dataset.labels[0]], dataset.metric) == (
        8,
        "car",
        None,
    )


def test_foggy_finds_labels_in_sibling_directory(root):
    shutil.move(root / "cityscapes/leftImg8bit_foggy", root / "foggy_cityscapes/leftImg8bit_foggy")
    assert len(open_dataset("foggy", role="val", data_root=root).boxes) == 1
    assert len(open_dataset(root / "foggy_cityscapes", role="val").boxes) == 1
    with pytest.raises(UserError, match=r"Choose from: 0.005, 0.01, 0.02, all"):
        open_dataset("foggy,beta=0.2", role="val", data_root=root)


def test_cityscapes_scales_boxes_of_resized_images(root):
    write_random_image(root / "cityscapes/leftImg8bit/val/ulm/ulm_val0_leftImg8bit.png", 48, 80)
    assert open_dataset("cityscapes", role="val", data_root=root).boxes.tolist() == [
        [15, 5, 25, 10]
    ]


def test_cityscapes_reports_missing_labels(root):
    assert not open_dataset("cityscapes:test", role="val", data_root=root).labelled
    (root / "cityscapes/gtFine/train/ulm/ulm_train1_gtFine_instanceIds.png").unlink()
    with pytest.raises(UserError, match=r"ulm_train1_gtFine_instanceIds.png is missing"):
        open_dataset("foggy", role="train", data_root=root)
    assert len(open_dataset("foggy", role="train", data_root=root, labels=False)) == 2
    shutil.rmtree(root / "cityscapes/gtFine")
    dataset = open_dataset("foggy", role="train", data_root=root)
    assert not dataset.labelled
    assert "gtFine" in dataset.notes[0]
