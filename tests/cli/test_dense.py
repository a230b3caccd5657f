"""A detector with the default limits on images with more than 100 objects."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from daod_cli import main
from PIL import Image
from torchvision.transforms.functional import to_tensor

import daod
from daod.detector import limits
from daod.pipelines.export_limits import raise_limits_for_run
from daod.pipelines.run_directory import RunDirectory
from daod.runtime.tensor_io import read_tensors
from tests import support

PITCH, OBJECT_SIDE = 24, 16
DENSE_ROWS = 14
DENSE_COUNT, DENSE_SIZE = DENSE_ROWS**2, DENSE_ROWS * PITCH


def write_grid(directory, row_count):
    """Write a YOLO dataset of one image with `row_count` x `row_count` squares."""
    cell = np.full((PITCH, PITCH, 3), 60, np.uint8)
    margin = (PITCH - OBJECT_SIDE) // 2
    cell[margin:-margin, margin:-margin] = (220, 40, 40)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    Image.fromarray(np.tile(cell, (row_count, row_count, 1))).save(directory / "images" / "0.png")
    centres, side = (np.arange(row_count) + 0.5) / row_count, OBJECT_SIDE / PITCH / row_count
    rows = [f"0 {x} {y} {side} {side}" for y in centres for x in centres]
    (directory / "labels" / "0.txt").write_text("\n".join(rows))
    (directory / "classes.txt").write_text("square\n")
    return directory


@pytest.fixture(scope="module")
def dense_directory(tmp_path_factory):
    return write_grid(tmp_path_factory.mktemp("dense"), DENSE_ROWS)


@pytest.fixture(scope="module")
def sparse_run(tmp_path_factory, dense_directory):
    """A run trained on 36 objects per image, which predicts dense images at the same scale."""
    root = tmp_path_factory.mktemp("sparse")
    source = write_grid(root / "source", 6)
    sizes = {"size": 6 * PITCH, "target_size": DENSE_SIZE}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run = support.train_tiny_run(
            root, root / "run", src=source, tgt=dense_directory, method="source", steps=80, **sizes
        )
    assert daod.load(run).config.roi.detections == 100
    return run


def test_eval_finds_every_object_of_a_denser_dataset(sparse_run, dense_directory):
    scores = daod.evaluate(sparse_run, dense_directory, quiet=True)
    assert scores.ap50 > 90
    assert "detector limit raised to 400 detections per image" in scores.protocol
    metrics = daod.analyze(sparse_run, dense_directory, studies=["ap"], quiet=True)
    assert metrics["ap"][str(sparse_run)]["mAP"] == scores.ap50


def test_eval_max_detections_is_a_fixed_limit(sparse_run, dense_directory):
    arguments = ["eval", str(sparse_run), "--data", str(dense_directory), "--json"]
    result = CliRunner().invoke(main, [*arguments, "--max-detections", "98"])
    scores = json.loads(result.stdout)
    assert 40 < scores["ap50"] <= 5100 / 101 + 1e-9  # half of the recall levels
    assert "detector fixed at 98 detections per image" in scores["protocol"]


def test_export_limits_cover_target_object_count(sparse_run):
    detector = daod.load(sparse_run)
    raise_limits_for_run(detector, RunDirectory(sparse_run))
    assert detector.config.roi.detections >= 2 * DENSE_COUNT


def test_predict_finds_every_object_of_a_denser_image(sparse_run, dense_directory, tmp_path):
    options = {"pictures": False, "quiet": True}
    images = dense_directory / "images"
    uncapped = daod.predict(sparse_run, images, out=tmp_path / "a", **options)
    assert uncapped.boxes >= 0.9 * DENSE_COUNT
    capped = daod.predict(sparse_run, images, out=tmp_path / "b", max_detections=120, **options)
    assert capped.boxes == 120


def test_export_finds_every_object_of_the_target(sparse_run, dense_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    [path] = daod.export(
        sparse_run / "model.safetensors",
        tmp_path / "model.onnx",
        input_size=f"{DENSE_SIZE}x{DENSE_SIZE}",
    )
    with Image.open(dense_directory / "images" / "0.png") as image:
        [scores] = onnxruntime.InferenceSession(path).run(["scores"], {"image": np.array([image])})
    assert (scores >= 0.5).sum() >= 0.9 * DENSE_COUNT


def test_adaptive_limits_follow_each_image(sparse_run, dense_directory):
    detector = daod.load(sparse_run)
    config = detector.config
    with Image.open(dense_directory / "images" / "0.png") as image:
        dense_image = to_tensor(image)
    sparse_image = dense_image.clone()
    sparse_image[:, 2 * PITCH :] = 60 / 255
    batch = torch.stack([sparse_image, dense_image])
    sizes = torch.tensor([[DENSE_SIZE, DENSE_SIZE]] * 2)
    batch = torch.nn.functional.pad(batch, (0, 16, 0, 16))
    with torch.no_grad():
        actual = limits.predict_with_adaptive_limits(detector, batch, sizes)
        with_fixed_limits = detector(batch, sizes)
    assert (actual.scores[1, : actual.counts[1]] >= 0.5).sum() >= 0.9 * DENSE_COUNT
    assert with_fixed_limits.counts[1] <= 100
    assert actual.counts[0] == with_fixed_limits.counts[0]
    assert actual.boxes[0, :100].equal(with_fixed_limits.boxes[0])
    assert (detector.config, detector.roi.config) == (config, config.roi)


def test_self_training_pseudo_labels_every_object_of_dense_target(
    sparse_run, dense_directory, tmp_path
):
    settings = {"size": 6 * PITCH, "target_size": DENSE_SIZE, "method": "teacher", "steps": 1}
    settings |= {"src": sparse_run.parent / "source", "tgt": dense_directory}
    adapt = {"labeller": sparse_run, "baseline_steps": 0}
    run = support.train_tiny_run(tmp_path, tmp_path / "run", adapt=adapt, **settings)
    tensors, _ = read_tensors(run / "labels.safetensors")
    assert (tensors["scores"] >= 0.4).sum() >= 0.9 * DENSE_COUNT
    assert daod.load(run).config.roi.detections > DENSE_COUNT
