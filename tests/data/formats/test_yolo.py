"""YOLO's ambiguities: where a manifest's paths lead, extra columns, and blank class names."""

import pytest

from daod.data import open_dataset
from tests.data import exports
from tests.data.exports import generate_splits, get_scenes, write_file, write_random_image
from tests.data.support import get_error_message, read_box_rows

SPLITS = f"train: images/train\nval: images/val\nnames: {list(exports.CLASSES)}\n"
BOX, CORNERS = "0 .5 .5 .5 .2", (10, 12, 30, 18)
ORIENTED = "0 .25 .5 .5 .4 .75 .5 .5 .6"


def write_labels(root, text, names="part"):
    write_random_image(root / "images/a.jpg")
    write_file(root / "labels/a.txt", text)
    write_file(root / "classes.txt", names)


@pytest.mark.parametrize(
    ("manifest", "path"),
    [
        ("project/cars.yaml", "cars"),
        ("project/configs/cars.yaml", "cars"),
        ("project/yolov5/data/cars.yaml", "../datasets/cars"),
    ],
)
def test_manifest_path_resolves_as_in_ultralytics(tmp_path, manifest, path):
    expected = generate_splits(0)
    exports.write_yolo(tmp_path / "project/datasets/cars", expected)
    exports.write_yolo(tmp_path / "project/datasets/other", generate_splits(1))
    file = write_file(tmp_path / manifest, f"path: {path}\n{SPLITS}")
    assert {role: get_scenes(open_dataset(file, role=role)) for role in expected} == expected


@pytest.mark.parametrize("labels", [True, False])
def test_unresolved_manifest_does_not_read_nested_files(tmp_path, labels):
    write_labels(tmp_path / "other", BOX)
    file = write_file(tmp_path / "cars.yaml", f"path: gone\n{SPLITS}")
    assert "images/train does not exist" in get_error_message(file, role="train", labels=labels)
    assert "does not exist" in get_error_message(
        f"{file},images={tmp_path / 'other'}", role="train"
    )


@pytest.mark.parametrize(
    "text",
    [
        f"{BOX} 0",
        f"{BOX} 17",
        f"{BOX} 0.91 17",
        f"{BOX} 0.910000 2.000000",
        f"{BOX} 17 0.91",
        f"{BOX} 0.91 1\n0 .2 .2 .1 .1 0.1 2",
        f"{BOX} 0.1 0.1 2 0.9 0.9 1",
        f"{BOX} 0.1 0.1 2.000000",
        f"{BOX} 0 0 0 0 0 0",
        ORIENTED,
        f"{ORIENTED} 0.91",
        f"{ORIENTED} 17",
        f"{ORIENTED} 0.91 17\n0 0 0 1 0 1 1 0 1 0.1 18",
        "0 .25 .4 .75 .4 .5 .6",
    ],
)
def test_rows_ignore_extra_columns(tmp_path, text):
    write_labels(tmp_path, text)
    assert [row[2:] for row in read_box_rows(tmp_path)] == [CORNERS]


@pytest.mark.parametrize(
    ("text", "option", "expected"),
    [
        (f"{BOX} 0.91 1", "boxes", CORNERS),
        (f"{BOX} 1 0.91", "boxes", CORNERS),
        (f"{BOX} 0.91 0.35", "boxes", CORNERS),
        (f"{BOX} 0.91 0.35 4", "boxes", CORNERS),
        (f"{BOX} 0.91 1\n0 .2 .2 .1 .1 0.1", "boxes", CORNERS),
        (f"{BOX} .3 .45 1 .7 .45 1", "boxes", CORNERS),
        (f"{BOX} .3 .45 .98 .7 .45 .97", "boxes", CORNERS),
        (f"{BOX} .3 .45 .7 .45", "boxes", CORNERS),
        (f"{BOX} .3 .45 .7 .45 .5 .5 -1 -1 .6 .55", "boxes", CORNERS),
        (f"{BOX} 0.9 1", "polygons", (20, 6, 36, 30)),
        (f"{ORIENTED} 0.91 1", "scored-polygons", CORNERS),
        ("0 .25 .4 .75 .4 .5 .6 0.91", "polygons", CORNERS),
    ],
)
def test_ambiguous_rows_require_option(tmp_path, text, option, expected):
    write_labels(tmp_path, text)
    assert f",rows={option}" in get_error_message(tmp_path)
    assert [row[2:] for row in read_box_rows(f"{tmp_path},rows={option}")] == [expected]


@pytest.mark.parametrize(
    ("ids", "expected"), [((0, 3), ["car", "van"]), ((1, 2), ["bus", "van"]), ((0,), ["car"])]
)
def test_name_list_blank_line_is_resolved_by_class_ids(tmp_path, ids, expected):
    write_labels(tmp_path, "\n".join(f"{i} .5 .5 .5 .5" for i in ids), "car\n\nbus\nvan\n\n")
    assert [row[0] for row in read_box_rows(tmp_path)] == expected


def test_name_list_rejects_ambiguous_blank_line(tmp_path):
    write_labels(tmp_path, "2 .5 .5 .5 .5", "car\n\nbus\nvan")
    expected = "classes.txt:2: this line is blank, so the class id 2 could be 'bus' or 'van'"
    assert expected in get_error_message(tmp_path)


def test_triangle_among_polygons_is_read_as_polygon(tmp_path):
    write_labels(tmp_path, f"{BOX} 0.9 0.4")
    write_random_image(tmp_path / "images/b.jpg")
    write_file(tmp_path / "labels/b.txt", ORIENTED)
    assert [row[2:] for row in read_box_rows(tmp_path)] == [(20, 6, 36, 15), CORNERS]


def test_centered_oriented_box_is_not_read_as_keypoints(tmp_path):
    write_labels(tmp_path, "0 .4 .4 .6 .4 .6 .6 .4 .6")
    assert [row[2:] for row in read_box_rows(tmp_path)] == [(16, 12, 24, 18)]
