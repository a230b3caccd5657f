"""Detecting which files of a directory form the dataset."""

import shutil

import pytest

from daod import UserError
from daod.data import open_dataset
from tests.data import exports
from tests.data.exports import (
    EXPORTS,
    generate_splits,
    get_scenes,
    write_file,
    write_random_image,
)
from tests.data.support import (
    CAR,
    mark_as_prediction_output,
)


def write_images(root, names):
    for name in names.split():
        write_random_image(root / name)


def list_target_images(root, split=""):
    dataset = open_dataset(f"{root}{split}", role="train", labels=False)
    return " ".join(record.path.relative_to(root).as_posix() for record in dataset)


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize(
    ("day", "night"),
    [
        *((name, name) for name in ("yolo", "voc", "coco", "coco_roboflow", "kitti", "cvat")),
        ("voc", "yolo"),
        ("voc_beside", "yolo_labelimg"),
        ("coco", "images"),
    ],
)
def test_detect_dataset_rejects_directory_of_datasets(tmp_path, day, night, labels):
    scenes = {"training" if day == "kitti" else "train": [CAR]}
    EXPORTS[day](tmp_path / "day", scenes)
    EXPORTS.get(night, lambda root, _: write_random_image(root / "a.jpg"))(
        tmp_path / "night", scenes
    )
    write_file(tmp_path / "authors.txt", "Us.")
    with pytest.raises(UserError, match="contains several datasets") as error_info:
        open_dataset(tmp_path, role="train", labels=labels)
    for directory, export in (("day", day), ("night", night)):
        assert f"{tmp_path / directory} ({export.split('_')[0]})" in str(error_info.value)
    assert len(open_dataset(f"{tmp_path},format=images", role="all")) >= 2


@pytest.mark.parametrize("export", EXPORTS)
def test_detect_dataset_ignores_unrelated_files(tmp_path, export):
    expected = generate_splits(0)
    EXPORTS[export](tmp_path / "export", expected)
    write_file(tmp_path / "README.md", "Streets.")
    write_file(tmp_path / "tools" / "convert.py", "")
    assert get_scenes(open_dataset(tmp_path, role="val")) == expected["val"]


@pytest.mark.parametrize("export", ["yolo", "coco"])
@pytest.mark.parametrize("directory", ["data", "sets"])
def test_detect_dataset_rejects_nested_datasets(tmp_path, export, directory):
    write_file(tmp_path / "README.md", "A project.")
    for name in ("day", "night"):
        EXPORTS[export](tmp_path / directory / name, {"train": [CAR]})
    with pytest.raises(UserError, match=f"{directory} contains several datasets"):
        open_dataset(tmp_path, role="train")


def test_detect_dataset_merges_plain_labelled_directories(tmp_path):
    for camera in ("east", "west"):
        write_random_image(tmp_path / camera / "a.jpg")
        write_file(tmp_path / camera / "a.xml", exports.build_voc_xml(CAR))
    dataset = open_dataset(tmp_path, role="train")
    assert get_scenes(dataset) == [CAR, CAR]
    assert dataset.notes == ("labelled directories, read as one dataset: 2 (first: east)",)


def test_open_dataset_notes_skipped_files(tmp_path):
    exports.write_voc(tmp_path, {"train": [CAR]})
    write_random_image(tmp_path / "JPEGImages/unlisted.jpg")
    write_file(tmp_path / "labels/a.txt", "0 .5 .5 1 1")
    assert open_dataset(tmp_path, role="all").notes == (
        "labels in another format, skipped (,format=yolo reads them): 1 (first: a.txt)",
        "other images in the directory, skipped: 1 (first: unlisted.jpg)",
    )


def test_yolo_accepts_jpegimages_directory(tmp_path):
    write_random_image(tmp_path / "JPEGImages/a.jpg")
    write_file(tmp_path / "labels/a.txt", "0 .5 .5 1 1")
    assert open_dataset(tmp_path, role="train").boxes.tolist() == [[0, 0, 40, 30]]


def test_coco_rejects_duplicate_label_files(tmp_path):
    exports.write_coco(tmp_path, generate_splits(0))
    shutil.copytree(tmp_path / "annotations", tmp_path / "backup")
    with pytest.raises(UserError, match=r"annotations/inst.* and .*backup/inst.* both label"):
        open_dataset(tmp_path, role="train")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.jpg val/b.jpg", "a.jpg"),
        ("unlabelled/a.jpg valid/b.jpg", "unlabelled/a.jpg"),
        ("night-train/a.jpg night-val/b.jpg", "night-train/a.jpg"),
        ("train/a.jpg val/b.jpg train_plots/c.jpg", "train/a.jpg"),
        ("images/a.jpg masks/a.png", "images/a.jpg"),
        ("images/a.png labels/a.png", "images/a.png"),
        ("a.jpg a_mask.png", "a.jpg"),
        ("rgb/a_rgb.png gt/a_gt_labelIds.png gtFine/a_gtFine_color.png", "rgb/a_rgb.png"),
        ("mask/1.png no_mask/1.png x_mask.png", "mask/1.png no_mask/1.png x_mask.png"),
    ],
)
def test_target_excludes_validation_images_and_masks(tmp_path, files, expected):
    write_images(tmp_path, files)
    assert list_target_images(tmp_path) == expected


@pytest.mark.parametrize("lists", [{"val": "b"}, {"val": "b", "trainval": "a\nb"}])
def test_target_uses_validation_split_only_if_requested(tmp_path, lists):
    write_images(tmp_path, "JPEGImages/a.jpg JPEGImages/b.jpg")
    for name, text in lists.items():
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", text)
    with pytest.raises(UserError, match="has no train split"):
        list_target_images(tmp_path)
    assert list_target_images(tmp_path, ":val") == "JPEGImages/b.jpg"


def test_target_excludes_validation_images_in_train_split(tmp_path):
    write_images(tmp_path, "images/a.jpg images/val/b.jpg")
    write_file(tmp_path / "data.yaml", "train: images\nval: images/val\nnames: [car]")
    assert list_target_images(tmp_path) == list_target_images(tmp_path, ":train") == "images/a.jpg"
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [car]")
    dataset = open_dataset(tmp_path, role="train", labels=False)
    assert len(dataset) == 2
    assert "in the validation split too, kept" in dataset.notes[0]


@pytest.mark.parametrize("directory", ["", "city"])
def test_pictures_directory_is_read_without_published_predictions(tmp_path, directory):
    write_random_image(tmp_path / directory / "pictures/a.jpg")
    write_file(tmp_path / directory / ".predict/lock", "")  # left by a rejected `daod predict`
    write_random_image(tmp_path / "b.jpg")
    assert len(open_dataset(tmp_path, role="all")) == 2


def test_directory_with_predictions_and_user_files_is_read(tmp_path):
    write_images(tmp_path, "a.jpg city/b.jpg city/pictures/b.jpg")
    mark_as_prediction_output(tmp_path / "city")
    assert list_target_images(tmp_path) == "a.jpg city/b.jpg"
