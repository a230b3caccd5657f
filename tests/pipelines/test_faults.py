"""Runs under SIGKILL and other faults. DAOD_TEST_KILLS=20 gives the long version."""

import contextlib
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from daod import UserError
from daod.engine.trainer import Trainer
from tests.pipelines.test_runs import call_before_steps, read_metrics
from tests.support import TINY_SHIFT, have_same_weights, train_tiny_run

KILL_COUNT = int(os.environ.get("DAOD_TEST_KILLS", "2"))
ALDI = {"labeller": "average", "erase": True, "burn_in": 0.25, "baseline_steps": 0}
METHODS = {
    "source": {"method": "source", "preset": "paper"},
    "daf": {"method": "daf", "augment": "strong"},
    "divmatch": {"method": "divmatch", "shift": TINY_SHIFT | {"steps": 2 * KILL_COUNT}},
    "dt": {"method": "dt", "shift": TINY_SHIFT | {"steps": 2 * KILL_COUNT}},
    "diversify": {"method": "diversify", "model": "dinov2", "weights": "random", "size": 32},
    "teacher": {"method": "teacher", "classes": ["car"]},
    "aldi": {"method": "teacher", "adapt": ALDI},
}


def train_until_killed(data_root, output_directory, settings, seed, max_event_count):
    """Train until SIGKILL, at a random one of the next `max_event_count` steps or file writes."""
    torch.set_num_threads(1)
    rng, step, replace = random.Random(seed), Trainer.step, Path.replace
    remaining_event_count = rng.randrange(max_event_count) if max_event_count else -1

    def kill_process():
        os.kill(os.getpid(), signal.SIGKILL)

    def step_with_kill(*args):
        nonlocal remaining_event_count
        if seed % 2 and (remaining_event_count := remaining_event_count - 1) == -1:
            threading.Timer(rng.uniform(0, 0.02), kill_process).start()
        return step(*args)

    def replace_with_kill(temporary_path, path):
        nonlocal remaining_event_count
        if not seed % 2 and (remaining_event_count := remaining_event_count - 1) == -1:
            os.truncate(temporary_path, rng.randrange(temporary_path.stat().st_size + 1))
            kill_process()
        return replace(temporary_path, path)

    Trainer.step, Path.replace = step_with_kill, replace_with_kill
    train_tiny_run(data_root, output_directory, resume=True, **settings)


def run_in_subprocess(*args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["daod.api.train", "timm", "torch._dynamo", __name__])
    process = context.Process(target=train_until_killed, args=args)
    process.start()
    process.join(300)
    return process.exitcode


@pytest.mark.parametrize("method", METHODS)
def test_resume_is_bit_exact_after_repeated_sigkill(data_root, tmp_path, method):
    settings = METHODS[method] | {"steps": 6 * KILL_COUNT, "checkpoint_every": 2, "batch": 1}
    uninterrupted = tmp_path / "uninterrupted" / "run"
    interrupted = tmp_path / "interrupted" / "run"
    assert run_in_subprocess(data_root, uninterrupted, settings, 0, 0) == 0
    kill_count = seed = 0
    while kill_count < KILL_COUNT:  # a run that finishes first is checked, and a new one is started
        seed += 1
        exit_code = run_in_subprocess(data_root, interrupted, settings, seed, 8 + KILL_COUNT)
        if exit_code == 0:
            assert have_same_weights(interrupted, uninterrupted)
            interrupted = tmp_path / f"interrupted-{seed}" / "run"
        assert exit_code in (0, -signal.SIGKILL)
        kill_count += exit_code != 0
    assert run_in_subprocess(data_root, interrupted, settings, 0, 0) == 0
    assert have_same_weights(interrupted, uninterrupted)


@contextlib.contextmanager
def restore_file_size_limit():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda batch: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_resume_is_exact_after_partial_write(data_root, tmp_path, monkeypatch):
    settings = {"steps": 12, "checkpoint_every": 2, "resume": True}
    with restore_file_size_limit() as set_limit, monkeypatch.context() as patch:
        call_before_steps(patch, [3], set_limit)
        with pytest.raises(UserError, match="Free some space"):
            train_tiny_run(data_root, tmp_path / "run", **settings)
    assert [path.stem for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000000002"]
    run = train_tiny_run(data_root, tmp_path / "run", **settings)
    assert have_same_weights(run, train_tiny_run(data_root, tmp_path / "uninterrupted", **settings))

    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("roi_class")
    expected = [(line["step"], pytest.approx(line["roi_class"])) for line in read_metrics(run)]
    assert [(event.step, event.value) for event in events] == expected


def test_metrics_logger_reports_full_disk(data_root, tmp_path, monkeypatch):
    def link_metrics_to_full_device(batch):
        (tmp_path / "metrics.jsonl").unlink()
        (tmp_path / "metrics.jsonl").symlink_to("/dev/full")

    call_before_steps(monkeypatch, [2], link_metrics_to_full_device)
    with pytest.raises(UserError, match="No space left"):
        train_tiny_run(data_root, tmp_path, checkpoint_every=1)
    monkeypatch.undo()
    (tmp_path / "metrics.jsonl").unlink()
    assert read_metrics(train_tiny_run(data_root, tmp_path, resume=True))[-1]["step"] == 3


def test_offline_hub_error_suggests_weights_option(data_root, tmp_path):
    script = "import sys, tests.support as s; s.train_tiny_run(*sys.argv[1:], model='r18-fpn')"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-c", script, data_root, tmp_path / "run"]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "UserError: Could not download" in result.stderr
    assert "--weights FILE" in result.stderr


def test_resume_is_exact_after_loader_thread_error(data_root, tmp_path, monkeypatch):
    def inject_memory_error(batch):
        monkeypatch.setattr(
            "daod.dataloading.sampler.resize_crop_flip", lambda *_: bytearray(1 << 60)
        )

    settings = {"steps": 12, "checkpoint_every": 2, "resume": True}
    call_before_steps(monkeypatch, [3], inject_memory_error)
    with pytest.raises(UserError, match="Out of memory"):
        train_tiny_run(data_root, tmp_path / "run", **settings)
    monkeypatch.undo()
    run = train_tiny_run(data_root, tmp_path / "run", **settings)
    assert have_same_weights(run, train_tiny_run(data_root, tmp_path / "uninterrupted", **settings))
