import json
import os
import shutil
import signal

import pytest
import torch
from PIL import Image

import daod
from daod import UserError
from daod.engine.trainer import Trainer
from daod.pipelines.run_directory import RunDirectory
from daod.runtime.device import resolve_precision
from daod.runtime.tensor_io import read_tensors, write_tensors
from tests import support
from tests.support import have_same_weights, train_tiny_run


def call_before_steps(monkeypatch, steps, action):
    """Call `action` with the batch just before the steps in `steps`."""
    original_step = Trainer.step

    def run_step(self, step, batch):
        if step in steps:
            action(batch)
        return original_step(self, step, batch)

    monkeypatch.setattr(Trainer, "step", run_step)


def raise_test_error(batch):
    raise ZeroDivisionError


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "settings",
    [{"method": "source", "preset": "paper"}, {"method": "daf", "augment": "strong"}],
    ids=["source-sgd", "daf-adamw-ema"],
)
def test_resume_is_exact_with_corrupt_checkpoint(data_root, tmp_path, monkeypatch, settings):
    settings = {**settings, "steps": 9, "checkpoint_every": 2}
    uninterrupted = train_tiny_run(data_root, tmp_path / "uninterrupted", **settings)
    interrupted = tmp_path / "interrupted"
    with monkeypatch.context() as patch:
        call_before_steps(patch, [7], raise_test_error)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, interrupted, resume=True, **settings)
    older, newest = sorted((interrupted / "checkpoints").iterdir())
    assert older.name == "step-000000004.safetensors"
    newest.write_bytes(newest.read_bytes()[:-10])
    with pytest.raises(UserError, match="has not finished"):
        daod.load(interrupted)

    call_before_steps(monkeypatch, range(4), raise_test_error)
    train_tiny_run(data_root, interrupted, resume=True, **settings)
    assert have_same_weights(interrupted, uninterrupted)
    assert [line["step"] for line in read_metrics(interrupted)] == [1, 2, 4, 5, 6, 8, 9]
    assert not (interrupted / "checkpoints").exists()


