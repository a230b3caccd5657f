"""Rotation, scores, duplicates, resized images and unsupported formats, across the readers."""

import numpy as np
import pytest
from PIL import Image

from daod.data import Kind, open_dataset
from daod.data.formats.shapes import enclose_ellipse, enclose_rectangle
from tests.data import exports
from tests.data.exports import Scene, write_file, write_random_image
from tests.data.support import CAR, get_error_message, read_box_rows, write_coco_annotations

BAR = Scene("a", 40, 30, (("car", 10, 12, 30, 16),))


def read_boxes(spec):
    return [row[2:] for row in read_box_rows(spec)]


@pytest.mark.parametrize("seed", range(5))
def test_rotated_shapes_match_pillow(seed):
    rng = np.random.default_rng(seed)
    (half_width, half_height), degrees = rng.integers(20, 60, 2), rng.uniform(-400, 400)
    corners = (200 - half_width, 200 - half_height, 200 + half_width, 200 + half_height)
    y, x = np.mgrid[:400, :400] - 199.5
    rectangle = Image.fromarray((abs(x) < half_width) & (abs(y) < half_height))
    ellipse = Image.fromarray((x / half_width) ** 2 + (y / half_height) ** 2 < 1)
    for image, pivot, actual in (
        (rectangle, None, enclose_rectangle(corners, degrees)),
        (rectangle, corners[:2], enclose_rectangle(corners, degrees, corners[:2])),
        (ellipse, None, enclose_ellipse(200, 200, half_width, half_height, degrees)),
    ):
        expected = image.rotate(-degrees, center=pivot).getbbox()
        np.testing.assert_allclose(np.clip(actual, 0, 400), expected, atol=1.5)


@pytest.mark.parametrize(("degrees", "box"), [(90.0, (18, 4, 22, 24)), (0.0, (10, 12, 30, 16))])
def test_coco_and_voc_apply_cvat_rotation(tmp_path, degrees, box):
    attributes = {"occluded": False, "rotation": degrees}
    write_coco_annotations(tmp_path / "coco", {"bbox": [10, 12, 20, 4], "attributes": attributes})
    write_random_image(tmp_path / "voc/a.jpg")
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    write_file(
        tmp_path / "voc/a.xml", exports.build_voc_xml(BAR, f"<attributes>{attribute}</attributes>")
    )
    assert read_boxes(tmp_path / "coco") == read_boxes(tmp_path / "voc") == [box]


def test_voc_applies_rolabelimg_rotation(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    box = "<robndbox><cx>20</cx><cy>14</cy><w>20</w><h>4</h><angle>1.570796</angle></robndbox>"
    write_file(
        tmp_path / "a.xml", f"<annotation><object><name>car</name>{box}</object></annotation>"
    )
    assert read_boxes(tmp_path) == [(18, 4, 22, 24)]


def test_coco_reads_cvat_masks_as_objects(tmp_path):
    crowd = {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"counts": [], "size": [30, 40]}}
    mask = crowd | {"attributes": {"occluded": False, "rotation": 45}}
    file = write_coco_annotations(tmp_path, mask, crowd, crowd | {"attributes": ["wet"]})
    assert [row[1] for row in read_box_rows(file)] == [Kind.OBJECT, Kind.CROWD, Kind.CROWD]
    assert read_box_rows(f"{file},masks=crowds") == [("car", Kind.CROWD, 1, 2, 4, 6)] * 3


def write_scored(root, format, scores):
    """Write one box for each score. A box's x1 is twice its index."""
    write_random_image(root / "a.jpg")
    scenes = [CAR._replace(objects=(("car", 2 * i, 6, 20, 18),)) for i in range(len(scores))]
    scene = CAR._replace(objects=tuple(scene.objects[0] for scene in scenes))

    def add_scores(entries):
        for entry, score in zip(entries, scores, strict=False):
            entry["score"] = score

    if format in ("yolo", "kitti"):
        write_rows = getattr(exports, f"build_{format}_rows")
        lines = write_rows(scene).splitlines()
        write_file(
            root / "a.txt", "\n".join(f"{a} {b}" for a, b in zip(lines, scores, strict=True))
        )
    elif format == "voc":
        template = exports.build_voc_xml(scene, "<score>{}</score>")
        write_file(root / "a.xml", template.format(*scores))
    elif format == "csv":
        lines = [f"a.jpg,car,{2 * i},6,20,18,{score}" for i, score in enumerate(scores)]
        write_file(root / "boxes.csv", "\n".join(["image,label,x1,y1,x2,y2,confidence", *lines]))
    elif format == "coco":
        add_scores((content := exports.build_coco_json([scene]))["annotations"])
        write_file(root / "labels.json", content)
    elif format == "bdd":
        add_scores((frame := exports.build_bdd_frame(scene))["labels"])
        write_file(root / "labels.json", [frame])
    else:
        add_scores((content := exports.build_labelme_json(scene))["shapes"])
        write_file(root / "a.json", content)


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "kitti", "csv", "bdd", "labelme"])
def test_min_score_filters_predictions(tmp_path, format):
    write_scored(tmp_path, format, [0.05, 0.97, 0.5])
    assert [box[0] for box in read_boxes(tmp_path)] == [2, 4]
    assert "score below 0.5, dropped" in "".join(open_dataset(tmp_path, role="all").notes)
    assert [box[0] for box in read_boxes(f"{tmp_path},min_score=0.9")] == [2]
    assert len(read_boxes(f"{tmp_path},min_score=0")) == 3
    assert "'high' is not a number" in get_error_message(f"{tmp_path},min_score=high")

    write_scored(tmp_path, format, [5.5, 97.5])
    assert "score 5.5, which is not from 0 to 1" in get_error_message(tmp_path)
    assert [box[0] for box in read_boxes(f"{tmp_path},min_score=50")] == [2]


