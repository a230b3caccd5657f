"""Format-specific semantics of the readers."""

import json
import shutil

import pytest
from pycocotools.coco import COCO

from daod import UserError
from daod.data import Kind, open_dataset
from tests.data import exports
from tests.data.exports import Scene, generate_splits, get_scenes, write_file, write_random_image
from tests.data.support import (
    CAR,
    read_box_rows,
    write_coco_annotations,
)


def test_voc_reads_inclusive_pixels_and_difficult_flags(tmp_path):
    def build_bndbox(*values):
        return (
            "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(
                *values
            )
        )

    write_random_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.xml",
        f"""<annotation>
        <object><part><name>head</name>{build_bndbox(2, 2, 3, 3)}</part>
          <name> Person </name>{build_bndbox(1, 1, 40, 30)}</object>
        <object><name>person</name><difficult>1</difficult>{build_bndbox(0, 5.5, 9, 9)}</object>
        <object><name>bird</name>{build_bndbox(20, 20, 11, 11)}</object>
        <object><name>bird</name>{build_bndbox(1, 1, 1, 1)}</object>
        </annotation>""",
    )
    assert read_box_rows(tmp_path) == [
        ("Person", Kind.OBJECT, 0, 0, 40, 30),
        ("Person", Kind.DIFFICULT, 0, 4.5, 9, 9),
        ("bird", Kind.OBJECT, 10, 10, 20, 20),
    ]
    dataset = open_dataset(tmp_path, role="all")
    assert dataset.classes == ("bird", "Person")
    assert sorted(dataset.notes) == [
        "boxes crossing the image border, clipped: 1 (first: a.jpg)",
        "boxes that are empty or outside the image, dropped: 1 (first: a.xml)",
        "boxes with corners in the wrong order, reordered: 1 (first: a.jpg)",
        "class names in another letter case, merged: 1 (first: person)",
    ]


def test_voc_matches_image_by_stem_before_filename_element(tmp_path):
    for name in "abc":
        write_random_image(tmp_path / f"{name}.jpg")
    write_file(tmp_path / "b.xml", exports.build_voc_xml(CAR))  # renamed along with its image
    write_file(tmp_path / "0001.xml", exports.build_voc_xml(CAR._replace(name="c")))
    dataset = open_dataset(tmp_path, role="train")
    assert {record.id: len(record.boxes) for record in dataset} == {"a": 0, "b": 1, "c": 1}
    assert dataset.notes == (
        "images without a label file, treated as background: 1 (first: a.jpg)",
    )


def test_coco_reads_crowds_polygons_and_quoted_numbers(tmp_path):
    file = write_coco_annotations(
        tmp_path,
        {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"counts": "x", "size": [30, 40]}},
        {"bbox": ["1.5", "2", "3", "4"], "image_id": "100", "category_id": "7", "ignore": "1"},
        {"bbox": [], "segmentation": [[5, 9, 8, 2, 6, 6], [7, 7, 12, 8, 9, 11]]},
        {"bbox": [30, 20, 20, 20], "area": float("nan"), "image_id": 100.0, "iscrowd": 0.0},
        {"bbox": [5, 5, 0, 4]},
        {"bbox": [50, 5, 4, 4]},
    )
    assert read_box_rows(file) == [
        ("car", Kind.CROWD, 1, 2, 4, 6),
        ("car", Kind.DIFFICULT, 1.5, 2, 4.5, 6),
        ("car", Kind.OBJECT, 5, 2, 12, 11),
        ("car", Kind.OBJECT, 30, 20, 40, 30),
    ]
    assert "dropped: 2" in open_dataset(file, role="all").notes[1]


def test_coco_matches_pycocotools(tmp_path):
    file = write_file(
        tmp_path / "labels.json", exports.build_coco_json(generate_splits(5)["train"])
    )
    reference, dataset = COCO(file), open_dataset(file, role="val", images=False)
    assert sorted(record.id for record in dataset) == sorted(reference.imgs)
    assert dict(zip(dataset.category_ids, dataset.classes, strict=True)) == {
        category_id: category["name"] for category_id, category in reference.cats.items()
    }
    for record in dataset:
        actual = [
            (dataset.category_ids[label], [x1, y1, x2 - x1, y2 - y1])
            for label, (x1, y1, x2, y2) in zip(record.labels, record.boxes, strict=True)
        ]
        assert actual == [
            (annotation["category_id"], annotation["bbox"])
            for annotation in reference.imgToAnns[record.id]
        ]