@pytest.mark.parametrize(
    ("signal_number", "exception_type"),
    [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)],
)
def test_stop_signal_saves_checkpoint_and_exits(
    data_root, tmp_path, monkeypatch, signal_number, exception_type
):
    handler = signal.getsignal(signal_number)
    call_before_steps(monkeypatch, [1], lambda batch: os.kill(os.getpid(), signal_number))
    with pytest.raises(exception_type):
        train_tiny_run(data_root, tmp_path)
    assert [path.stem for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000002"]
    assert signal.getsignal(signal_number) == handler


def test_train_rejects_overwriting_changed_or_locked_run(data_root, tmp_path, monkeypatch):
    run = train_tiny_run(data_root, tmp_path / "run")
    call_before_steps(monkeypatch, range(3), raise_test_error)
    assert train_tiny_run(data_root, run, resume=True) == run
    with pytest.raises(UserError, match="already holds a run"):
        train_tiny_run(data_root, run)
    with pytest.raises(UserError, match=r"seed was 0 and is now 1; adapt\.image was"):
        train_tiny_run(data_root, run, resume=True, seed=1, adapt={"image": 7})
    with pytest.raises(UserError, match="--tgt data differs"):
        train_tiny_run(data_root, run, resume=True, tgt="foggy:val")
    with RunDirectory(tmp_path / "busy").lock(), pytest.raises(UserError, match="Another process"):
        train_tiny_run(data_root, tmp_path / "busy")
    (tmp_path / "scores.json").write_text("{}")
    with pytest.raises(UserError, match=r"scores\.json that a run would replace"):
        train_tiny_run(data_root, tmp_path)
    (tmp_path / "config.toml").write_text("unrelated = true")
    with pytest.raises(UserError, match=r"config\.toml that a run would replace"):
        train_tiny_run(data_root, tmp_path)


def test_stored_config_reproduces_run_for_same_seed(data_root, tmp_path):
    run = train_tiny_run(
        data_root, tmp_path / "first", batch=3, classes=["Car"], map={"bus": "car"}
    )
    repeated_run = daod.train(config=run / "config.toml", out=tmp_path / "again", quiet=True)
    other = daod.train(config=run / "config.toml", out=tmp_path / "other", quiet=True, seed=1)
    assert have_same_weights(run, repeated_run)
    assert not have_same_weights(run, other)
    assert daod.load(repeated_run).classes == ("Car",)


def test_config_overrides_recompute_derived_values(data_root, tmp_path):
    run = train_tiny_run(data_root, tmp_path / "first", max_size=500)
    changes = {"size": 96, "batch": 8, "augment": "strong", "steps": 1}
    other = daod.train(config=run / "config.toml", out=tmp_path / "other", quiet=True, **changes)
    old, new = RunDirectory(run).read_config(), RunDirectory(other).read_config()
    assert (daod.load(other).config.size, new.max_size, new.ema) == (96, 500, 0.1)
    assert new.optimizer.lr == pytest.approx(2 * old.optimizer.lr)


def test_resume_accepts_moved_data_and_rejects_modified_data(data_root, tmp_path, monkeypatch):
    first = shutil.copytree(data_root, tmp_path / "first")
    with monkeypatch.context() as patch:
        call_before_steps(patch, [2], raise_test_error)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(first, tmp_path / "run", checkpoint_every=1)
    moved = first.rename(tmp_path / "moved")
    assert daod.evaluate(train_tiny_run(moved, tmp_path / "run", resume=True), quiet=True).per_class
    for path in moved.rglob("train/*/*0.02.png"):
        Image.new("RGB", (128, 64)).save(path)
    with pytest.raises(UserError, match="--tgt data differs"):
        train_tiny_run(moved, tmp_path / "run", resume=True)


def test_stop_signal_in_last_step_finishes_run_and_exits(data_root, tmp_path, monkeypatch):
    call_before_steps(monkeypatch, [2], lambda batch: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        train_tiny_run(data_root, tmp_path)
    assert RunDirectory(tmp_path).finished


def test_training_ignores_target_labels_and_val(data_root, tmp_path):
    target = support.write_test_scenes(tmp_path / "target") / "cityscapes"
    labelled = train_tiny_run(data_root, tmp_path / "labelled", tgt=target, val="foggy")
    shutil.rmtree(target / "gtFine")
    unlabelled_run = train_tiny_run(
        data_root, tmp_path / "unlabelled", tgt=target / "leftImg8bit" / "train"
    )
    assert have_same_weights(labelled, unlabelled_run)
    assert "ap50" in json.loads((labelled / "scores.json").read_text())


def test_evaluate_defaults_to_val_only_for_unlabelled_target(data_root, tmp_path):
    target = support.write_test_scenes(tmp_path / "target") / "cityscapes"
    run = train_tiny_run(data_root, tmp_path / "run", tgt=target, val="cityscapes:train")
    assert "4 images" in daod.evaluate(run, quiet=True).protocol
    shutil.rmtree(target / "gtFine")
    assert "6 images" in daod.evaluate(run, quiet=True).protocol


def test_training_skips_nonfinite_steps_and_stops_after_many(data_root, tmp_path, monkeypatch):
    call_before_steps(monkeypatch, [1, *range(5, 99)], lambda batch: batch.images.fill_(torch.nan))
    run = train_tiny_run(data_root, tmp_path / "once", steps=4)
    assert all(parameter.isfinite().all() for parameter in daod.load(run).parameters())
    assert sum(line["skipped"] for line in read_metrics(run)) == 1
    with pytest.raises(UserError, match=r"not finite in .*rpn_class.*leftImg8bit\.png"):
        train_tiny_run(data_root, tmp_path / "always", steps=60)


def test_out_of_memory_error_names_options(data_root, tmp_path, monkeypatch):
    call_before_steps(monkeypatch, [0], lambda batch: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match="--batch or --size"):
        train_tiny_run(data_root, tmp_path)
    monkeypatch.undo()
    assert RunDirectory(train_tiny_run(data_root, tmp_path, batch=1)).finished


@pytest.mark.parametrize(("has_bf16_instructions", "precision"), [(False, "fp32"), (True, "bf16")])
def test_auto_precision_is_bf16_only_with_cpu_support(
    monkeypatch, has_bf16_instructions, precision
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16_instructions)
    assert resolve_precision("auto", torch.device("cpu")) == precision


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_losses_are_close_to_fp32(data_root, tmp_path, precision):
    exact, rounded = (
        read_metrics(train_tiny_run(data_root, tmp_path / name, precision=name, steps=1, size=32))[
            0
        ]
        for name in ("fp32", precision)
    )
    assert rounded != exact
    assert rounded["skipped"] == 0
    for name in ("rpn_class", "roi_class", "image", "instance"):
        assert rounded[name] == pytest.approx(exact[name], rel=0.05)


def test_load_accepts_moved_run_and_rejects_newer_or_corrupt_model(data_root, tmp_path):
    run = train_tiny_run(data_root, tmp_path / "run").rename(tmp_path / "moved")
    model = run / "model.safetensors"
    assert daod.load(run).classes == daod.load(model).classes
    tensors, metadata = read_tensors(model)
    write_tensors(model, tensors, metadata | {"format": 99})
    with pytest.raises(UserError, match="format 99"):
        daod.load(run)
    model.write_bytes(b"")
    with pytest.raises(UserError, match="corrupt"):
        daod.load(run)


def test_run_and_model_file_have_format_2(trained_run):
    assert json.loads((trained_run / "run.json").read_text())["format"] == 2
    assert read_tensors(trained_run / "model.safetensors")[1]["format"] == 2


def test_newer_format_is_reported_before_unknown_settings(trained_run, tmp_path):
    run = RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))
    manifest = json.loads(run.manifest_file.read_text())
    run.manifest_file.write_text(json.dumps(manifest | {"format": 99}))
    run.config_file.write_text("new_setting = 1\n" + run.config_file.read_text())
    with pytest.raises(UserError, match="Upgrade daod"):
        daod.evaluate(run.path, quiet=True)


def test_detector_overfits_training_images(trained_run):
    assert daod.evaluate(trained_run, "cityscapes:train", quiet=True).per_class["car"] > 50