@pytest.mark.parametrize("placeholder", [1.0, 0, -1])
def test_constant_score_is_treated_as_placeholder(tmp_path, placeholder):
    write_scored(tmp_path, "kitti", [placeholder] * 2)
    dataset = open_dataset(tmp_path, role="all")
    assert (len(dataset.boxes), dataset.notes) == (2, ())


@pytest.mark.parametrize(
    ("export", "count"), [("yolo", 2), ("csv_roboflow", 2), ("labelme", 2), ("coco", 3), ("voc", 3)]
)
def test_duplicates_option_overrides_format_default(tmp_path, export, count):
    scene = CAR._replace(objects=(*CAR.objects, ("vélo", *CAR.objects[0][1:]), *CAR.objects))
    exports.EXPORTS[export](tmp_path, {"train": [scene, scene._replace(name="b")]})
    counts = [
        len(read_box_rows(f"{tmp_path}{x}")) for x in ("", ",duplicates=keep", ",duplicates=drop")
    ]
    assert counts == [2 * count, 6, 4]


@pytest.mark.parametrize("export", ["voc", "coco", "cvat", "labelme", "csv_roboflow"])
@pytest.mark.parametrize("scale", [2, 0.7])
def test_sizes_option_resolves_resized_image(tmp_path, export, scale):
    exports.EXPORTS[export](tmp_path, {"train": [CAR]})
    write_random_image(next(tmp_path.rglob("a.jpg")), round(40 * scale), round(30 * scale))
    assert ",sizes=stated" in get_error_message(tmp_path)
    box = np.array(CAR.objects[0][1:])
    np.testing.assert_allclose(read_boxes(f"{tmp_path},sizes=stated"), [box * scale])
    np.testing.assert_allclose(read_boxes(f"{tmp_path},sizes=actual"), [box])


def test_declared_size_is_ignored_if_boxes_exceed_it(tmp_path):
    scenes = [CAR, CAR._replace(name="b", objects=(("car", 4, 6, 70, 50),))]
    exports.write_voc_beside(tmp_path, {"train": scenes})
    for name in "ab":
        write_random_image(tmp_path / f"train/{name}.jpg", 80, 60)
    assert read_boxes(tmp_path) == [(4, 6, 20, 18), (4, 6, 70, 50)]


@pytest.mark.parametrize("text", ["R&D", "R & D", "R&D;", "é&", "&amp;&#x;", "R&D\n"])
def test_xml_error_locates_bare_ampersand(tmp_path, text):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", f"\n<annotation>\n<path>{text}</path></annotation>")
    assert f"the & at line 3, column {7 + text.rindex('&')} " in get_error_message(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("TFRecord", "cars.tfrecord", ""),
        ("TFRecord", "train.record-00000-of-00010", ""),
        ("CreateML", "x.json", [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}]),
        ("VIA", "annotations.json", {"a.jpg1": {"regions": [{"shape_attributes": {}}]}}),
        ("VIA", "via.csv", "filename,file_size,region_shape_attributes\n"),
        ("Supervisely", "ann/a.jpg.json", {"objects": [{"classTitle": "car"}]}),
        ("Datumaro", "annotations/default.json", {"categories": {"label": {}}, "items": []}),
        ("DOTA", "labelTxt/a.txt", "1 2 9 2 9 8 1 8 small-vehicle 0\n"),
        ("DOTA", "labels/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n"),
        ("MOTChallenge", "gt/gt.txt", "1,1,912,484,97,109,0,7,1\n"),
        ("VisDrone", "annotations/a.txt", "684,8,273,116,0,0,0,0\n"),
        ("Open Images", "boxes.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\n"),
        ("COCO results", "x.json", [{"image_id": 1, "category_id": 1, "bbox": [], "score": 1}]),
    ],
)
def test_open_dataset_names_unsupported_format(tmp_path, name, file, content):
    path = write_file(tmp_path / file, content)
    assert name in get_error_message(path).replace(str(tmp_path), "")
    assert name in get_error_message(tmp_path).replace(str(tmp_path), "")
    write_random_image(tmp_path / "a.jpg")  # the images still serve as a target
    dataset = open_dataset(tmp_path, role="all")
    assert (len(dataset), dataset.labelled) == (1, False)
    assert name in dataset.notes[0]


def test_format_detection_ignores_traces_of_other_formats(tmp_path):
    write_coco_annotations(tmp_path / "coco", {"bbox": [10, 12, 20, 4], "shape_attributes": {}})
    write_random_image(tmp_path / "yolo/a.jpg")
    write_file(tmp_path / "yolo/a.txt", exports.build_yolo_rows(BAR))
    write_file(tmp_path / "yolo/keras_list.txt", "a.jpg 10,12,30,16,0")
    assert read_boxes(tmp_path / "coco") == read_boxes(tmp_path / "yolo") == [(10, 12, 30, 16)]


def test_cvat_score_attribute_marks_prediction(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    boxes = "".join(
        f'<box label="car" xtl="{x}" ytl="6" xbr="20" ybr="18">'
        f'<attribute name="score">{score}</attribute></box>'
        for x, score in [(4, 0.9), (8, 0.05)]
    )
    image = f'<image id="0" name="a.jpg" width="40" height="30">{boxes}</image>'
    write_file(
        tmp_path / "annotations.xml", f"<annotations><version>1.1</version>{image}</annotations>"
    )
    assert read_boxes(tmp_path) == [(4, 6, 20, 18)]