@pytest.mark.parametrize("ids", [(-1, 0, 2**40), (2**31, 2**22, 2**22 - 1), ("b", "07", "7")])
def test_coco_accepts_ids_of_any_size_or_type(tmp_path, ids):
    scenes = generate_splits(5)["train"]
    file = write_file(tmp_path / "labels.json", exports.build_coco_json(scenes, ids=ids))
    assert get_scenes(open_dataset(file, role="val", images=False)) == scenes


def test_coco_skips_roboflow_parent_category(tmp_path):
    exports.write_coco_roboflow(tmp_path, generate_splits(0))
    dataset = open_dataset(tmp_path, role="all")
    assert (dataset.classes, dataset.category_ids) == (exports.CLASSES, (1, 2, 3))


def test_coco_rejects_wrong_box_format(tmp_path):
    corners = [[10 + i, 8, 25 + i, 28] for i in range(12)]
    file = write_coco_annotations(tmp_path, *({"bbox": box} for box in corners))
    with pytest.raises(UserError, match="bbox=xyxy"):
        read_box_rows(file)
    assert [list(row[2:]) for row in read_box_rows(f"{file},bbox=xyxy")] == corners
    assert read_box_rows(f"{file},bbox=xywh")[0][2:] == (10, 8, 35, 30)
    with pytest.raises(UserError, match="fractions"):
        read_box_rows(write_coco_annotations(tmp_path, {"bbox": [0.1, 0.2, 0.5, 0.5]}))


def test_coco_split_without_file_is_unlabelled(tmp_path):
    exports.write_coco(tmp_path, generate_splits(0))
    before = open_dataset(tmp_path, role="train", labels=False)
    file = tmp_path / "annotations" / "instances_train2017.json"
    write_file(file, json.loads(file.read_text()) | {"annotations": [5, {}], "categories": "?"})
    assert open_dataset(tmp_path, role="train", labels=False).paths == before.paths
    file.unlink()
    after = open_dataset(tmp_path, role="train")
    assert (after.paths, after.labelled) == (before.paths, False)


def test_coco_locates_images_across_directories(tmp_path):
    scenes = generate_splits(0)["train"]
    file = write_file(tmp_path / "labels.json", exports.build_coco_json(scenes))
    exports.write_scene_images(tmp_path / "monday", scenes[:2])
    exports.write_scene_images(tmp_path / "tuesday", scenes[2:])
    assert get_scenes(open_dataset(file, role="all")) == scenes
    shutil.copytree(tmp_path / "monday", tmp_path / "sunday")
    with pytest.raises(UserError, match=r"is in both .*monday.*,images=DIR"):
        read_box_rows(file)


@pytest.mark.parametrize("export", ["voc", "coco", "yolo", "yolo_darknet", "kitti", "bdd", "cvat"])
@pytest.mark.parametrize("flat", [False, True])
def test_images_option_locates_separate_images(tmp_path, export, flat):
    expected, root = generate_splits(0), tmp_path / "labels only"
    exports.EXPORTS[export](root, expected)
    for path in list(root.rglob("*.[jp][pn]g")):
        path.unlink()
    for split, scenes in expected.items():
        exports.write_scene_images(tmp_path / "photos" / ("" if flat else split), scenes)
    with pytest.raises(UserError, match=",images=DIR"):
        open_dataset(root, role="val")
    dataset = open_dataset(f"{root}:val,images={tmp_path / 'photos'}", role="train")
    assert get_scenes(dataset) == expected["val"]
    assert get_scenes(open_dataset(dataset.spec, role="train")) == expected["train"]


