"""Continuing from a run with --init."""

import json
import shutil

import msgspec
import pytest
import torch

import daod
from daod.detector.initialization import find_shared_classes
from daod.detector.serialization import save_detector
from daod.exporters.state_dict import serialize_for_torchvision
from daod.pipelines import self_training
from daod.pipelines.checkpoint_selection import INITIAL_STEP
from daod.pipelines.config_resolution import finalize_config, resolve_config
from daod.pipelines.initialization import load_initial_detector
from tests import support
from tests.support import train_tiny_run

FROZEN = {"steps": 1, "optimizer": {"lr": 1e-20}}
NORMALIZATION = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}


def plan_config(data_root, **settings):
    defaults = {"src": "cityscapes", "tgt": "foggy", "data_root": data_root, "preset": "fast"}
    return finalize_config(resolve_config(defaults | {"device": "cpu"} | settings, None))[0]


def predict_noise(run):
    images = torch.rand(2, 3, 64, 128, generator=torch.Generator().manual_seed(0))
    return daod.load(run).predict(images)


@pytest.fixture(scope="module")
def first_run(data_root, tmp_path_factory):
    """A run whose source and target sizes, crop, head and normalization are not the defaults."""
    detector = NORMALIZATION | {"roi": {"width": 32, "detections": 300}}
    settings = {"size": 96, "max_size": 300, "target_size": 128, "crop": 64, "detector": detector}
    return train_tiny_run(
        data_root, tmp_path_factory.mktemp("first"), classes=["person", "car"], **settings
    )


def test_init_without_size_reproduces_detections(data_root, first_run, tmp_path):
    settings = {"method": "source", "size": None, "model": None, "classes": ["person", "car"]}
    run = train_tiny_run(data_root, tmp_path, init=first_run, **settings, **FROZEN)
    assert daod.load(run).config == daod.load(first_run).config
    torch.testing.assert_close(predict_noise(run), predict_noise(first_run))


def test_init_inherits_source_size_only_for_same_source(data_root, first_run):
    for init in (first_run, first_run / "model.safetensors"):
        config = plan_config(data_root, init=init)
        assert (config.get_size_limits("src"), config.get_size_limits("tgt"), config.crop) == (
            (96, 300),
            (128, 400),
            64,
        )
    config = plan_config(data_root, init=first_run, src="foggy")
    assert config.get_size_limits("src") == config.get_size_limits("tgt") == (128, 400)


def test_init_from_large_model_file_uses_preset_crop_size(data_root, tmp_path):
    detector = support.build_test_detector()
    detector.config = detector.config.with_size(1024)
    save_detector(detector, tmp_path / "model.safetensors")
    config = plan_config(data_root, init=tmp_path / "model.safetensors")
    assert config.get_size_limits("tgt") == (1024, detector.config.max_size)
    assert 256 <= config.crop < 1024


def test_explicit_sizes_override_init(data_root, first_run):
    config = plan_config(data_root, init=first_run, size=160)
    assert (config.size, config.max_size, config.target_size, config.crop) == (160, 640, 160, 0)
    config = plan_config(data_root, init=first_run, target_size=192, crop=0)
    assert (config.size, config.target_size, config.crop) == (96, 192, 0)


def test_explicit_mean_overrides_init(data_root, first_run, tmp_path):
    mean = [0.9, 0.8, 0.7]
    detector = daod.load(
        train_tiny_run(data_root, tmp_path, init=first_run, detector={"mean": mean}, **FROZEN)
    )
    assert detector.mean.flatten().tolist() == pytest.approx(mean)
    assert detector.std.flatten().tolist() == pytest.approx(NORMALIZATION["std"])
    assert list(detector.config.mean) == mean


def test_init_inherits_mean_buffer(data_root, tmp_path):
    detector = support.build_test_detector()
    detector.mean.fill_(0.25)
    save_detector(detector, tmp_path / "model.safetensors")
    assert plan_config(data_root, init=tmp_path / "model.safetensors").detector.mean == (0.25,) * 3


def test_init_reads_symlink_to_file_without_suffix(data_root, first_run, tmp_path):
    blob = shutil.copyfile(first_run / "model.safetensors", tmp_path / "0123abcd")
    (tmp_path / "model.safetensors").symlink_to(blob)
    run = train_tiny_run(data_root, tmp_path / "run", init=tmp_path / "model.safetensors", **FROZEN)
    torch.testing.assert_close(daod.load(run).roi.fc6.weight, daod.load(first_run).roi.fc6.weight)
    assert train_tiny_run(data_root, run, resume=True, init=blob, **FROZEN) == run


def test_init_from_torchvision_export_keeps_size_anchors_and_mean(data_root, tmp_path):
    detector = support.build_test_detector("r50-fpn")
    anchors = msgspec.structs.replace(
        detector.config.rpn.anchors, sizes=((8,), (20,), (60,), (200,), (512,))
    )
    rpn = msgspec.structs.replace(detector.config.rpn, anchors=anchors)
    detector.config = msgspec.structs.replace(
        detector.config.with_size(320), rpn=rpn, mean=(0.1, 0.2, 0.3)
    )
    weights, recipe = serialize_for_torchvision(detector)
    (tmp_path / "blob").write_bytes(weights)
    (tmp_path / "model.pth").symlink_to(tmp_path / "blob")
    (tmp_path / "model.pth.json").write_bytes(recipe)
    config = plan_config(data_root, init=tmp_path / "model.pth")
    assert config.detector == detector.config
    assert load_initial_detector(config.init).classes == detector.classes
    assert plan_config(data_root, init=tmp_path / "blob").size == plan_config(data_root).size


@pytest.mark.parametrize("classes", [["person", "car"], ["car", "bus", "person"]])
def test_checkpoint_selection_keeps_best_scoring_initial_model(
    data_root, first_run, tmp_path, monkeypatch, classes
):
    initial_weight = daod.load(first_run).roi.fc7.weight
    monkeypatch.setattr(
        self_training,
        "compute_agreement",
        lambda detector, *_: 80 if torch.equal(detector.roi.fc7.weight, initial_weight) else 50,
    )
    run = train_tiny_run(
        data_root, tmp_path, method="teacher", init=first_run, size=None, classes=classes
    )
    choice = json.loads((run / "choice.json").read_text())
    assert choice["chosen"] == INITIAL_STEP
    assert choice["candidates"][:2] == [{"step": -1, "score": 80}, {"step": 0, "score": 50}]
    assert daod.load(run).classes == tuple(classes)
    for actual, expected in zip(predict_noise(run), predict_noise(first_run), strict=True):
        assert len(expected["labels"]) > 0
        actual_names = [classes[label - 1] for label in actual["labels"]]
        assert sorted(actual_names) == sorted(["person", "car"][i - 1] for i in expected["labels"])
        torch.testing.assert_close(actual["scores"], expected["scores"], atol=1e-4, rtol=0)


def test_checkpoint_selection_skips_initial_model_without_shared_class(
    data_root, first_run, tmp_path
):
    adapt = {"baseline_steps": 0}
    run = train_tiny_run(
        data_root, tmp_path, method="teacher", init=first_run, classes=["bus"], adapt=adapt
    )
    candidates = json.loads((run / "choice.json").read_text())["candidates"]
    assert min(candidate["step"] for candidate in candidates) > 0


def test_find_shared_classes_prefers_exact_case():
    initial = support.build_test_detector(classes=["K", "k", "car"])
    detector = support.build_test_detector(classes=["k", "Car", "K", "q"])
    assert find_shared_classes(detector, initial) == {"k": 2, "Car": 3, "K": 1}
