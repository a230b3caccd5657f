"""Resuming a run that another version of daod started, or whose directory has moved."""

import hashlib
import json
import shutil
import tomllib

import msgspec
import pytest
import timm
import tomli_w
import torch

from daod import UserError
from daod.engine.trainer import Trainer
from daod.methods.translation import TranslatorOptions
from daod.pipelines import config_resolution, pseudo_labelling
from daod.pipelines.config import ShiftConfig, resolve_settings
from daod.pipelines.config_hashing import get_hashed_settings
from daod.pipelines.presets import PRESETS, SHIFT_PRESETS
from daod.pipelines.run_directory import RunDirectory, get_identifying_settings
from daod.utils.settings import parse_settings
from tests.support import TINY_SHIFT, have_same_weights, train_tiny_run


def train_until_crash(data_root, output_directory, stage="daf", **settings):
    """Start a run, and crash in step 1 of the method `stage`, or of a translator for None."""
    original_step = Trainer.step

    def run_step(self, step, batch):
        if (getattr(self.config, "method", None), step) == (stage, 1):
            raise ZeroDivisionError
        return original_step(self, step, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", run_step)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, output_directory, checkpoint_every=1, **settings)
    return output_directory


def remove_stored_keys(directory, *dotted_keys):
    """Rewrite every config.toml under `directory` as a version without these keys stored it."""
    for file in directory.rglob("config.toml"):
        values = tomllib.loads(file.read_text())
        for dotted_key in dotted_keys:
            table, _, key = dotted_key.rpartition(".")
            (values.get(table, {}) if table else values).pop(key, None)
        file.write_text(tomli_w.dumps(values))


def remove_explicit_settings(run):
    manifest = json.loads((run / "run.json").read_text())
    del manifest["explicit_settings"]
    (run / "run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("source", {"method": "teacher", "classes": ["car"]}),
        (None, {"method": "dt", "shift": TINY_SHIFT}),
    ],
    ids=["baseline", "translator"],
)
def test_resume_uses_defaults_for_added_fields(data_root, tmp_path, stage, settings):
    expected = train_tiny_run(data_root, tmp_path / "expected" / "run", **settings)
    run = train_until_crash(data_root, tmp_path / "actual" / "run", stage, **settings)
    remove_stored_keys(run.parent, "ema_grows", "optimizer.adaptation_lr", "adapt.erase")
    assert have_same_weights(train_tiny_run(data_root, run, resume=True, **settings), expected)


def test_resume_compares_added_field_with_default(data_root, tmp_path):
    run = train_tiny_run(data_root, tmp_path)
    remove_stored_keys(run, "adapt.image_width", "ema_grows")
    train_tiny_run(
        data_root, run, resume=True, ema_grows=True, detector={"roi": {"nms_threshold": 0.5}}
    )
    with pytest.raises(UserError, match="ema_grows was True and is now False"):
        train_tiny_run(data_root, run, resume=True, ema_grows=False)
    with pytest.raises(UserError, match=r"detector\.roi\.nms_threshold was 0\.5 and is now 0\.4"):
        train_tiny_run(data_root, run, resume=True, detector={"roi": {"nms_threshold": 0.4}})


@pytest.mark.parametrize("lists_explicit_settings", [True, False])
def test_resume_keeps_stored_derived_values(
    data_root, tmp_path, monkeypatch, lists_explicit_settings
):
    monkeypatch.setitem(PRESETS["fast"], "size", 64)
    expected = train_tiny_run(data_root, tmp_path / "expected", size=None)
    run = train_until_crash(data_root, tmp_path / "run", size=None)
    if not lists_explicit_settings:
        remove_explicit_settings(run)
    monkeypatch.setitem(PRESETS["fast"], "size", 96)
    monkeypatch.setitem(PRESETS["fast"]["optimizer"], "lr", 0.5)
    monkeypatch.setattr(
        config_resolution,
        "extend_anchors_to_small_objects",
        lambda *_: [[5, 9], [20, 30], [40, 50]],
    )
    with pytest.raises(UserError, match=r"size was \d+ and is now 160"):
        train_tiny_run(data_root, run, resume=True, size=160)
    assert have_same_weights(train_tiny_run(data_root, run, resume=True, size=None), expected)
    assert RunDirectory(run).read_config().detector == RunDirectory(expected).read_config().detector


