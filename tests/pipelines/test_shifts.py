import shutil

import numpy as np
import pytest
from PIL import Image

import daod
from daod import UserError
from daod.data import open_dataset
from daod.engine.trainer import Trainer
from daod.pipelines.shifts import open_shifted_directory
from tests.support import TINY_SHIFT, have_same_weights, train_tiny_run


def run_shift(data_root, **settings):
    settings = {"shift": TINY_SHIFT, "preset": "fast", "device": "cpu", **settings}
    return daod.shift("cityscapes", "foggy", data_root=data_root, quiet=True, **settings)


def read_translated_images(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.glob("*/images/**/*.jpg")
    }


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/[im]*")}


def test_translated_images_are_full_size_distinct_and_reused(data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = run_shift(data_root)
    images = read_translated_images(directory)
    assert len(set(images.values())) == len(images) == 3 * 6
    with (
        Image.open(directory / next(iter(images))) as image,
        Image.open(directory / "sheet.jpg") as sheet,
    ):
        assert image.size == (128, 64)
        assert sheet.width > 5 * 300

    modification_times = get_modification_times(directory)
    train_tiny_run(data_root, tmp_path / "elsewhere" / "run", method="divmatch", shift=TINY_SHIFT)
    train_tiny_run(data_root, tmp_path / "dt", method="dt", shifts=directory, seed=1)
    assert get_modification_times(directory) == modification_times
    assert [path.name for path in tmp_path.rglob("shifts-*")] == [directory.name]
    with pytest.raises(UserError, match="--tgt data differs"):
        train_tiny_run(
            data_root, tmp_path / "other", method="dt", shifts=directory, tgt="foggy:val"
        )


def test_translator_training_resumes_exactly(data_root, tmp_path, monkeypatch):
    settings = {"shifters": ["both"], "checkpoint_every": 2}
    settings["shift"] = TINY_SHIFT | {"steps": 6}
    uninterrupted = run_shift(data_root, out=tmp_path / "uninterrupted", **settings)
    original_step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "step",
            lambda self, step, batch: original_step(self, step, batch) if step < 5 else 1 / 0,
        )
        with pytest.raises(ZeroDivisionError):
            run_shift(data_root, out=tmp_path / "interrupted", **settings)
    assert read_translated_images(
        run_shift(data_root, out=tmp_path / "interrupted", **settings)
    ) == read_translated_images(uninterrupted)


def test_dt_matches_source_only_until_fine_tuning(data_root, tmp_path):
    source = train_tiny_run(data_root, tmp_path / "source", method="source")
    never_fine_tuned, fine_tuned = (
        train_tiny_run(
            data_root,
            tmp_path / str(fraction),
            method="dt",
            shift=TINY_SHIFT,
            adapt={"finetune_from": fraction},
        )
        for fraction in (1.0, 0.7)
    )
    assert have_same_weights(source, never_fine_tuned)
    assert not have_same_weights(source, fine_tuned)


def test_shifted_directory_is_used_as_domain(data_root, tmp_path):
    source, custom_directory = (
        open_dataset("cityscapes", role="train", data_root=data_root),
        tmp_path / "custom",
    )
    custom_directory.mkdir()
    for record in source:
        with Image.open(record.path) as image:
            image.resize((64, 32)).save(custom_directory / f"{record.path.stem}.JPG")
    shifted = open_shifted_directory(source, custom_directory)
    assert [record.path.stem for record in shifted] == [record.path.stem for record in source]
    np.testing.assert_array_equal(shifted.boxes, source.boxes)

    settings = {"method": "divmatch", "adapt": {"shifters": [], "folders": [custom_directory]}}
    train_tiny_run(data_root, tmp_path / "run", accumulate=True, **settings)
    shutil.move(shifted[2].path, tmp_path)
    with pytest.raises(UserError, match=f"lacks 1 .* {source[2].path.name}"):
        train_tiny_run(data_root, tmp_path / "incomplete", **settings)