def test_yolo_class_names_stay_strings(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "0 .5 .5 1 1\n1.0 .5 .5 .5 .5 0.93\n2 .5 .5 1 1")
    write_file(tmp_path / "data.yaml", "names: [no, 007, 1e3]\ndownload: !!python/name:os.getcwd")
    assert [row[0] for row in read_box_rows(tmp_path)] == ["no", "007", "1e3"]
    assert read_box_rows(tmp_path)[1][2:] == (10, 7.5, 30, 22.5)


def test_yolo_accepts_cvat_split_keys(tmp_path):
    expected = generate_splits(0)
    exports.write_yolo(tmp_path, expected)
    names = list(exports.CLASSES)
    write_file(
        tmp_path / "data.yaml", f"train: images/train\nValidation: images/val\nnames: {names}"
    )
    assert get_scenes(open_dataset(tmp_path, role="val")) == expected["val"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("nc: 3\nnames: [car bus, van]", "`nc` is 3, but `names` has 2"),
        ("nc: 1", "a.txt:1: unknown class id 1"),
        ("nmaes: [car, bus]", "Did you mean 'names'"),
    ],
)
def test_yolo_rejects_inconsistent_manifest(tmp_path, manifest, message):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "1 .5 .5 .5 .5")
    write_file(tmp_path / "data.yaml", manifest)
    with pytest.raises(UserError, match=message):
        read_box_rows(tmp_path)


def test_yolo_reads_pose_rows_as_boxes(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "0 .5 .5 .5 .5 0.1 0.1 2 0.9 0.9 2")
    write_file(tmp_path / "data.yaml", "names: [person]\nkpt_shape: [2, 3]")
    assert read_box_rows(tmp_path) == [("person", Kind.OBJECT, 10, 7.5, 30, 22.5)]


def test_yolo_uses_class_list_per_directory(tmp_path):
    write_file(tmp_path / "classes.txt", "not\nours")
    for directory, names in (("one", "cat\ndog"), ("two", "dog\ncat"), ("three", None)):
        write_random_image(tmp_path / "set" / directory / "a.jpg")
        write_file(tmp_path / "set" / directory / "a.txt", "0 .5 .5 1 1")
        if names:
            write_file(tmp_path / "set" / directory / "classes.txt", names)
    assert [row[0] for row in read_box_rows(tmp_path / "set")] == ["cat", "0", "dog"]


def test_yolo_split_directory_uses_parent_class_names(tmp_path):
    expected = generate_splits(0)
    exports.write_yolo_roboflow(tmp_path, expected)
    assert get_scenes(open_dataset(tmp_path / "valid", role="train")) == expected["val"]


def test_yolo_resolves_manifest_outside_dataset(tmp_path):
    expected = generate_splits(0)
    exports.write_yolo(tmp_path / "set", expected)
    write_random_image(tmp_path / "set" / "empty roads" / "z.jpg")
    write_file(tmp_path / "set" / "val.txt", "./images/val/v0.jpg\n./images/val/v1.jpg")
    paths = "path: ../set\ntrain: [images/train, empty roads]\nval: val.txt\ntest: gone\n"
    file = write_file(tmp_path / "configs" / "mine.yml", f"{paths}names: {list(exports.CLASSES)}")
    train = open_dataset(file, role="train")
    assert train.labelled
    assert get_scenes(train) == [Scene("z", 40, 30, ()), *expected["train"]]
    assert get_scenes(open_dataset(file, role="val")) == expected["val"]
    with pytest.raises(UserError, match="gone does not exist"):
        open_dataset(f"{file}:test", role="val")


