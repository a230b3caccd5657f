"""Invalid input: one error that names each file and line, and size limits."""

import os
import struct
import zlib
from pathlib import PurePosixPath

import pytest

from daod.data import find_images, open_dataset
from daod.data.formats.writers import WRITERS
from tests.data import exports
from tests.data.exports import generate_splits, write_file, write_random_image
from tests.data.support import (
    CAR,
    get_error_message,
    mark_as_prediction_output,
)


def test_open_dataset_reports_all_errors_together(tmp_path):
    exports.write_yolo(tmp_path, generate_splits(0))
    lines = ["0 .5 .5 .1 .1", "", "3 .5 .5 .1 .1", "0 .5 .5", "0 0,5 .5 .1 .1", "0 12 20 8 8"]
    write_file(tmp_path / "labels/train/t0.txt", "\n".join(lines))
    write_file(tmp_path / "labels/val/v0.txt", "0 nan .5 .1 .1")
    (tmp_path / "labels/val/v1.txt").write_text("0 .5 .5 .1 .1", "utf-16")
    (tmp_path / "images/train/t1.jpg").write_bytes(b"")
    truncated = tmp_path / "images/train/t2.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-100])
    expected = [
        f"t0.txt:3: unknown class id 3 (ids count from 0). It is not among the 3 in {tmp_path}",
        "t0.txt:4: a line is `class x y width height`, and this has 3 fields",
        "t0.txt:5: '0,5' is not a number. Write decimals with a point",
        "t0.txt:6: YOLO needs fractions",
        "v0.txt:1: 'nan' is not a number",
        "v1.txt:1: this is not UTF-8",
        "t1.jpg: cannot read the image",
        "t2.jpg: cannot read the image (image file is truncated",
        ",bad=skip",
    ]
    for line, part in zip(get_error_message(tmp_path).splitlines()[1:], expected, strict=True):
        assert part in line


def test_voc_errors_give_line_numbers(tmp_path):
    exports.write_voc(tmp_path, {"train": [CAR._replace(name=name) for name in "abcd"]})
    two_objects = exports.build_voc_xml(CAR._replace(objects=CAR.objects * 2))
    write_file(tmp_path / "Annotations/a.xml", "<ymax>?".join(two_objects.rsplit("<ymax>18", 1)))
    write_file(tmp_path / "Annotations/b.xml", "\n" + two_objects.replace("</name>", "</nome>"))
    write_file(tmp_path / "Annotations/c.xml", two_objects.replace("<xmin>5</xmin>", "", 1))
    (tmp_path / "JPEGImages/d.jpg").unlink()
    text = get_error_message(tmp_path)
    assert "a.xml:9: '?' is not a number" in text
    assert "b.xml:7: this is not valid XML (mismatched tag)" in text
    assert "c.xml:5: the object has no <bndbox> with <xmin>" in text
    assert "train.txt:4: its image d is missing" in text


def test_coco_errors_give_annotation_indices(tmp_path):
    content = exports.build_coco_json(
        [CAR._replace(objects=CAR.objects * 5), CAR._replace(name="b")]
    )
    changes = [{"category_id": 0}, {"image_id": 1}, {"bbox": [1, 2, 3]}, {"bbox": [1, 2, None, 4]}]
    for annotation, change in zip(content["annotations"][1:5], changes, strict=True):
        annotation.update(change)
    write_random_image(tmp_path / "a.jpg")
    file = write_file(tmp_path / "labels.json", content)
    text = get_error_message(file)
    assert "annotations[1]: category_id 0 is not among the categories (7, 3, 12)" in text
    assert "annotations[2]: image_id 1 is not among the images" in text
    assert "annotations[3]: a bbox is x, y, width and height" in text
    assert "annotations[4]: Expected `float`, got `null`" in text
    assert "labels.json: its image b.jpg is missing" in text
    write_file(file, '{\n"images": [\n}')
    assert "labels.json:3: this is not valid JSON" in get_error_message(file)


@pytest.mark.parametrize(
    ("export", "file"),
    [
        ("coco_roboflow", "train/_annotations.coco.json"),
        ("yolo", "data.yaml"),
        ("voc_beside", "train/a.xml"),
    ],
)
def test_open_dataset_reports_empty_label_file(tmp_path, export, file):
    exports.EXPORTS[export](tmp_path, {"train": [CAR]})
    write_file(tmp_path / file, "")
    assert file in get_error_message(tmp_path)


