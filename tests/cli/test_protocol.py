"""What the protocol of `daod eval` states about the images that a run was trained on."""

import json
import shutil

import pytest
from click.testing import CliRunner
from daod_cli import main

import daod
from tests import support
from tests.data import exports


def write_dataset(directory, **image_counts):
    """Write a YOLO dataset with the given splits. Image widths differ, so no two are copies."""
    widths = iter(range(48 + 8 * len(directory.name), 1000))
    splits = {
        split: [
            exports.Scene(f"{split}{index}", next(widths), 48, (("car", 4, 6, 40, 38),))
            for index in range(image_count)
        ]
        for split, image_count in image_counts.items()
    }
    exports.write_yolo(directory, splits)
    return directory


def train_run(out, src, tgt=None, method="source", **settings):
    return support.train_tiny_run(
        out.parent, out, src=src, tgt=tgt, method=method, steps=1, **settings
    )


def get_conditions(run, data):
    return daod.evaluate(run, data, metric="voc", quiet=True).protocol.split("; ")[2:]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_protocol_counts_source_and_adaptation_images(tmp_path):
    source = write_dataset(tmp_path / "day", train=3, val=2)
    target = write_dataset(tmp_path / "night", train=2, val=1)
    adapted = train_run(tmp_path / "adapted", source, target, "daf")
    assert get_conditions(adapted, None) == get_conditions(adapted, source) == []
    assert get_conditions(adapted, f"{source}:all") == ["3 of 5 are training images (--src)"]
    assert get_conditions(adapted, f"{target}:all") == ["2 of 3 are adaptation images (--tgt)"]

    unadapted = train_run(tmp_path / "unadapted", source, target)
    assert get_conditions(unadapted, f"{target}:all") == []
    continued = train_run(tmp_path / "continued", target, init=unadapted)
    assert get_conditions(continued, f"{source}:train") == ["3 of 3 are training images (--src)"]


def test_protocol_counts_copies_and_states_missing_training_data(tmp_path):
    source = write_dataset(tmp_path / "day", train=2, val=1)
    run = train_run(tmp_path / "run", f"{source}:all")
    copy = shutil.copytree(source, tmp_path / "copy")
    assert get_conditions(run, copy) == ["1 of 1 are training images (--src)"]
    shutil.rmtree(source)
    assert get_conditions(run, copy) == ["overlap with the training images unknown"]


def test_leakage_in_default_data_is_reported_by_eval_and_analyze(tmp_path, caplog, capsys):
    source = write_dataset(tmp_path / "day", train=1, val=2)
    run = train_run(tmp_path / "run", f"{source}:val")
    condition = "2 of 2 are training images (--src)"
    text, as_json = (CliRunner().invoke(main, line).stdout for line in ("eval", "eval --json"))
    assert condition in next(line for line in text.splitlines() if line.startswith("Protocol:"))
    assert condition in json.loads(as_json)["protocol"]
    assert "--data" in caplog.text

    daod.analyze(run, studies=["ap"])
    assert condition in capsys.readouterr().out


def test_protocol_states_the_threshold_of_predict(tmp_path):
    source = write_dataset(tmp_path / "day", train=1, val=1)
    run = train_run(tmp_path / "run", source)
    daod.predict(run, source, out=tmp_path / "predictions", pictures=False, quiet=True)
    scores = daod.evaluate(data=source, detections=tmp_path / "predictions" / "annotations.json")
    assert "file cut at score threshold 0.5" in scores.protocol


def test_eval_finds_data_that_moved_with_the_run(tmp_path):
    source = write_dataset(tmp_path / "project/day", train=2, val=1)
    train_run(tmp_path / "project/run", source)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert get_conditions(moved / "run", None) == []
    expected = ["2 of 3 are training images (--src)"]
    assert get_conditions(moved / "run", f"{moved / 'day'}:all") == expected
