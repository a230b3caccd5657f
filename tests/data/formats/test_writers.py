import gc
import tracemalloc
from pathlib import PurePosixPath
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image

from daod.data import open_dataset, read_image
from daod.data.drawing import draw_boxes
from daod.data.formats.writers import WRITERS
from daod.evaluation import score_results
from daod.utils.errors import UserError
from tests.data.support import (
    mark_as_prediction_output,
)

CLASSES = ("no", "<b>&amp; 'é': #1", "007")
BOX = [[10, 4, 30, 24]]
parametrize_formats = pytest.mark.parametrize("format_name", WRITERS)


def write_labels(tmp_path, format_name, annotations, classes=CLASSES):
    """Write 50x40 images and their labels from {name: (boxes, labels)}."""
    with WRITERS[format_name](tmp_path / "out", classes) as writer:
        for name, (boxes, labels) in annotations.items():
            source = tmp_path / "out" / "images" / name
            source.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (50, 40)).save(source)
            scores = np.full(len(labels), 0.75, np.float32)
            writer.add_image(PurePosixPath(name), source, 50, 40, np.array(boxes), scores, labels)


def read_labels(tmp_path, images=None):
    dataset = open_dataset(
        f"{tmp_path / 'out'}" + (f",images={images}" if images else ""), role="all"
    )
    assert not [note for note in dataset.notes if "boxes" in note]  # the reader repaired none
    return {
        record.path.relative_to(images or tmp_path / "out/images").as_posix(): (
            record.boxes.round(4).tolist(),
            [CLASSES.index(dataset.classes[label]) for label in record.labels],
        )
        for record in dataset
    }


@parametrize_formats
def test_writer_round_trips(tmp_path, format_name):
    annotations = {
        "a.jpg": ([[0, 0, 50, 40], [3, 5, 4, 9]], [2, 1]),
        "deep/er/a.jpg": (BOX, [0]),
        "deep/nothing.v2.png": ([], []),
        "R&D <é>.JPG": (BOX, [1]),
    }
    write_labels(tmp_path, format_name, annotations)
    assert read_labels(tmp_path) == annotations
    assert any(b"Model-labelled" in path.read_bytes() for path in tmp_path.rglob("*.*"))


@parametrize_formats
@pytest.mark.parametrize(
    "names",
    [
        ["a.jpg", "deep/er/b.png", "c.jpg"],
        ["a.jpg", "photos/a.jpg", "a.png"],
        ["a.jpg", "images/a.jpg", "data/a.jpg"],
        ["a.png", "a.png.jpg"],
    ],
)
def test_writer_round_trips_with_separate_images(tmp_path, format_name, names):
    annotations = {name: (BOX, [label]) for label, name in enumerate(names)}
    write_labels(tmp_path, format_name, annotations)
    assert (
        read_labels(tmp_path, (tmp_path / "out/images").rename(tmp_path / "photos")) == annotations
    )


@parametrize_formats
@pytest.mark.parametrize("has_marker", [True, False], ids=["current", "0.1.0"])
def test_open_dataset_ignores_prediction_visualizations(tmp_path, format_name, has_marker):
    annotations = {"a.jpg": (BOX, [1])}
    write_labels(tmp_path, format_name, annotations)
    output_directory = tmp_path / "out"
    if has_marker:
        mark_as_prediction_output(output_directory)
    (output_directory / "pictures").mkdir()
    draw_boxes(read_image(output_directory / "images/a.jpg"), BOX, ["no"], [0]).save(
        output_directory / "pictures/a.jpg"
    )
    assert read_labels(tmp_path) == annotations
    assert len(open_dataset(output_directory / "pictures", role="all")) == 1

    (output_directory / "images").rename(tmp_path / "photos")
    with pytest.raises(UserError, match=",images=DIR"):
        read_labels(tmp_path)
    spec = f"{output_directory},images={output_directory / 'pictures'}"
    assert len(open_dataset(spec, role="all").boxes) == 1
    (tmp_path / "photos").rename(output_directory / "photos")
    assert len(open_dataset(output_directory, role="all").boxes) == 1


@parametrize_formats
def test_writer_clips_boxes_and_drops_empty_ones(tmp_path, format_name):
    boxes = [[-5, 1.25, 70, 20.75], [60, 0, 70, 10], [5, 5, 5, 9], [np.nan, 0, 9, 9]]
    write_labels(tmp_path, format_name, {"a.jpg": (boxes, [0] * 4)})
    expected = [0, 1, 50, 21] if format_name == "voc" else [0, 1.25, 50, 20.75]
    assert read_labels(tmp_path) == {"a.jpg": ([expected], [0])}


