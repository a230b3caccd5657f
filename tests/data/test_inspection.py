import json
import shutil

import pytest
from click.testing import CliRunner
from daod_cli import main
from PIL import Image

from tests.data import exports
from tests.data.exports import Scene, write_file, write_random_image


def run_inspect(*arguments, status=0):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def build_scene(name, *classes):
    return Scene(name, 40, 30, tuple((class_name, 4, 6, 20, 15) for class_name in classes))


@pytest.fixture
def streets(tmp_path):
    root = tmp_path / "streets"
    splits = {
        "train": [build_scene("a", "car", "car", "DontCare"), build_scene("b")],
        "val": [build_scene("c", "bus")],
    }
    exports.write_voc(root, splits)
    write_file(root / "ImageSets/Main/trainval.txt", "a\nb\nc")
    write_file(
        root / "Annotations/c.xml",
        exports.build_voc_xml(splits["val"][0], "<difficult>1</difficult>"),
    )
    return root


def test_inspect_counts_images_and_boxes(streets):
    summary = run_inspect(streets, "--json")
    assert (summary["format"], summary["images"], summary["images_without_objects"]) == (
        "voc",
        3,
        1,
    )
    assert summary["boxes"] == {"bus": 1, "car": 2}
    assert (summary["difficult"], summary["ignored"]) == ({"bus": 1}, {"(any class)": 1})
    assert summary["splits"]["train"]["boxes"] == {"bus": 0, "car": 2}
    assert summary["box_sizes"]["car"] == [12, 12, 12]
    assert summary["overlaps"] == []
    assert run_inspect(f"{streets}:val", "--json")["images"] == 1
    assert run_inspect(streets, "--json", "--map", "bus=car", "--classes", "CAR")["boxes"] == {
        "CAR": 3
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--classes", "cra"], "Did you mean 'car'"),
        (["--classes", ","], "at least one class"),
        (["--map", "bus"], "not OLD=NEW"),
        (["--map", "bus=car", "--map", "bus=van"], "mapped to two names"),
        (["--sheet", "sheet.xyz"], "Name a .jpg or .png"),
    ],
)
def test_inspect_rejects_invalid_options(streets, monkeypatch, options, message):
    monkeypatch.chdir(streets)
    assert message in run_inspect(streets, *options, status=2)


def test_inspect_accepts_all_images_missing_but_not_some(streets):
    (streets / "JPEGImages/a.jpg").unlink()
    assert "a is missing" in run_inspect(streets, status=2)
    shutil.rmtree(streets / "JPEGImages")
    summary = run_inspect(streets, "--json")
    assert (summary["images"], summary["boxes"]) == (3, {"bus": 1, "car": 2})
    assert ",images=DIR" in summary["repairs"][0]


def test_inspect_compares_domains_and_reports_overlaps(streets, tmp_path):
    night = tmp_path / "night"
    exports.write_voc(
        night,
        {"train": [build_scene("x", "Car")], "val": [build_scene("y", "van"), build_scene("z")]},
    )
    for name in "xy":
        Image.new("RGB", (40, 30), (51, 51, 51)).save(night / f"JPEGImages/{name}.jpg")
    shutil.copy(streets / "JPEGImages/a.jpg", night / "JPEGImages/z.jpg")
    summary = run_inspect(streets, night, "--json")
    comparison = summary["comparison"]
    assert (comparison["only_in_source"], comparison["only_in_target"]) == (["bus"], ["van"])
    assert comparison["target"]["brightness_percent"] == 20
    assert comparison["target"]["object_size_percent"] == 40
    assert comparison["overlaps"][0]["images"] == [str(night / "JPEGImages/z.jpg")]
    assert summary["target"]["overlaps"][0]["images"] == [str(night / "JPEGImages/y.jpg")]
    assert "images in both the source's train and the target's val" in run_inspect(streets, night)


def test_inspect_saves_contact_sheet(streets, tmp_path):
    write_random_image(tmp_path / "photos" / "a.jpg")
    output = run_inspect(streets, tmp_path / "photos", "--sheet", tmp_path / "new" / "sheet.png")
    assert "No labels were found" in output
    with Image.open(tmp_path / "new" / "sheet.png") as sheet:
        assert sheet.size == (2 * 484, 2 * 364)
        assert sheet.getpixel((2 + 4 * 12, 2 + 10 * 12)) == sheet.getpixel(
            (2 + 4 * 12, 2 + 11 * 12)
        )


def test_inspect_escapes_markup_in_names(tmp_path):
    root = tmp_path / "[bold]set\x1b[2J"
    write_random_image(root / "a.jpg")
    write_file(root / "a.txt", "0 .5 .5 .5 .5")
    write_file(root / "classes.txt", "[/red]:car:\x1b[31m")
    output = run_inspect(root)
    assert "[bold]set\\x1b[2J" in output
    assert "[/red]:car:\\x1b[31m" in output
