"""Config values that are derived from the datasets."""

import json

import pytest
from PIL import Image

import daod
from daod.pipelines.config_resolution import finalize_config, resolve_config
from daod.pipelines.export_limits import raise_limits_for_run
from daod.pipelines.run_directory import RunDirectory
from tests.data import exports
from tests.support import train_tiny_run

OBJECT_COUNT = 196


@pytest.fixture(scope="module")
def dense_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dense")
    Image.new("RGB", (336, 336)).save(directory / "grid.png")
    boxes = [[24 * (index % 14), 24 * (index // 14), 20, 20] for index in range(OBJECT_COUNT)]
    labels = {
        "images": [{"id": 1, "file_name": "grid.png", "width": 336, "height": 336}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": 1, "bbox": box}
            for index, box in enumerate(boxes)
        ],
    }
    (directory / "labels.json").write_text(json.dumps(labels))
    return directory / "labels.json"


def resolve_detector_config(source, **settings):
    defaults = {"src": source, "method": "source", "preset": "fast", "device": "cpu"}
    return finalize_config(resolve_config(defaults | settings, None))[0].detector


@pytest.mark.parametrize("size", [None, 336])
def test_detection_limit_exceeds_object_count(dense_data, size):
    config = resolve_detector_config(dense_data, size=size)
    assert OBJECT_COUNT < config.roi.detections < config.rpn.test_proposals
    assert config.rpn.train_proposals > config.roi.detections


def test_detection_limit_keeps_explicit_and_paper_values(dense_data):
    config = resolve_detector_config(dense_data, detector={"roi": {"detections": 150}})
    assert config.roi.detections == 150
    assert resolve_detector_config(dense_data, preset="paper").roi.detections == 100


def test_export_limit_exceeds_val_object_count(data_root, dense_data, tmp_path):
    settings = {"method": "source", "tgt": None, "steps": 1, "map": {"cell": "car"}}
    run = train_tiny_run(data_root, tmp_path, val=dense_data, **settings)
    detector = daod.load(run)
    assert detector.config.roi.detections < OBJECT_COUNT
    raise_limits_for_run(detector, RunDirectory(run))
    assert detector.config.roi.detections > OBJECT_COUNT


def test_target_includes_test_split_only_with_paper_preset(data_root, tmp_path):
    def create_scene(name):
        return exports.Scene(name, 40, 30, (("car", 2, 2, 20, 20),))

    exports.write_voc(
        tmp_path / "clipart", {"train": [create_scene("1")], "test": [create_scene("2")]}
    )
    settings = {
        "src": data_root / "cityscapes",
        "tgt": "clipart",
        "data_root": tmp_path,
        "method": "daf",
    }
    for preset, image_count in (("fast", 1), ("accurate", 1), ("paper", 2)):
        _, domains = finalize_config(
            resolve_config(settings | {"preset": preset, "device": "cpu"}, None)
        )
        assert len(domains.datasets["tgt"]) == image_count

    # Version 0.1.0 stored this split for `clipart` without a split, under every preset.
    run = train_tiny_run(
        data_root, tmp_path / "run", **settings | {"tgt": "clipart:train+test", "steps": 1}
    )
    assert train_tiny_run(data_root, run, resume=True, **settings, steps=1) == run
