"""Label Studio's regions, annotations and image URLs."""

import pytest

from daod.data import open_dataset
from tests.data import exports
from tests.data.exports import get_scenes, write_file, write_random_image
from tests.data.support import CAR, get_error_message, read_box_rows

SIZE = {"original_width": 40, "original_height": 30}
RECTANGLE = {"x": 50, "y": 20, "width": 25, "height": 40}  # 10 by 12 px at (20, 6)
ANNOTATION = {"result": exports.build_label_studio_results(CAR), "was_cancelled": False}


def build_task(image, *annotations):
    return {"data": {"image": image}, "annotations": list(annotations)}


def write_regions(root, *values):
    write_random_image(root / "a.jpg")
    results = [{"id": "r", "value": value, **SIZE} for value in values]
    return write_file(root / "export.json", [build_task("a.jpg", {"result": results})])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (RECTANGLE | {"rotation": 90, "rectanglelabels": ["car"]}, (8, 6, 20, 16)),
        ({"points": [[10, 20], [50, 30], [25, 60]], "polygonlabels": ["car"]}, (4, 6, 20, 18)),
        (
            {"x": 50, "y": 50, "radiusX": 25, "radiusY": 10, "rotation": 90, "labels": ["car"]},
            (17, 5, 23, 25),
        ),
    ],
)
def test_label_studio_reads_regions_in_both_exports(tmp_path, value, expected):
    file = write_regions(tmp_path, value)
    assert read_box_rows(file) == [("car", 0, *expected)]
    write_file(file, [{"photo": "a.jpg", "label": [value | SIZE]}])
    assert read_box_rows(file) == [("car", 0, *expected)]


def test_label_studio_merges_results_of_one_region(tmp_path):
    extras = ({"labels": ["car"]}, {"choices": ["red"]}, {"text": ["ABC"]})
    keypoint = {"x": 1, "y": 1, "width": 0.5, "keypointlabels": ["wheel"]}
    write_regions(tmp_path, RECTANGLE, *(RECTANGLE | extra for extra in extras), keypoint)
    assert read_box_rows(tmp_path) == [("car", 0, 20, 6, 30, 18)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (RECTANGLE, "exactly one label"),
        ({"x": 1, "height": 1, "labels": ["car"]}, "has no `y`"),
        ({"rle": [0], "brushlabels": ["car"]}, "brush masks"),
    ],
)
def test_label_studio_rejects_invalid_regions(tmp_path, value, expected):
    assert expected in get_error_message(write_regions(tmp_path, value))


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/upload/3/0a1b2c3d-a.jpg", "a.jpg"),
        ("/data/upload/3/0a1b2c3d-a.jpg", "images/0a1b2c3d-a.jpg"),
        ("/data/upload/3/0a1b2c3d-my_car_1.jpg", "my car (1).jpg"),
        ("/data/upload/3/0a1b2c3d-20240101-a.jpg", "20240101-a.jpg"),
        ("/data/local-files/?d=home%5Cme%5Cv%C3%A9lo.jpg", "images/vélo.jpg"),
        ("https://example.com/set/a%20b.jpg?signature=1", "a b.jpg"),
    ],
)
def test_label_studio_resolves_image_urls(tmp_path, url, file):
    image = write_random_image(tmp_path / file)
    write_file(tmp_path / "export.json", [build_task(url, ANNOTATION)])
    assert [record.path for record in open_dataset(tmp_path, role="all")] == [image]


def test_label_studio_reads_one_annotation_per_image(tmp_path):
    empty, cancelled = {"result": []}, ANNOTATION | {"was_cancelled": True}
    tasks = [
        build_task("a.jpg", ANNOTATION | {"updated_at": "2025"}, empty | {"updated_at": "2024"}),
        build_task("b.jpg", ANNOTATION | {"ground_truth": True}, empty | {"updated_at": "2025"}),
        build_task("c.jpg", cancelled, empty),
        build_task("d.jpg", cancelled),
        build_task("e.jpg") | {"predictions": [ANNOTATION]},
    ]
    for name in "abcde":
        write_random_image(tmp_path / f"{name}.jpg")
    write_file(tmp_path / "export.json", tasks)
    expected = [CAR, CAR._replace(name="b"), CAR._replace(name="c", objects=())]
    assert get_scenes(open_dataset(tmp_path, role="train")) == expected
    assert len(open_dataset(tmp_path, role="train", labels=False)) == 5
