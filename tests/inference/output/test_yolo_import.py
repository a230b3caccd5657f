"""The YOLO output, read by the rules of Ultralytics and of Label Studio's converter."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import daod
from daod.data import open_dataset
from tests.inference.output.support import run_predict, write_noise_image

FLAT_NAMES = ["a.jpg", "a.png", "B.JPG", "c.v2.gif", "classes.jpeg", "d.tif"]
NESTED_NAMES = ["a.jpg", "day/a.jpg", "images/a.jpg", "day/images/b.bmp"]


def read_size_and_boxes(image_file, label_file):
    """Return the image's size, which identifies it, and its boxes in pixels."""
    with Image.open(image_file) as image:
        assert image.mode == "RGB"
        size = image.size
    rows = np.loadtxt(label_file, ndmin=2)
    assert rows.shape[1] == 5
    assert 0 <= rows.min() <= rows[:, 1:].max() <= 1
    return size, np.c_[rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 3:]] * np.tile(size, 2)


def import_like_ultralytics(directory):
    config = yaml.safe_load((directory / "data.yaml").read_text())
    assert list(config["names"].values()) == ["véhicule", "no"]
    for image_file in (directory / config["train"]).resolve().rglob("[!.]*.*"):
        assert image_file.suffix[1:].lower() in ("bmp", "jpeg", "jpg", "png", "tif", "webp")
        before, _, after = image_file.as_posix().rpartition("/images/")
        yield read_size_and_boxes(image_file, Path(before, "labels", after).with_suffix(".txt"))


def import_like_label_studio(directory):
    directory /= re.search(r"import yolo -i (\S+)", (directory / "data.yaml").read_text())[1]
    assert (directory / "classes.txt").read_text("utf-8").splitlines() == ["véhicule", "no"]
    for image_file in (directory / "images").iterdir():
        if image_file.name.endswith((".jpg", ".jpeg", ".png")):
            yield read_size_and_boxes(image_file, directory / "labels" / f"{image_file.stem}.txt")


def predict_coco_boxes(images):
    run_predict(images, out="coco")
    content = json.loads(Path("coco/annotations.json").read_text())
    return {
        (image["width"], image["height"]): [
            row["bbox"] for row in content["annotations"] if row["image_id"] == image["id"]
        ]
        for image in content["images"]
    }


def assert_both_tools_import(directory, expected):
    for import_dataset in (import_like_ultralytics, import_like_label_studio):
        actual = list(import_dataset(directory))
        assert sorted(size for size, _ in actual) == sorted(expected)
        for size, boxes in actual:
            np.testing.assert_allclose(boxes, expected[size], atol=1e-4)
    assert len(open_dataset(directory, role="all").boxes) == 3 * len(expected)


@pytest.mark.parametrize("names", [FLAT_NAMES, NESTED_NAMES])
@pytest.mark.parametrize("has_hard_links", [True, False])
def test_yolo_output_imports_after_it_and_images_move(names, has_hard_links, monkeypatch):
    def raise_link_error(*_):
        raise OSError("Invalid cross-device link")

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_link_error)
    for index, name in enumerate(names):
        write_noise_image(f"photos/{name}", (60 + index, 40))
    counts = np.random.default_rng(0).integers(7000, 8000, (40, 50), np.uint16)
    Image.fromarray(counts).save("photos/thermal.png")
    expected = predict_coco_boxes("photos")
    run_predict(format="yolo")
    Path("photos").rename("archive")
    assert_both_tools_import(Path("out").rename("moved"), expected)


def test_yolo_output_reuses_existing_images_directory():
    write_noise_image("dataset/images/a.JPG")
    run_predict("dataset/images", out="dataset", format="yolo")
    assert [path.name for path in Path("dataset/images").iterdir()] == ["a.JPG"]
    assert_both_tools_import(Path("dataset"), predict_coco_boxes("dataset/images"))


def test_yolo_labels_open_with_original_images():
    for name in ("a.JPG", "day/a.tif", "images/b.jpg"):
        write_noise_image(f"photos/{name}")
    run_predict(format="yolo")
    dataset = open_dataset("out,images=photos", role="all")
    assert [len(record.boxes) for record in dataset] == [3, 3, 3]


@pytest.mark.parametrize("name", ["images/other.jpg", "classes.txt"])
def test_yolo_output_rejects_conflicting_files(name):
    write_noise_image("photos/a.jpg")
    write_noise_image(f"out/{name}", format="JPEG")
    with pytest.raises(daod.UserError, match=Path(name).parts[0]):
        run_predict(format="yolo")
    assert not Path("out/labels").exists()
