"""The `daod export` command, and the exported state dict in torchvision's Faster R-CNN."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from daod_cli import main
from torch.testing import assert_close
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import daod
from daod.data.intensity import IntensityMapping, Window
from daod.detector.serialization import save_detector
from daod.exporters.state_dict import serialize_for_torchvision
from daod.pipelines.run_directory import RunDirectory
from tests import support
from tests.exporters.support import CLASSES, build_random_detector, stub_onnx_tracing


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    return support.train_tiny_run(
        support.write_test_scenes(directory / "data"), directory / "run", steps=1
    )


def run_export(*arguments, exit_code=0):
    result = CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def load_torchvision(weights_file, config):
    model = fasterrcnn_resnet50_fpn(
        rpn_anchor_generator=AnchorGenerator(**config["anchors"]),
        box_roi_pool=MultiScaleRoIAlign(**config["pooling"]),
        **config["arguments"],
    ).eval()
    model.load_state_dict(torch.load(weights_file, weights_only=True))
    return model


def test_torchvision_export_matches_detector(tmp_path):
    daod_model = build_random_detector(
        "r50-fpn",
        size=96,
        antialias=False,
        mean=[0.4, 0.5, 0.6],
        rpn={
            "anchors": {"sizes": [[8, 12], [16, 24], [32, 40], [50, 60], [70, 90]]},
            "test_candidates": 30,
            "nms_threshold": 0.6,
        },
        roi={
            "width": 1024,
            "levels": 3,
            "canonical_size": 48,
            "resolution": 2,
            "sampling_ratio": 3,
            "box_weights": [4, 2],
            "nms_threshold": 0.3,
            "detections": 25,
        },
    )
    save_detector(daod_model, RunDirectory(tmp_path).model_file)
    weights_file, config_file = daod.export(tmp_path / "model.safetensors", tmp_path / "my.pth")
    config = json.loads(config_file.read_text())
    assert (config_file.name, tuple(config["classes"])) == ("my.pth.json", CLASSES)
    torchvision_model = load_torchvision(weights_file, config)

    with torch.no_grad():
        for size in ((120, 171), (77, 60)):
            images = [torch.rand(3, *size)]
            [actual], [expected] = torchvision_model(images), daod_model.predict(images)
            assert len(expected["scores"]) == 25
            assert_close(actual, expected, atol=2e-3, rtol=0)
        torchvision_model.roi_heads.score_thresh = 1.0
        assert torchvision_model(images)[0]["boxes"].shape == (0, 4)


def test_torchvision_export_keeps_detection_limit_and_metadata(tmp_path):
    model = build_random_detector(
        "r50-fpn", roi={"width": 1024, "resolution": 2, "score_threshold": 0.0}
    )
    model.intensity = (IntensityMapping(window=Window(low=7400, high=7460)),)
    save_detector(model, tmp_path / "model.safetensors")
    run_export(
        tmp_path / "model.safetensors",
        "--format",
        "torchvision",
        "--max-detections",
        150,
        "--score-threshold",
        0.001,
    )
    config = json.loads((tmp_path / "model.pth.json").read_text())
    assert (
        config["score_thresholds"] == [config["arguments"]["box_score_thresh"]] * 3 == [0.001] * 3
    )
    assert config["intensity"][0]["window"] == {
        "low": 7400,
        "high": 7460,
        "median": None,
        "drifts": False,
    }
    with torch.no_grad():
        [detections] = load_torchvision(tmp_path / "model.pth", config)([torch.rand(3, 64, 160)])
    assert len(detections["scores"]) == 150


def test_to_torchvision_rejects_unsupported_settings():
    with pytest.raises(daod.UserError, match=r"roi\.width, detector\.roi\.aligned. Export to ONNX"):
        daod.to_torchvision(build_random_detector("r50-fpn", roi={"aligned": True}))


def test_torchvision_export_rejects_other_detector_families():
    class OneStageDetector(torch.nn.Module):
        pass

    with pytest.raises(daod.UserError, match=r"only Faster R-CNN, .* is a OneStageDetector"):
        serialize_for_torchvision(OneStageDetector())


def test_export_overwrites_only_with_force(run_directory, monkeypatch):
    stub_onnx_tracing(monkeypatch)
    assert run_export(run_directory) == f"Wrote {run_directory / 'model.onnx'}\n"
    exported_bytes = (run_directory / "model.onnx").read_bytes()
    (run_directory / "model.onnx").write_text("existing")
    assert "--force" in run_export(run_directory, exit_code=2)
    assert (run_directory / "model.onnx").read_text() == "existing"
    run_export(run_directory, "--force")
    assert (run_directory / "model.onnx").read_bytes() == exported_bytes


def test_export_keeps_existing_file_on_write_error(run_directory, tmp_path, monkeypatch):
    def write_partially(path, content):
        path.write_text("partial")
        raise OSError("No space left on device")

    stub_onnx_tracing(monkeypatch)
    (tmp_path / "my.onnx").write_text("existing")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    assert "No space" in run_export(
        run_directory, "--out", tmp_path / "my.onnx", "--force", exit_code=2
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format torchvision", "--model r50-fpn"),
        ("--out my.pth", "--model r50-fpn"),
        ("--out my.pth --format onnx", "ends in .onnx"),
        ("--out model.safetensors --force", "ends in .onnx"),
        ("--out /dev/null/my.onnx", "another --out"),
        ("--input-size 640", "as in 480x640"),
        ("--input-size 0x640", "as in 480x640"),
        ("--input-size 480x99999", "from 1 to 32768"),
        ("--batch 0", "--batch is 0"),
        ("--batch 100000", "from 1 to 256"),
        ("--out my.pth --input-size 480x640", "only to ONNX"),
        ("--score-threshold 50", "from 0 to 1"),
        ("--score-threshold nan", "from 0 to 1"),
    ],
)
def test_export_rejects_invalid_options_without_writing(
    options, message, run_directory, tmp_path, monkeypatch
):
    stub_onnx_tracing(monkeypatch)
    monkeypatch.chdir(tmp_path)
    assert message in run_export(run_directory, *options.split(), exit_code=2)
    assert not list(tmp_path.iterdir())
