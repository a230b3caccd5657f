"""Predictions files in the layouts of daod, Ultralytics, detectron2 and SAHI."""

import json
import logging
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from PIL import Image

from daod.data import open_dataset
from daod.data.formats.writers import WRITERS
from daod.inference.prediction_files import read_predictions, resolve_predictions_spec
from daod.utils.errors import UserError

CLASSES = ("person", "car")
FILE_NAMES = ("007.png", "a.b.png", "c.png")
CAR = [[20, 10, 60, 40, 0.75, 1]]
CAR_ROW = "0.2 0.25 0.2 0.3 0.75"  # on a 200x100 image


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def target():
    return open_target(write_images("data/train", FILE_NAMES))


def write_images(directory, names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 100)).save(Path(directory, name))
    return directory


def open_target(spec):
    return open_dataset(spec, role="train", labels=False)


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def make_result(image_id, category_id=1, **fields):
    result = {"image_id": image_id, "category_id": category_id, "bbox": [20, 10, 40, 30]}
    return result | {"score": 0.75} | fields


def make_coco(file_names, annotations, names=("car",), first_id=1):
    return {
        "images": [
            {"id": image_id, "file_name": name, "width": 200, "height": 100}
            for image_id, name in enumerate(file_names, first_id)
        ],
        "categories": [{"id": key, "name": name} for key, name in enumerate(names, 1)],
        "annotations": annotations,
    }


def read_rows(spec, images, mapping=None):
    """Return per image None, or the rows (x1, y1, x2, y2, score, label)."""
    return [
        None if detections is None else np.column_stack(detections).round(3).tolist()
        for detections in read_predictions(spec, images, CLASSES, mapping or {}).detections
    ]


def write_predict_output(format, target):
    with WRITERS[format](Path("out"), ["car", "tree"]) as writer:
        for record, count in zip(target[:2], (1, 0), strict=True):
            name, boxes = PurePosixPath(record.path.name), [CAR[0][:4]] * count
            writer.add_image(name, record.path, 200, 100, boxes, [0.75] * count, [0] * count)


@pytest.mark.parametrize("spec", ["out", "out/annotations.json"])
def test_predict_output_distinguishes_empty_from_uncovered_images(target, spec):
    write_predict_output("coco", target)
    assert read_rows(spec, target) == [CAR, [], None]


@pytest.mark.parametrize("spec", ["out", "out/labels", "out/data.yaml"])
def test_predict_yolo_output_is_rejected_for_lack_of_scores(target, spec):
    write_predict_output("yolo", target)
    with pytest.raises(UserError, match="--format coco"):
        read_rows(spec, target)


def test_classes_match_by_name_and_mapping_with_one_warning(target, caplog):
    names = ("tree", "truck", "Car", "kite")
    annotations = [make_result(1, category_id) for category_id in (1, 2, 3)]
    spec = write_file("p.json", make_coco(["007.png"], annotations, names))
    with caplog.at_level(logging.WARNING):
        predictions = read_predictions(spec, target, CLASSES, {"truck": "car"})
    assert predictions.detections[0].labels.tolist() == [1, 1]
    assert predictions.is_declared.tolist() == [False, True]
    assert predictions.names == names
    [message] = caplog.messages
    assert "dropped: tree." in message
    assert "lacks: person." in message


@pytest.mark.parametrize(
    "prefix", ["", "./", "train/", "/content/frames/", "C:\\sets\\train\\images\\"]
)
def test_file_names_match_after_the_images_moved(target, prefix):
    content = make_coco([prefix + "c.png", prefix + "other.png"], [make_result(1), make_result(2)])
    assert read_rows(write_file("p.json", content), target) == [None, None, CAR]


@pytest.mark.parametrize("file_names", [["val/c.png"], ["day/c.png", "night/c.png"], ["x.png"]])
def test_images_of_another_directory_do_not_match(target, file_names):
    with pytest.raises(UserError, match="no image in common"):
        read_rows(write_file("p.json", make_coco(file_names, [make_result(1)])), target)


def test_repeated_file_names_need_their_directory():
    images = open_target(write_images("data", ["day/1.png", "night/1.png"]))
    spec = write_file("p.json", make_coco(["/old/night/1.png"], [make_result(1)]))
    assert read_rows(spec, images) == [None, CAR]
    with pytest.raises(UserError, match="matches both"):
        read_rows(write_file("p.json", make_coco(["1.png"], [make_result(1)])), images)