@pytest.mark.parametrize(
    ("format_name", "names"),
    [("voc", ["a.jpg", "a.png"]), ("yolo", ["a.jpg", "a.png"]), ("yolo", ["classes.jpg"])],
)
def test_writer_renames_conflicting_label_file(tmp_path, format_name, names, caplog):
    annotations = {name: (BOX, [label]) for label, name in enumerate(names)}
    write_labels(tmp_path, format_name, annotations)
    assert f"{names[-1]} are in {names[-1]}" in caplog.text
    assert read_labels(tmp_path) == annotations


def test_coco_writer_leaves_no_file_if_interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt), WRITERS["coco"](tmp_path, CLASSES):
        raise KeyboardInterrupt
    assert not (tmp_path / "annotations.json").exists()


def test_coco_output_loads_in_pycocotools(tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    write_labels(tmp_path, "coco", {"a.jpg": ([], []), "a.png": (BOX, [1])})
    index = coco.COCO(tmp_path / "out" / "annotations.json")
    (row,) = index.loadAnns(index.getAnnIds(iscrowd=False))
    assert (row["bbox"], row["area"], row["score"]) == ([10, 4, 20, 20], 400, 0.75)
    assert index.imgs[row["image_id"]]["file_name"] == "a.png"
    assert index.cats[row["category_id"]]["name"] == CLASSES[1]


def test_coco_output_evaluates_on_other_format_and_class_order(tmp_path):
    write_labels(tmp_path, "yolo", {"a.jpg": (BOX, [0]), "b/a.jpg": (BOX, [1])}, ["car", "bus"])
    dataset = open_dataset(tmp_path / "out", role="all")
    write_labels(tmp_path, "coco", {"b/a.jpg": (BOX, [0]), "a.jpg": ([], [])}, ["Bus", "Car"])
    scores = score_results(tmp_path / "out" / "annotations.json", dataset, metric="voc")
    assert scores.per_class == {"car": 0, "bus": 100}


def test_yolo_writer_writes_manifest_and_rows(tmp_path):
    write_labels(tmp_path, "yolo", {"sub/a.jpg": (BOX, [2])})
    output_directory = tmp_path / "out"
    config = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert config == {"train": "images", "val": "images", "names": dict(enumerate(CLASSES))}
    assert (output_directory / "labels/sub/classes.txt").read_text("utf-8").splitlines() == list(
        CLASSES
    )
    assert np.loadtxt(output_directory / "labels/sub/a.txt").tolist() == [2, 0.4, 0.35, 0.4, 0.5]


def test_voc_writer_writes_inclusive_pixels(tmp_path):
    write_labels(tmp_path, "voc", {"a.jpg": ([*BOX, [49.7, 0, 50, 0.2]], [0, 0])}, ["x\x1b</name>"])
    root = ElementTree.parse(tmp_path / "out/labels/a.xml").getroot()
    assert root.findtext("filename") == "a.jpg"
    assert root.findtext("object/name") == "x\ufffd</name>"
    corners = [[int(corner.text) for corner in box] for box in root.iter("bndbox")]
    assert corners == [[11, 5, 30, 24], [50, 1, 50, 1]]


@parametrize_formats
def test_writer_memory_is_independent_of_box_count(tmp_path, format_name):
    image = tmp_path / "absent.jpg", 50, 40, np.array(BOX * 20), np.ones(20), np.zeros(20, int)
    with WRITERS[format_name](tmp_path, CLASSES) as writer:
        tracemalloc.start()
        for index in range(100):
            writer.add_image(PurePosixPath(f"{index}.jpg"), *image)
        gc.collect()
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert retained_bytes / 100 < 600  # 20 boxes alone are 640 bytes as an array


@parametrize_formats
def test_writer_reports_unwritable_directory(tmp_path, format_name):
    (tmp_path / "out").touch()
    with pytest.raises(UserError, match=r"Could not write .*out: .*--out"):
        write_labels(tmp_path, format_name, {})


def test_writer_rejects_name_outside_output_directory(tmp_path):
    with pytest.raises(ValueError, match="inside the output directory"):
        write_labels(tmp_path, "voc", {"../a.jpg": (BOX, [0])})