def test_open_dataset_truncates_long_error_list(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.txt", "0 .5 .5 .1 .1\n" + "0 x\n" * 500)
    lines = get_error_message(tmp_path).splitlines()
    assert (len(lines), lines[-1].strip()) == (22, "... and 480 more.")


def test_bad_skip_option_excludes_unreadable_images(tmp_path):
    expected = generate_splits(0)
    exports.write_coco(tmp_path, expected)
    (tmp_path / "train2017/t0.jpg").unlink()
    (tmp_path / "train2017/t1.jpg").write_text("<html>404</html>")
    dataset = open_dataset(f"{tmp_path},bad=skip", role="train")
    assert exports.get_scenes(dataset) == expected["train"][2:]
    assert dataset.notes == ("missing or unreadable images, excluded: 2 (first: t0.jpg)",)


def test_yolo_requires_images_for_evaluation(tmp_path):
    write_file(tmp_path / "labels" / "a.txt", "0 .5 .5 .1 .1")
    assert ",images=DIR" in get_error_message(tmp_path, images=False)


def test_xml_rejects_entities(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
    write_file(
        tmp_path / "a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>',
    )
    assert "a.xml: XML entities are not allowed" in get_error_message(tmp_path)


def test_read_bytes_rejects_oversized_label_file(tmp_path):
    write_random_image(tmp_path / "a.jpg")
    os.truncate(write_file(tmp_path / "a.txt", "0 .5 .5 .1 .1\n"), 33 << 20)
    assert "a.txt: 33 MiB is over the limit of 32 MiB" in get_error_message(tmp_path)
    os.truncate(write_file(tmp_path / "a.json", "{"), 9 << 30)
    assert "over the limit of 8,192 MiB" in get_error_message(tmp_path / "a.json")


@pytest.mark.parametrize("export", ["yolo", "voc", "coco"])
def test_open_dataset_rejects_too_many_boxes(tmp_path, monkeypatch, export):
    for module in ("formats.builder", "formats.validation"):
        monkeypatch.setattr(f"daod.data.{module}.MAX_BOXES_PER_IMAGE", 3)
    exports.EXPORTS[export](tmp_path, {"train": [CAR._replace(objects=CAR.objects * 4)]})
    assert "4 boxes on one image are over the limit of 3" in get_error_message(tmp_path)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [13_100, 60_000])
def test_open_dataset_rejects_too_many_pixels(tmp_path, side):
    file = write_random_image(tmp_path / "a.png")
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "a.png: it is over the limit of 170,000,000 pixels" in get_error_message(tmp_path)


@pytest.mark.parametrize(
    "export",
    [
        exports.write_coco,
        exports.write_coco_cvat,
        exports.write_coco_roboflow,
        exports.write_coco_label_studio,
    ],
)
def test_missing_image_is_not_matched_in_other_split(tmp_path, export):
    export(tmp_path, generate_splits(0, {"train": ("1", "2"), "val": ("0", "1")}))
    [image] = (path for path in tmp_path.rglob("1.jpg") if path.with_stem("0").exists())
    image.unlink()
    assert "1.jpg is missing" in get_error_message(tmp_path, role="val")


def test_split_may_use_images_in_other_split_directory(tmp_path):
    scenes = generate_splits(0)["train"]
    exports.write_scene_images(tmp_path / "train", scenes)
    write_file(tmp_path / "annotations/train.json", exports.build_coco_json(scenes[:2]))
    write_file(tmp_path / "annotations/val.json", exports.build_coco_json(scenes[2:]))
    assert exports.get_scenes(open_dataset(tmp_path, role="val")) == scenes[2:]


def build_prefixed_coco(scenes, prefix):
    return exports.build_coco_json([scene._replace(name=prefix + scene.name) for scene in scenes])


def write_splits_with_same_names(root, val_json="annotations/val.json", prefix=""):
    """Only the train split has its images."""
    exports.write_scene_images(root / "images/train", [CAR])
    write_file(root / "annotations/train.json", exports.build_coco_json([CAR]))
    write_file(
        root / val_json,
        build_prefixed_coco([CAR._replace(objects=(("car", 9, 9, 30, 20),))], prefix),
    )


@pytest.mark.parametrize("variant", ["absent", "other files", "stated", "beside"])
def test_split_without_images_does_not_match_other_split(tmp_path, variant):
    val_json = "valid/_annotations.coco.json" if variant == "beside" else "annotations/val.json"
    write_splits_with_same_names(tmp_path, val_json, "images/val/" * (variant == "stated"))
    if variant == "other files":
        exports.write_scene_images(tmp_path / "images/val", [CAR._replace(name="b")])
    assert "a.jpg" in get_error_message(tmp_path, role="val")
    assert len(open_dataset(tmp_path, role="train")) == 1
    named = open_dataset(f"{tmp_path / 'annotations/train.json'},images={tmp_path}", role="val")
    assert len(named) == 1


def test_split_may_overlap_other_split(tmp_path):
    write_splits_with_same_names(tmp_path)
    write_file(tmp_path / "annotations/val.json", exports.build_coco_json([CAR]))
    assert "another split's directory" in open_dataset(tmp_path, role="val").notes[0]
    assert len(open_dataset(tmp_path, role="all")) == 1


def test_yolo_resolves_mixed_absolute_and_relative_paths(tmp_path):
    exports.write_yolo(tmp_path, {"train": [CAR], "val": [CAR], "test": [CAR]})
    paths = "train: /far/images/train\nval: /far/images/val\ntest: ../images/test"
    write_file(tmp_path / "data.yaml", f"{paths}\nnames: [a, b, c]\n")
    assert len(open_dataset(tmp_path, role="all")) == 3
    write_file(
        tmp_path / "data.yaml", "train: ../night/images\nval: images/val\nnames: [a, b, c]\n"
    )
    assert "does not exist" in get_error_message(tmp_path, role="train")


def test_missing_image_is_not_matched_in_sibling_directory(tmp_path):
    other = CAR._replace(name="b")
    exports.write_scene_images(tmp_path / "images/day", [CAR])
    exports.write_scene_images(tmp_path / "images/night", [other])
    write_file(tmp_path / "labels.json", build_prefixed_coco([CAR, other], "night/"))
    assert "night/a.jpg" in get_error_message(tmp_path / "labels.json")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("images/train", "../night/images"),
        ("images/train", "../foggy/images/val"),
        ("/data/day/images/train", "/data/night/images/val"),
    ],
)
def test_yolo_path_to_other_dataset_is_not_matched_locally(tmp_path, train, val):
    exports.write_yolo(tmp_path / "day", {"train": [CAR], "val": [CAR]})
    write_file(tmp_path / "day/data.yaml", f"train: {train}\nval: {val}\nnames: [a, b, c]\n")
    assert f"{val} does not exist" in get_error_message(tmp_path / "day", role="val")
    assert len(open_dataset(tmp_path / "day", role="train")) == 1


