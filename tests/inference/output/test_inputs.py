import json
import os
from pathlib import Path

import pytest
from PIL import Image

import daod
from tests.inference.output.support import run_predict, write_noise_image


def write_mask(name):
    mask = Image.new("L", (60, 40))
    mask.paste(255, (10, 10, 30, 30))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    mask.save(name)


def read_image_names():
    content = json.loads(Path("out/annotations.json").read_text())
    return [image["file_name"] for image in content["images"]]


def test_predict_reports_each_skipped_file_with_reason(caplog):
    write_noise_image("photos/a.jpg")
    write_mask("photos/a_mask.png")
    write_mask("photos/masks/a.png")
    for name in ("b.HEIC", "c.dng", "d.mov", "e.svg", "f.jpg", "notes.txt", "README"):
        Path("photos", name).write_text("text")
    expected = {
        "a_mask.png": "segmentation mask",
        "masks/a.png": "segmentation mask",
        "b.HEIC": "HEIC",
        "c.dng": "camera raw",
        "d.mov": "video",
        "e.svg": "unsupported format",
        "f.jpg": "cannot read",
    }
    summary = run_predict()
    assert (summary.images, len(summary.skipped)) == (1, len(expected))
    for name, kind in expected.items():
        assert any(name in line and kind in line for line in summary.skipped)
        assert any(Path(name).name in line and kind in line for line in caplog.messages)


def test_predict_selects_photos_by_content_not_name():
    names = ["IMG001", "a.jpg", "a_label.png", "a_mask.png", "b.jpg_large", "mask/a.png"]
    for name in names:
        write_noise_image(f"photos/{name}", format="PNG")
    assert run_predict().skipped == []
    assert read_image_names() == names


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["photos/SegmentationClass"], ["a.png"]),
        (["photos", "photos/SegmentationClass"], ["SegmentationClass/a.png", "a.jpg"]),
        (["photos/SegmentationClass/a.png", "photos"], ["SegmentationClass/a.png", "a.jpg"]),
    ],
)
def test_predict_includes_explicitly_passed_masks(arguments, expected):
    write_noise_image("photos/a.jpg")
    write_mask("photos/SegmentationClass/a.png")
    assert run_predict(arguments).skipped == []
    assert read_image_names() == expected


def test_predict_explains_directory_of_only_heic_files():
    Path("photos").mkdir()
    Path("photos/a.heic").write_text("text")
    with pytest.raises(daod.UserError, match=r"a\.heic.*HEIC photo\. Convert it"):
        run_predict()
    assert not Path("out").exists()


def test_predict_writes_one_visualization_per_image():
    write_noise_image("photos/a.png")
    write_noise_image("photos/a.png.jpg")
    run_predict()
    assert len(list(Path("out/pictures").iterdir())) == 2


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc"])
def test_predict_accepts_non_utf8_file_names(format_name):
    write_noise_image("a.jpg")
    Path("photos").mkdir()
    Path("a.jpg").rename(os.fsdecode(b"photos/caf\xe9.jpg"))
    Path(os.fsdecode(b"photos/\xe9.jpg")).write_text("corrupt")
    summary = run_predict(format=format_name)
    assert (summary.images, len(summary.skipped)) == (1, 1)
