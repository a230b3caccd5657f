import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from daod_cli import main

import daod
from daod.data.formats.writers import WRITERS, Writer
from daod.detector.serialization import save_detector
from daod.inference import predictor
from daod.inference.output.journal import Journal
from tests.inference.output.support import read_results, run_predict, write_noise_image

BLOCKING_PROCESS = """
import sys, daod
from daod.inference.output.journal import Journal

def append(self, entry, append=Journal.append):
    append(self, entry)
    if len(list(self.read_entries())) == 11:
        print("blocked", flush=True)
        sys.stdin.read()

Journal.append = append
daod.predict("model.safetensors", "photos", out="out", threshold=0, max_detections=3, device="cpu")
"""


@pytest.fixture(autouse=True)
def _write_images():
    for index in range(13):
        write_noise_image(f"photos/{index:02d}.png", (60, 40) if index < 11 else (40, 60))
    write_noise_image("photos/deep/a.bmp")
    Path("photos/01.png").write_text("corrupt")


@contextmanager
def interrupt_at(owner, method_name, call_index):
    original, calls = getattr(owner, method_name), itertools.count()

    def call_or_interrupt(*arguments):
        if next(calls) == call_index:
            raise KeyboardInterrupt
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method_name, call_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, predict_resized = [], predictor.predict_resized

    def record_size(detector, images, *arguments):
        sizes.append(len(images))
        return predict_resized(detector, images, *arguments)

    monkeypatch.setattr(predictor, "predict_resized", record_size)
    return sizes


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize(
    "interruption", [(Journal, "append", 0), (Journal, "append", 12), (Writer, "add_image", 5)]
)
def test_resumed_result_equals_uninterrupted_result(format_name, interruption):
    expected = run_predict(out="expected", format=format_name)
    with interrupt_at(*interruption):
        run_predict(format=format_name)
    assert list(read_results("out")) == ["INCOMPLETE.txt"]
    assert run_predict(format=format_name, resume=True) == expected
    assert read_results("out") == read_results("expected")


@pytest.mark.parametrize("move_index", range(2, 8))
def test_interrupted_publication_shows_labels_only_with_all_their_images(move_index):
    run_predict(out="photos/expected", format="yolo")
    expected = read_results("photos/expected")
    with interrupt_at(Path, "replace", move_index):
        run_predict(out="photos/out", format="yolo")
    published = read_results("photos/out")
    assert published.pop("INCOMPLETE.txt")
    assert "data.yaml" not in published
    if Path("photos/out/labels").exists():
        assert expected.keys() - published.keys() == {"data.yaml"}
    run_predict(out="photos/out", format="yolo", resume=True)
    assert read_results("photos/out") == expected


def test_resume_repeats_only_the_last_batch(batch_sizes):
    run_predict(out="expected")
    assert batch_sizes == [1, 8, 1, 2, 1]
    with interrupt_at(Journal, "append", 12):
        run_predict()
    with Path("out/.predict/pending/journal.jsonl").open("a") as journal:
        journal.write('{"file_stamp": [1')
    batch_sizes.clear()
    run_predict(resume=True)
    assert batch_sizes == [2, 1]
    assert read_results("out") == read_results("expected")


def test_predict_locks_out_second_process_and_resumes_after_kill():
    command = [sys.executable, "-c", BLOCKING_PROCESS]
    root = str(Path(daod.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            for options in ({}, {"resume": True}, {"format": "voc"}):
                with pytest.raises(daod.UserError, match="Another `daod predict`"):
                    run_predict(**options)
        finally:
            process.kill()
    assert list(read_results("out")) == ["INCOMPLETE.txt"]
    with pytest.raises(daod.UserError, match="Add --resume"):
        run_predict()
    assert run_predict(resume=True) == run_predict(out="expected")
    assert read_results("out") == read_results("expected")


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_rejects_other_settings_and_keeps_progress(model, is_finished):
    detector = daod.load(model)
    detector.roi.logits.bias.data[0] += 1e-3
    save_detector(detector, Path("other.safetensors"))
    with interrupt_at(Journal, "append", 12):
        run_predict()
    if is_finished:
        run_predict(resume=True)
    for options, message in [
        ({"run": "other.safetensors"}, "the model differs"),
        ({"images": "photos/deep"}, "the list of images differs"),
        ({"threshold": 0.25}, "--threshold was 0.0 and is now 0.25"),
        ({"max_detections": None}, "--max-detections was 3"),
        ({"format": "voc"}, "--format was coco"),
        ({"pictures": False}, "--pictures was True"),
        ({"precision": "bf16"}, "--precision was fp32"),
    ]:
        with pytest.raises(daod.UserError, match=message):
            run_predict(resume=True, **options)
    assert run_predict(resume=True) == run_predict(out="expected")


def test_resume_predicts_again_on_changed_images():
    with interrupt_at(Journal, "append", 12):
        run_predict()
    write_noise_image("photos/01.png")
    Path("photos/03.png").write_text("corrupt")
    assert run_predict(resume=True) == run_predict(out="expected")
    assert read_results("out") == read_results("expected")


def test_resume_of_finished_prediction_runs_no_inference(batch_sizes):
    expected = run_predict(resume=True)
    batch_sizes.clear()
    assert run_predict(resume=True) == expected
    assert batch_sizes == []
    write_noise_image("photos/01.png")
    with pytest.raises(daod.UserError, match="images have changed"):
        run_predict(resume=True)


def test_output_directory_is_reusable_after_results_are_removed():
    run_predict(format="yolo")
    for name in os.listdir("out"):  # noqa: PTH208
        if not name.startswith("."):
            shutil.rmtree(f"out/{name}") if "." not in name else Path("out", name).unlink()
    assert run_predict(format="yolo", max_detections=1).boxes == 13


def test_predict_command_records_limits_in_coco_file(model):
    line = f"predict {model} photos --out out --threshold 0.125 --max-detections 2 --resume"
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert "26 boxes in 13 images, 1 skipped" in result.stdout
    info = json.loads(Path("out/annotations.json").read_text())["info"]
    assert (info["score_threshold"], info["max_detections"]) == (0.125, 2)