def test_coco_rejects_image_listed_twice(tmp_path):
    exports.write_scene_images(tmp_path, [CAR])
    write_file(tmp_path / "labels.json", exports.build_coco_json([CAR, CAR]))
    assert "a.jpg twice" in get_error_message(tmp_path)


def test_walk_directory_skips_self_referential_link(tmp_path):
    exports.write_scene_images(tmp_path, [CAR])
    (tmp_path / "images").symlink_to("images")
    assert len(open_dataset(tmp_path, role="all")) == 1


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("export", [exports.write_yolo, exports.write_voc, None])
@pytest.mark.parametrize("has_marker", [True, False], ids=["current", "0.1.0"])
def test_open_dataset_ignores_nested_prediction_output(tmp_path, export, format, has_marker):
    scenes = [CAR, CAR._replace(name="b")]
    export(tmp_path, {"train": scenes}) if export else exports.write_scene_images(tmp_path, scenes)
    before = open_dataset(tmp_path, role="all")
    if has_marker:
        mark_as_prediction_output(tmp_path / "predictions")
    with WRITERS[format](tmp_path / "predictions", ["bus"]) as writer:
        writer.add_image(
            PurePosixPath("a.jpg"), before.paths[0], 40, 30, [[1, 1, 9, 9]], [0.9], [0]
        )
    after = open_dataset(tmp_path, role="all")
    assert after.compute_fingerprint() == before.compute_fingerprint()
    assert ("predicted labels" in "".join(after.notes)) == (export is None)
    images = before[0].path.parent
    assert open_dataset(f"{tmp_path / 'predictions'},images={images}", role="all").classes == (
        "bus",
    )


def test_image_directory_notes_heic_files_and_skips_masks(tmp_path):
    exports.write_scene_images(tmp_path, [CAR])
    write_file(tmp_path / "b.HEIC", "")
    write_random_image(tmp_path / "masks/a.png", 40, 30)
    assert "HEIC" in "".join(open_dataset(tmp_path, role="train", labels=False).notes)
    assert list(find_images([tmp_path])) == [tmp_path / "a.jpg"]
