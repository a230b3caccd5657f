import json

import pytest

from daod.data import Kind
from daod.evaluation import read_results, score_results
from daod.utils.errors import UserError

GROUND_TRUTH = [[(1, 2, 11, 22, 1, Kind.OBJECT)], [(0, 0, 5, 5, 0, Kind.OBJECT)]]
RESULT = {"image_id": 9, "category_id": 3, "bbox": [1, 2, 10, 20], "score": 0.5}


@pytest.fixture
def write_results(tmp_path):
    def write_results(content):
        path = tmp_path / "results.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write_results


@pytest.fixture
def dataset_with_ids(build_dataset):
    return build_dataset(GROUND_TRUTH, ("car", "bus"), ids=[9, 4], category_ids=(7, 3))


@pytest.fixture
def dataset_without_ids(build_dataset, tmp_path):
    (tmp_path / "y.jpg").write_bytes(b"12345")
    return build_dataset(
        GROUND_TRUTH, ("car", "bus"), paths=[tmp_path / "a" / "y.jpg", tmp_path / "y.jpg"]
    )


def build_coco_file(
    names=("y.jpg", "a/y.jpg", "unscored.jpg"), classes=("BUS", "car"), **image_fields
):
    """Build the output of `daod predict`, with one bus on each image except the first."""
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": 640, "height": 480, "file_bytes": 5}
            | image_fields
            for image_id, name in enumerate(names)
        ],
        "categories": [{"id": 3 + label, "name": name} for label, name in enumerate(classes)],
        "annotations": [RESULT | {"image_id": image_id} for image_id in range(1, len(names))],
    }


def to_lists(detections):
    return [[field.tolist() for field in pred] for pred in detections]


EXPECTED_DETECTIONS = [[[[1, 2, 11, 22]], [0.5], [1]], [[], [], []]]


@pytest.mark.parametrize(
    "overrides", [{}, {"image_id": "9"}, {"image_id": 9.0, "category_id": 3.0}]
)
def test_read_results_matches_list_by_coco_ids(write_results, dataset_with_ids, overrides):
    path = write_results(json.dumps([RESULT | overrides]).encode("utf-8-sig"))
    assert to_lists(read_results(path, dataset_with_ids)) == EXPECTED_DETECTIONS


def test_score_results_is_zero_for_empty_list(write_results, dataset_with_ids):
    assert score_results(write_results([]), dataset_with_ids, metric="voc").per_class == {
        "car": 0,
        "bus": 0,
    }


def test_read_results_rejects_list_without_dataset_ids(write_results, dataset_without_ids):
    with pytest.raises(UserError, match="no COCO ids"):
        read_results(write_results([RESULT]), dataset_without_ids)


def test_score_results_applies_class_mapping_and_filter(write_results, dataset_with_ids):
    path, mapping = write_results([RESULT]), {"Car": "vehicle", "bus": "vehicle"}
    assert score_results(path, dataset_with_ids, mapping=mapping, metric="voc").per_class == {
        "vehicle": 50
    }
    assert score_results(path, dataset_with_ids, classes=["car"], metric="voc").per_class == {
        "car": 0
    }


def test_read_results_matches_coco_file_by_name(write_results, dataset_without_ids):
    assert (
        to_lists(read_results(write_results(build_coco_file()), dataset_without_ids))
        == EXPECTED_DETECTIONS
    )


def test_read_results_reports_unmatched_classes(write_results, dataset_without_ids, caplog):
    path = write_results(build_coco_file(classes=("bus", "tram")))
    assert to_lists(read_results(path, dataset_without_ids)) == EXPECTED_DETECTIONS
    assert "'tram', 'car'" in caplog.text
    scores = score_results(path, dataset_without_ids, metric="voc")
    assert scores.per_class == {"bus": 100}
    assert [note.split()[-1] for note in scores.notes[:2]] == ["tram.", "car."]


@pytest.mark.parametrize(
    ("info", "min_score", "conditions", "has_note"),
    [
        ({"score_threshold": 0.5}, 0.9, "file cut at score threshold 0.5", True),
        ({"score_threshold": 0}, 0.9, "file cut at score threshold 0", False),
        (
            {"score_threshold": 0.05, "max_detections": 7},
            0.9,
            "file cut at score threshold 0.05; file cut at 7 detections per image",
            False,
        ),
        ({}, 0.5012, "lowest score in the file 0.501", True),
        ({"score_threshold": "high"}, 0.051, "lowest score in the file 0.051", False),
        (["free-form"], 0.051, "lowest score in the file 0.051", False),
    ],
)
def test_score_results_reports_score_threshold(
    write_results, dataset_without_ids, info, min_score, conditions, has_note
):
    content = build_coco_file() | {"info": info}
    content["annotations"] = [row | {"score": min_score} for row in content["annotations"]]
    scores = score_results(write_results(content), dataset_without_ids, metric="voc")
    assert scores.protocol.endswith(f"2 images; {conditions}")
    assert any("no detections below score" in note for note in scores.notes) == has_note


def test_score_results_reports_min_score_of_list(write_results, dataset_with_ids):
    path = write_results([RESULT | {"score": 0.9}, RESULT])
    assert score_results(path, dataset_with_ids).protocol.endswith("lowest score in the file 0.5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_coco_file(["a/y.jpg"]), r"does not list .*y\.jpg"),
        (build_coco_file(["y.jpg"]), r"y\.jpg matches both .* and "),
        (build_coco_file(["y.jpg", "y.jpg"]), "duplicate file_name"),
        (build_coco_file(width=320), "size differs"),
        (build_coco_file(file_bytes=6), "size differs"),
        (
            build_coco_file() | {"categories": [{"id": 3, "name": name} for name in "ab"]},
            "duplicate image id or category id",
        ),
        (build_coco_file(classes=["tram"]), "no name in common"),
    ],
)
def test_read_results_rejects_mismatched_coco_file(
    write_results, dataset_without_ids, content, message
):
    with pytest.raises(UserError, match=message):
        read_results(write_results(content), dataset_without_ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([RESULT | {"image_id": 5}], "image_id 5 is not"),
        ([RESULT | {"category_id": 0}], "category_id 0 is not"),
        ([RESULT | {"score": float("nan")}], "index 0 .* score nan"),
        ([RESULT | {"bbox": [0, 0, float("inf"), 1]}], "finite numbers"),
        ([RESULT, RESULT | {"score": "nan"}], "index 1 .* score nan"),
        ([RESULT | {"bbox": [5, 5, -1, 1]}], "x, y, width, height"),
        ([RESULT | {"bbox": [1, 2, 3]}], r"\[0\]\.bbox"),
        ([{"image_id": 9, "category_id": 3, "bbox": [1, 2, 3, 4]}], "field `score`"),
        ({"results": []}, "not a JSON list"),
        (b"", "not valid JSON"),
        (b'[{"image_id": "\xff"}]', "not valid JSON"),
        pytest.param(b'[{"x":' + b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_read_results_rejects_malformed_file(write_results, dataset_with_ids, content, message):
    with pytest.raises(UserError, match=rf"results\.json.*{message}"):
        read_results(write_results(content), dataset_with_ids)


def test_read_results_rejects_missing_file(tmp_path, dataset_with_ids):
    with pytest.raises(UserError, match=r"absent\.json"):
        read_results(tmp_path / "absent.json", dataset_with_ids)