@pytest.mark.parametrize("with_file_name", [False, True])
@pytest.mark.parametrize("first_id", [0, 1])
def test_ultralytics_json_with_stems_as_ids(target, with_file_name, first_id):
    results = [make_result(7, first_id), make_result("a.b", first_id + 1)]
    for result, name in zip(results, FILE_NAMES[:2], strict=True):
        result |= {"file_name": name} if with_file_name else {}
    write_file("p.json", results)
    write_file("data.yaml", "names: {0: car, 1: person}")
    assert read_rows("p.json,names=data.yaml", target) == [CAR, [[*CAR[0][:5], 0]], None]
    with pytest.raises(UserError, match=",names=FILE"):
        read_rows("p.json", target)


def test_ambiguous_first_category_id_must_be_specified(target):
    write_file("p.json", [make_result("c", 1)])
    write_file("names.txt", "car\nperson\n")
    with pytest.raises(UserError, match="'person' if the ids count from 0, and 'car'"):
        read_rows("p.json,names=names.txt", target)
    assert read_rows("p.json,names=names.txt,first_id=1", target)[2] == CAR
    assert read_rows("p.json,names=names.txt,first_id=0", target)[2][0][5] == 0


def test_results_list_with_category_names(target):
    spec = write_file("p.json", [make_result("c.png", 2, category_name="car")])
    assert read_rows(spec, target) == [None, None, CAR]


@pytest.mark.parametrize("target_spec", ["data/train/_annotations.coco.json", "data"])
def test_results_list_uses_the_ids_but_not_the_boxes_of_the_target(target_spec):
    for split, file_names, names in (
        ("train", FILE_NAMES[::-1], ("person", "car")),
        ("test", ("x.png", "y.png", "z.png"), ("car", "person")),
    ):
        content = make_coco(file_names, ["not decodable as an annotation"], names)
        write_file(f"{write_images(f'data/{split}', file_names)}/_annotations.coco.json", content)
    spec = write_file("p.json", [make_result(1, 2)])
    assert read_rows(spec, open_target(target_spec)) == [None, None, CAR]


def test_results_list_takes_its_ids_from_a_named_coco_file(target):
    write_file("index.json", make_coco(["c.png"], [], first_id=7))
    write_file("p.json", [make_result(7)])
    assert read_rows("p.json,names=index.json", target) == [None, None, CAR]
    with pytest.raises(UserError, match="first_id= needs"):
        read_rows("p.json,names=index.json,first_id=0", target)
    write_file("p.json", [make_result(8)])
    with pytest.raises(UserError, match="image_id 8 is not defined"):
        read_rows("p.json,names=index.json", target)


def test_image_id_that_is_both_a_stem_and_a_coco_id_is_rejected():
    write_images("data", FILE_NAMES)
    images = open_target(write_file("data/coco.json", make_coco(FILE_NAMES, [], first_id=5)))
    write_file("p.json", [make_result(7)])
    write_file("names.txt", "car")
    with pytest.raises(UserError, match="a file stem or an id"):
        read_rows("p.json,names=names.txt", images)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"score": None}, "no score.*--tgt-labelled"),
        ({"score": 1}, "every score is 1.*--tgt-labelled"),
        ({"score": 75}, "score 75, which is not from 0 to 1"),
        ({"score": -0.5}, "not from 0 to 1"),
        ({"bbox": [0.1, 0.1, 0.2, 0.3]}, "first 2 pixels"),
        ({"bbox": [120, 50, 190, 90]}, "3 of 3 boxes extend far outside"),
        ({"bbox": [1, 1, -5, 5]}, "x, y, width, height"),
        ({"category_id": 0}, "category_id 0 is not defined"),
        ({"category_id": 2**70}, "category_id"),
    ],
)
def test_invalid_coco_detections_are_rejected(target, fields, message):
    spec = write_file("p.json", make_coco(FILE_NAMES, [make_result(1) | fields] * 3))
    with pytest.raises(UserError, match=message):
        read_rows(spec, target)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"categories": [{"id": 1, "name": "tree"}]}, "no name in common.*--map"),
        ({"categories": []}, "no `categories`"),
        ({"annotations": []}, "no detections"),
        ({"images": [{"id": 1, "file_name": "c.png", "width": 64, "height": 64}]}, "size differs"),
        ({"images": [{"id": 1, "file_name": name} for name in FILE_NAMES]}, "image_id twice"),
    ],
)
def test_invalid_coco_files_are_rejected(target, fields, message):
    spec = write_file("p.json", make_coco(FILE_NAMES, [make_result(1)]) | fields)
    with pytest.raises(UserError, match=message):
        read_rows(spec, target)


