"""Runs with `--model hf:ID`."""

import shutil

import msgspec
import pytest
import tomli_w
import torch

import daod
from daod.detector import get_model_config
from daod.methods import METHODS
from daod.pipelines.config import resolve_settings
from daod.pipelines.config_resolution import resolve_config
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.training import build_method
from tests.detector.transformers_support import save_random_model
from tests.pipelines.test_runs import call_before_steps, raise_test_error
from tests.support import TINY_SHIFT, have_same_weights, train_tiny_run


def save_model(variant, directory):
    save_random_model(variant, directory)
    return f"hf:{directory}"


@pytest.mark.parametrize("preset", ["fast", "accurate"])
def test_defaults_come_from_the_model(preset, tmp_path):
    settings = {"src": "a", "method": "source", "preset": preset, "map": {"truck": "car"}}
    config = resolve_settings(settings | {"model": save_model("rt_detr", tmp_path)}, gpu=False)
    method = build_method(config, ("car", "bicycle"))

    assert (config.size, config.optimizer.kind) == (64, "adamw")
    assert config.optimizer.lr * config.optimizer.pretrained_lr == pytest.approx(2e-5)
    assert (config.detector.mean, config.detector.std) == ((0, 0, 0), (1, 1, 1))
    assert method.detector.class_outputs.class_indices == [[2, 3], [4]]
    assert method.get_parameter_role("detector.network.model.enc_score_head.bias") == "new"
    assert method.get_parameter_role("detector.network.model.enc_output.0.bias") == "pretrained"
    assert not method.is_capturable
    assert METHODS["source"].is_capturable


def test_model_option_replaces_the_architecture_in_a_config_file(tmp_path):
    settings = {"src": "a", "method": "source", "model": save_model("yolos", tmp_path / "first")}
    values = msgspec.to_builtins(resolve_settings(settings, gpu=False).to_schema())
    file = tmp_path / "config.toml"
    file.write_text(tomli_w.dumps({key: x for key, x in values.items() if x is not None}))

    config = resolve_config({"model": save_model("detr", tmp_path / "second")}, file).config

    assert config.detector.parse_architecture().model_type == "detr"


def test_resume_is_exact_without_the_model_files(data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("rt_detr", tmp_path / "model")
    settings = {"model": "hf:model", "steps": 4, "checkpoint_every": 2, "augment": "strong"}
    uninterrupted = train_tiny_run(data_root, tmp_path / "uninterrupted", **settings)
    interrupted = tmp_path / "interrupted"
    with monkeypatch.context() as patch:
        call_before_steps(patch, [3], raise_test_error)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, interrupted, **settings)
    shutil.rmtree(tmp_path / "model")

    call_before_steps(monkeypatch, range(2), raise_test_error)
    train_tiny_run(data_root, interrupted, resume=True, **settings)

    assert have_same_weights(interrupted, uninterrupted)
    config = RunDirectory(interrupted).read_config()
    assert (config.model, config.ema) == (f"hf:{tmp_path.resolve() / 'model'}", 0.1)
    assert daod.evaluate(interrupted, quiet=True).per_class


@pytest.mark.parametrize(
    ("variant", "settings", "loss_name"),
    [
        ("yolos", {"method": "divmatch", "shift": TINY_SHIFT, "accumulate": True}, "match"),
        ("detr", {"method": "daf"}, "image"),
    ],
)
def test_adversarial_loss_reaches_the_backbone(variant, settings, loss_name, data_root, tmp_path):
    settings = settings | {"model": save_model(variant, tmp_path / "model"), "steps": 2}
    runs = [
        train_tiny_run(data_root, tmp_path / f"run-{x}", adapt={"reversal": x}, **settings)
        for x in (0, 100)
    ]
    assert f'"{loss_name}"' in RunDirectory(runs[0]).metrics_file.read_text()
    first, second = (
        torch.cat([p.flatten() for p in daod.load(x).backbone.parameters()]) for x in runs
    )
    assert not torch.equal(first, second)


def test_student_trains_on_a_teacher_and_initializes_another_run(data_root, trained_run, tmp_path):
    model = save_model("detr", tmp_path / "model")
    settings = {"method": "teacher", "adapt": {"labeller": str(trained_run)}}
    student = train_tiny_run(data_root, tmp_path / "student", model=model, **settings)
    shutil.rmtree(tmp_path / "model")

    settings = {"method": "source", "model": None, "classes": ["car"], "steps": 1}
    settings["optimizer"] = {"lr": 1e-20}
    run = train_tiny_run(data_root, tmp_path / "run", init=student, **settings)

    detector, initial = daod.load(run), daod.load(student)
    assert detector.config.backbone == get_model_config(model).backbone
    actual, expected = (x.network.class_labels_classifier.weight for x in (detector, initial))
    torch.testing.assert_close(actual, expected[[0, 1, 2, 3, -1]])
