"""The named benchmarks, on small copies of their official layouts."""

import pytest

from daod import UserError
from daod.data import Kind, open_dataset
from daod.data.discovery.benchmarks import BENCHMARKS, add_paper_target_split
from tests.data import exports
from tests.data.exports import Scene, write_file


def build_scene(name, *classes):
    return Scene(name, 40, 30, tuple((class_name, 4, 6, 20, 18) for class_name in classes))


def get_classes_by_image(dataset):
    return {record.id: [dataset.classes[label] for label in record.labels] for record in dataset}


@pytest.fixture(autouse=True)
def _set_data_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DAOD_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_missing_benchmark_error_gives_layout_and_url(name):
    with pytest.raises(UserError, match=r"(?s)is not in .*Expected.*Get it from http.*--data-root"):
        open_dataset(name, role="train")


def test_sim10k_keeps_only_cars(tmp_path):
    scenes = {"train": [build_scene("1", "car", "motorbike")], "val": [build_scene("2", "person")]}
    exports.write_voc(tmp_path / "Sim10k" / "VOC2012", scenes)
    for spec in ("sim10k", "sim10k:train"):
        dataset = open_dataset(spec, role="train")
        assert (dataset.classes, dataset.metric, dataset.spec) == (("car",), "voc07", "sim10k")
        assert get_classes_by_image(dataset) == {"1": ["car"], "2": []}


def test_kitti_evaluates_on_training_images_and_ignores_vans(tmp_path):
    exports.write_kitti(
        tmp_path / "kitti", {"training": [build_scene("1", "Car", "Van", "Tram", "DontCare")]}
    )
    exports.write_random_image(tmp_path / "kitti/testing/image_2/1.png")
    for role in ("train", "val", "all"):
        [record] = open_dataset("kitti", role=role)
        assert record.labels.tolist() == [0, 0, -1]
        assert record.kinds.tolist() == [Kind.OBJECT, Kind.DIFFICULT, Kind.CROWD]


def test_voc_trains_on_trainval_of_both_years(tmp_path):
    devkit = tmp_path / "VOCdevkit"
    exports.write_voc(
        devkit / "VOC2007",
        {"trainval": [build_scene("1", "cat")], "test": [build_scene("2", "dog")]},
    )
    exports.write_voc(
        devkit / "VOC2012",
        {"trainval": [build_scene("2012_1", "cow")], "test": [build_scene("2012_2")]},
    )
    for spec in ("voc", "voc:train"):
        assert get_classes_by_image(open_dataset(spec, role="train")) == {
            "1": ["cat"],
            "2012_1": ["cow"],
        }
    dataset = open_dataset("voc", role="val")
    assert (get_classes_by_image(dataset), len(dataset.classes), dataset.metric) == (
        {"2": ["dog"]},
        20,
        "voc07",
    )


@pytest.mark.parametrize(("name", "classes"), [("clipart", 20), ("watercolor", 6), ("comic", 6)])
def test_artistic_benchmarks_follow_image_lists(tmp_path, name, classes):
    scenes = {
        "train": [build_scene("1", "cat")],
        "test": [build_scene("2", "dog")],
        "extra": [build_scene("3", "cat")],
    }
    exports.write_voc(tmp_path / name, scenes)
    assert get_classes_by_image(open_dataset(name, role="train")) == {"1": ["cat"]}
    assert get_classes_by_image(open_dataset(name, role="all")) == {"1": ["cat"], "2": ["dog"]}
    assert get_classes_by_image(open_dataset(name, role="train", labels=False)) == {"1": []}
    paper_target = open_dataset(add_paper_target_split(name, None), role="train", labels=False)
    assert get_classes_by_image(paper_target) == {"1": [], "2": []}
    dataset = open_dataset(name, role="val")
    assert (get_classes_by_image(dataset), len(dataset.classes), dataset.metric) == (
        {"2": ["dog"]},
        classes,
        "voc07",
    )


def test_add_paper_target_split_changes_only_benchmark_without_split(tmp_path):
    exports.write_voc(
        tmp_path / "clipart",
        {"train": [build_scene("1", "cat")], "test": [build_scene("2", "dog")]},
    )
    exports.write_random_image(tmp_path / "comic" / "1.png")
    assert add_paper_target_split("Clipart,bad=skip", None) == "Clipart,bad=skip:train+test"
    for spec in ("clipart:train", "./clipart", "comic", "foggy"):
        assert add_paper_target_split(spec, None) == spec


def test_bdd100k_uses_cityscapes_class_names(tmp_path):
    scenes = [build_scene("a", "pedestrian", "bike"), build_scene("b", "car")]
    exports.write_bdd(tmp_path / "bdd100k", {"train": scenes, "val": scenes})
    exports.write_scene_images(tmp_path / "bdd100k/images/10k/val", scenes[:1])
    frames = [
        exports.build_bdd_frame(scenes[0], timeofday="night"),
        exports.build_bdd_frame(scenes[1]),
    ]
    write_file(tmp_path / "bdd100k/labels/det_20/det_val.json", frames)
    write_file(tmp_path / "bdd100k/labels/lane/polygons/lane_val.json", frames)
    dataset = open_dataset("bdd100k,timeofday=night", role="val")
    assert get_classes_by_image(dataset) == {"a": ["person", "bicycle"]}
    assert dataset[0].path.parts[-3:] == ("100k", "val", "a.jpg")