@pytest.mark.parametrize(
    ("names_file", "spec"),
    [
        ("predict/labels/classes.txt", "predict"),
        ("predict/classes.txt", "predict/labels"),
        ("predict/data.yaml", "predict/data.yaml"),
        ("other/data.yaml", "predict,names=other/data.yaml"),
    ],
)
def test_yolo_directory_finds_its_class_names(target, names_file, spec):
    write_file(names_file, "names: [car]" if names_file.endswith(".yaml") else "car\n")
    write_file("predict/labels/007.txt", f"0 {CAR_ROW}\n0 0.9 0.5 0.3 1 1\n")
    write_file("predict/labels/a.b.txt", "")
    write_file("predict/labels/other.txt", f"0 {CAR_ROW}\n")
    assert read_rows(spec, target) == [[*CAR, [150, 0, 200, 100, 1, 1]], [], None]


@pytest.mark.parametrize(
    ("row", "option"),
    [
        (f"0 {CAR_ROW} 12", ""),
        ("0 0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4 0.75", ""),
        ("0 0.1 0.1 0.3 0.1 0.3 0.4 0.75", ",rows=scored-polygons"),
    ],
)
def test_yolo_tracks_and_polygons_give_boxes(target, row, option):
    write_file("labels/classes.txt", "car")
    write_file("labels/c.txt", row)
    assert read_rows("labels" + option, target) == [None, None, CAR]


@pytest.mark.parametrize(
    ("file", "row", "option", "message"),
    [
        ("c.txt", f"0 {CAR_ROW}", "", "no class names.*,names=FILE"),
        ("c.txt", "0 0.2 0.25 0.2 0.3", ",names=n.txt", "c.txt:1.*save_conf.*--tgt-labelled"),
        ("c.txt", "0 0.2 0.25 0.2 0.3 75", ",names=n.txt", "not from 0 to 1"),
        ("c.txt", "0 0.2 0.25 -0.2 0.3 0.5", ",names=n.txt", "negative"),
        ("c.txt", "0 20 10 60 40 0.5", ",names=n.txt", "not pixels"),
        ("c.txt", f"1 {CAR_ROW}", ",names=n.txt", "class id 1 is not among the 1"),
        ("c.txt", "", ",names=n.txt", "no detections"),
        ("x.txt", f"0 {CAR_ROW}", ",names=n.txt", "no image in common"),
        ("val/c.txt", f"0 {CAR_ROW}", ",names=n.txt", "no image in common"),
        ("c.txt", f"0 {CAR_ROW}", ",name=n.txt", "Did you mean 'names'"),
        ("c.txt", f"0 {CAR_ROW}", ",names=missing.txt", "no such file"),
        ("c.xml", "", "", "no YOLO text files"),
    ],
)
def test_invalid_yolo_directories_are_rejected(target, file, row, option, message):
    write_file("n.txt", "car")
    write_file(f"predict/{file}", row)
    with pytest.raises(UserError, match=message):
        read_rows("predict" + option, target)


@pytest.mark.parametrize("directory", ["runs/detect/val", "runs/detect/val/labels"])
def test_ultralytics_val_directory_is_not_a_split(target, directory):
    write_file("runs/detect/val/labels/c.txt", f"0 {CAR_ROW}")
    spec = f"{directory},names={write_file('n.txt', 'car')}"
    assert read_rows(spec, target) == [None, None, CAR]


def test_resolved_spec_is_independent_of_the_working_directory(target, monkeypatch):
    write_file("predict/c.txt", f"0 {CAR_ROW}")
    spec = resolve_predictions_spec(f"predict,names={write_file('n.txt', 'car')}")
    monkeypatch.chdir("data")
    assert read_rows(spec, target) == [None, None, CAR]


@pytest.mark.parametrize("seed", range(3))
def test_random_detections_are_identical_in_both_formats(target, seed):
    rng = np.random.default_rng(seed)
    expected, annotations, lines = [[], [], []], [], ["", "", ""]
    for index in [0, 1, 2, *rng.integers(3, size=20).tolist()]:
        x, y, width, height = rng.integers(1, 50, 4).tolist()
        label, score = int(rng.integers(2)), int(rng.integers(1, 100)) / 100
        expected[index].append([x, y, x + width, y + height, score, 1 - label])
        annotations.append(
            make_result(index + 1, label + 1, bbox=[x, y, width, height], score=score)
        )
        center = f"{(x + width / 2) / 200} {(y + height / 2) / 100}"
        lines[index] += f"{label} {center} {width / 200} {height / 100} {score}\n"
    write_file("p.json", make_coco(FILE_NAMES, annotations, CLASSES[::-1]))
    write_file("labels/classes.txt", "car\nperson")
    for name, text in zip(FILE_NAMES, lines, strict=True):
        write_file(f"labels/{Path(name).stem}.txt", text)
    assert read_rows("p.json", target) == read_rows("labels", target) == expected