def test_resume_keeps_stored_teacher_config(data_root, tmp_path, monkeypatch):
    settings = {"method": "teacher", "classes": ["car"]}
    run = train_until_crash(data_root, tmp_path, "diversify", **settings)
    stored_steps, derive_config = (
        RunDirectory(run / "labeller").read_config().steps,
        pseudo_labelling.build_teacher_config,
    )
    monkeypatch.setattr(
        pseudo_labelling,
        "build_teacher_config",
        lambda *args: msgspec.structs.replace(derive_config(*args), steps=stored_steps + 1),
    )
    train_tiny_run(data_root, run, resume=True, **settings)
    assert RunDirectory(run / "labeller").read_config().steps == stored_steps


def test_resume_rejects_omitted_setting(data_root, tmp_path):
    run = train_tiny_run(data_root, tmp_path, seed=1, adapt={"image": 7})
    with pytest.raises(UserError, match=r"adapt\.image was 7\.0 and is now"):
        train_tiny_run(data_root, run, resume=True, seed=1)
    remove_explicit_settings(run)
    with pytest.raises(UserError, match="seed was 1 and is now 0"):
        train_tiny_run(data_root, run, resume=True, adapt={"image": 7})


def test_resume_keeps_stored_default_preset(data_root, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            config_resolution,
            "resolve_settings",
            lambda values, gpu: resolve_settings(values, gpu=True),
        )
        run = train_until_crash(data_root, tmp_path, preset=None)
    remove_explicit_settings(run)
    assert (
        RunDirectory(train_tiny_run(data_root, run, resume=True, preset=None)).read_config().preset
        == "accurate"
    )


@pytest.mark.parametrize("key", ["init", "weights"])
def test_resume_accepts_moved_model_only_with_same_content(data_root, tmp_path, monkeypatch, key):
    def write_model(seed):
        if key == "init":
            shutil.rmtree("model", ignore_errors=True)
            train_tiny_run(data_root, "model", steps=1, seed=seed)
        else:
            torch.manual_seed(seed)
            torch.save(timm.create_model("resnet18").state_dict(), "model")

    settings = {key: "model", "size": 32, "model": "tiny-fpn" if key == "init" else "r18-fpn"}
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    write_model(seed=0)
    train_tiny_run(data_root, "expected", **settings)
    train_until_crash(data_root, "run", **settings)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))

    shutil.move("model", "original")
    write_model(seed=1)
    with pytest.raises(UserError, match=f"{key} was .*old.model and is now .*new.model"):
        train_tiny_run(data_root, "run", resume=True, **settings)
    shutil.move("model", "other")
    shutil.move("original", "model")
    for _ in range(2):  # the second time, the run has finished
        train_tiny_run(data_root, "run", resume=True, **settings)
    assert have_same_weights("run", "expected")


def hash_values(values):
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:10]


def test_hashed_settings_match_format_1():
    shift_config = parse_settings(ShiftConfig, SHIFT_PRESETS["paper"] | {"steps": 5})
    assert hash_values(get_hashed_settings(shift_config)) == "5b2b5ccc9a"
    config = resolve_settings(
        {"src": "a", "tgt": "b", "method": "daf", "preset": "paper"}, gpu=False
    )
    assert hash_values(get_identifying_settings(config.with_input_size(600))) == "e05175f9d0"


def test_hashed_settings_include_added_field_only_when_set():
    class NewerOptions(TranslatorOptions, frozen=True, kw_only=True):
        dropout: float = 0.0

    expected = get_hashed_settings(TranslatorOptions(), "network")
    assert get_hashed_settings(NewerOptions(), "network") == expected
    assert get_hashed_settings(NewerOptions(dropout=0.5), "network") == expected | {"dropout": 0.5}
