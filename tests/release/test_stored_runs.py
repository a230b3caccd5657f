"""Runs, checkpoints and shifts in run format 1, as commit aacfcf8 wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

import daod
from daod.detector import MODELS
from daod.detector.building import build_uninitialized_detector
from daod.engine.trainer import Trainer
from daod.runtime.tensor_io import read_tensors

pytestmark = pytest.mark.usefixtures("project")

CLASSES = ("block", "disc")
FINISHED_RUNS = ["teacher", "divmatch"]
CHECKPOINT_STEP = 3


def read_validation_images():
    return [Image.open(path) for path in sorted(Path("data/val").glob("*.png"))]


def read_files(directory, pattern):
    """The content and modification time of each file that matches `pattern`."""
    files = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.glob(pattern)}
    assert files, f"No file in {directory} matches {pattern}"
    return files


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_detections(actual, expected, tolerance=1e-4):
    """Compare the best detections: scores within `tolerance`, boxes within 50 times as many px."""
    best = {name: np.asarray(actual[name])[: len(column)] for name, column in expected.items()}
    assert best["labels"].tolist() == expected["labels"]
    np.testing.assert_allclose(best["scores"], expected["scores"], atol=tolerance)
    np.testing.assert_allclose(best["boxes"], expected["boxes"], atol=50 * tolerance)


@pytest.fixture
def training_steps(monkeypatch):
    """Records each training step, of any stage, as (step, trainer state before the step)."""
    steps, run_step = [], Trainer.step

    def record_step(trainer, step, batch):
        steps.append(
            (step, {name: tensor.clone() for name, tensor in trainer.state_dict().items()})
        )
        return run_step(trainer, step, batch)

    monkeypatch.setattr(Trainer, "step", record_step)
    return steps


@pytest.mark.parametrize("model", ["vgg16", "r50-fpn", "r18-fpn", "dinov2", "tiny-fpn"])
def test_state_dict_keys_and_shapes_are_unchanged(model):
    state = build_uninitialized_detector(MODELS[model], CLASSES).state_dict()
    actual = [f"{key} {list(tensor.shape)}" for key, tensor in sorted(state.items())]
    assert actual == Path(f"state_dict_keys/{model}.txt").read_text().splitlines()


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_predicts_the_same_detections(name, expected):
    detector = daod.load(f"runs/{name}")
    assert detector.classes == CLASSES
    actual = detector.predict([to_tensor(image) for image in read_validation_images()])
    for detections, expected_detections in zip(actual, expected["detections"][name], strict=True):
        assert_same_detections(detections, expected_detections)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_evaluates_to_its_stored_scores(name):
    stored = json.loads(Path(f"runs/{name}/scores.json").read_text())
    scores = daod.evaluate(f"runs/{name}", device="cpu", quiet=True)
    assert stored["ap50"] > 30
    assert scores.per_class == pytest.approx(stored["per_class"])
    assert scores.ap == pytest.approx(stored["ap"])


@pytest.mark.parametrize(("name", "row_label"), [("teacher", "baseline"), ("divmatch", "divmatch")])
def test_finished_run_reports_with_images_and_scores(name, row_label):
    page = daod.report(f"runs/{name}", device="cpu", quiet=True).read_text()
    stored = json.loads(Path(f"runs/{name}/scores.json").read_text())
    assert row_label in page
    assert f"{stored['ap50']:.1f}" in page
    assert "0.png" in page
    assert 'id="warnings"' not in page


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_exports_to_onnx(name, expected):
    [file] = daod.export(f"runs/{name}")
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    session = onnxruntime.InferenceSession(file)
    images = read_validation_images()
    for image, expected_detections in zip(images, expected["detections"][name], strict=True):
        outputs = session.run(None, {"image": np.asarray(image)})
        actual = dict(zip(("boxes", "scores", "labels"), outputs, strict=True))
        # The graph resizes in 8 bits, and `predict` in floats.
        assert_same_detections(actual, expected_detections, tolerance=5e-3)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_resuming_a_finished_run_trains_nothing(name, settings, training_steps):
    run = Path("runs", name)
    before = read_files(run, "**/*.safetensors")
    daod.train(out=run, resume=True, report=False, quiet=True, **settings[name])
    assert not training_steps
    assert read_files(run, "**/*.safetensors") == before


@pytest.mark.parametrize("from_config_file", [False, True], ids=["arguments", "config_file"])
@pytest.mark.parametrize("name", ["teacher-interrupted", "daf-interrupted"])
def test_interrupted_run_resumes_from_its_checkpoint(
    name, from_config_file, settings, training_steps
):
    run, step_count = Path("runs", name), settings[name]["steps"]
    checkpoint, _ = read_tensors(run / f"checkpoints/step-{CHECKPOINT_STEP:09d}.safetensors")
    stored_metrics = read_metrics(run)
    arguments = {"config": run / "config.toml"} if from_config_file else settings[name]

    daod.train(out=run, resume=True, report=False, quiet=True, **arguments)

    assert [step for step, _ in training_steps] == list(range(CHECKPOINT_STEP, step_count))
    assert_close(training_steps[0][1], checkpoint, atol=0, rtol=0)
    metrics = read_metrics(run)
    assert metrics[: len(stored_metrics)] == stored_metrics
    assert metrics[-1]["step"] == step_count
    assert not any(line["skipped"] for line in metrics)
    assert daod.load(run).classes == CLASSES


def test_resumed_teacher_run_keeps_its_stages_and_pseudo_labels(settings):
    run = Path("runs/teacher-interrupted")
    patterns = "labels.safetensors", "labeller/*.safetensors", "baseline/*.safetensors"
    before = [read_files(run, pattern) for pattern in patterns]

    daod.train(out=run, resume=True, report=False, quiet=True, **settings[run.name])

    assert [read_files(run, pattern) for pattern in patterns] == before
    assert json.loads((run / "scores.json").read_text())["ap50"] > 20


def test_resumed_daf_run_matches_release_losses(settings, expected):
    run = Path("runs/daf-interrupted")
    daod.train(out=run, resume=True, report=False, quiet=True, **settings[run.name])
    actual = next(line for line in read_metrics(run) if line["step"] > CHECKPOINT_STEP)
    assert actual == pytest.approx(expected["resumed_daf_metrics"], rel=1e-3)


def test_stored_shifts_are_reused_and_not_retrained(settings, training_steps):
    [shifts] = Path("runs").glob("shifts-*")
    patterns = "*/model.safetensors", "*/images/*.jpg"
    before = [read_files(shifts, pattern) for pattern in patterns]

    daod.train(out="runs/new", report=False, quiet=True, **settings["divmatch"] | {"steps": 1})

    assert len(training_steps) == 1
    assert list(Path("runs").glob("shifts-*")) == [shifts]
    assert [read_files(shifts, pattern) for pattern in patterns] == before


def test_stored_translator_restores_a_deleted_image(settings, training_steps):
    [path] = Path("runs").glob("shifts-*/both/images/0.png.jpg")
    expected_image = to_tensor(Image.open(path))
    path.unlink()

    daod.train(out="runs/new", report=False, quiet=True, **settings["divmatch"] | {"steps": 1})

    assert len(training_steps) == 1
    assert (to_tensor(Image.open(path)) - expected_image).abs().mean() < 1 / 255