def test_format_option_selects_among_formats(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.xml", exports.build_voc_xml(CAR))
    write_file(tmp_path / "a.txt", "0 .5 .5 1 1")
    assert read_box_rows(tmp_path) == [("car", Kind.OBJECT, 4, 6, 20, 18)]
    assert read_box_rows(f"{tmp_path},format=yolo") == [("0", Kind.OBJECT, 0, 0, 40, 30)]
    write_file(tmp_path / "data.yaml", "names: [van]")
    assert read_box_rows(tmp_path)[0][0] == "van"


def test_kitti_reads_dontcare_and_image_sets(tmp_path):
    scene = CAR._replace(objects=(*CAR.objects, ("DontCare", 0, 0, 9, 9)))
    exports.write_kitti(tmp_path, {"training": [scene, CAR._replace(name="b")]})
    write_random_image(tmp_path / "testing" / "image_2" / "a.png")
    assert read_box_rows(f"{tmp_path}:train")[1] == ("any", Kind.CROWD, 0, 0, 9, 9)
    assert not open_dataset(f"{tmp_path}:test", role="val").labelled
    write_file(tmp_path / "ImageSets" / "train.txt", "b")
    write_file(tmp_path / "ImageSets" / "val.txt", "a")
    assert [len(open_dataset(tmp_path, role=role).boxes) for role in ("train", "val")] == [1, 2]


def test_bdd_reads_filters_and_ignore_regions(tmp_path):
    objects = (("pedestrian", 0, 0, 5, 5), ("trailer", 1, 1, 6, 6), ("car", 2, 2, 7, 7))
    frames = [
        exports.build_bdd_frame(Scene("a", 0, 0, objects), timeofday="night", weather="rainy"),
        exports.build_bdd_frame(Scene("b", 0, 0, ()), timeofday="night", weather="partly cloudy"),
        exports.build_bdd_frame(Scene("c", 0, 0, ()), timeofday="dawn/dusk"),
    ]
    frames[0]["labels"][2]["attributes"] = {"crowd": True}
    file = write_file(tmp_path / "frames.json", frames)

    def read_ids(options):
        return list(open_dataset(f"{file},{options}", role="val", images=False).ids)

    assert read_ids("timeofday=night") == ["a", "b"]
    assert read_ids("timeofday=Night+dawn/dusk") == ["a", "b", "c"]
    assert read_ids("timeofday=night,weather=partly cloudy") == ["b"]
    with pytest.raises(UserError, match="Did you mean 'night'"):
        read_ids("timeofday=nigth")
    assert read_box_rows(file, images=False) == [
        ("pedestrian", Kind.OBJECT, 0, 0, 5, 5),
        ("truck", Kind.CROWD, 1, 1, 6, 6),
        ("car", Kind.CROWD, 2, 2, 7, 7),
    ]


def test_cvat_converts_shapes_to_boxes(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    file = write_file(
        tmp_path / "annotations.xml",
        """<annotations><image name="a.jpg" width="40" height="30">
        <box label="a" xtl="10" ytl="10" xbr="30" ybr="20" rotation="90"/>
        <polygon label="a" points="1,2;9,3;4,8">
          <attribute name="difficult">true</attribute>
        </polygon>
        <ellipse label="a" cx="10" cy="10" rx="5" ry="2"/>
        <polyline label="lane" points="1,1;5,5"/>
        </image></annotations>""",
    )
    assert read_box_rows(file) == [
        ("a", Kind.OBJECT, 15, 5, 25, 25),
        ("a", Kind.DIFFICULT, 1, 2, 9, 8),
        ("a", Kind.OBJECT, 5, 8, 15, 12),
    ]


def test_image_directory_does_not_treat_train_class_as_split(tmp_path):
    for name in ("train/1.jpg", "bus/1.jpg", "bus/deep/2.webp"):
        write_random_image(tmp_path / name)
    (tmp_path / "bus" / "circle").symlink_to(tmp_path)
    dataset = open_dataset(tmp_path, role="train")
    assert (dataset.format, dataset.labelled, dataset.split) == ("images", False, None)
    assert list(dataset.ids) == ["bus/1.jpg", "bus/deep/2.webp", "train/1.jpg"]


def test_coco_reads_non_finite_literals_without_changing_strings(tmp_path):
    content = exports.build_coco_json([CAR])
    content["categories"][0]["name"] = "[NaN]"
    content["annotations"][0]["area"] = float("-inf")
    file = write_file(tmp_path / "labels.json", content)
    assert read_box_rows(file, images=False) == [("[NaN]", Kind.OBJECT, 4, 6, 20, 18)]
