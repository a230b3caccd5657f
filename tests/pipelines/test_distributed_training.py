"""Two gloo ranks under torchrun, on loopback, against one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import daod
from daod import UserError
from tests.detector.transformers_support import save_random_model
from tests.pipelines import rank_worker
from tests.pipelines.test_runs import call_before_steps, raise_test_error
from tests.support import train_tiny_run


@pytest.fixture(scope="module")
def distributed_output(data_root, trained_run, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    shutil.copytree(trained_run, output_directory / "trained")
    save_random_model("two_stage", output_directory / "model")
    with pytest.MonkeyPatch.context() as patch:
        call_before_steps(patch, [3], raise_test_error)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(
                data_root,
                output_directory / "started-with-one-rank",
                **rank_worker.RESTART_SETTINGS,
            )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += [
        "--local-addr=127.0.0.1",
        "-m",
        "tests.pipelines.rank_worker",
        data_root,
        output_directory,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2], env=environment)
    return output_directory


@pytest.fixture(scope="module")
def single_process_gradients(data_root, distributed_output, tmp_path_factory):
    """Reuses the ranks' translated images, as their pixels depend on the thread count."""
    output_directory, (shifts,) = (
        tmp_path_factory.mktemp("single"),
        distributed_output.glob("shifts-*"),
    )
    shutil.copytree(shifts, output_directory / shifts.name)
    save_random_model("two_stage", output_directory / "model")
    return rank_worker.compute_gradients(data_root, output_directory)


@pytest.mark.parametrize("case", rank_worker.CASES)
def test_distributed_gradients_match_single_process(
    distributed_output, single_process_gradients, case
):
    actual = torch.load(distributed_output / "gradients.pt")[case]
    # The gradient of a bias before a norm or a softmax is only rounding error.
    tolerance = 1e-6 if case == "transformers" else 1e-8
    for name, expected in single_process_gradients[case].items():
        assert (actual[name] - expected).norm() <= 2e-3 * expected.norm() + tolerance, name


def test_distributed_ap_matches_single_process(distributed_output, trained_run):
    expected = daod.evaluate(trained_run, "cityscapes:train", quiet=True)
    actual = json.loads((distributed_output / "scores.json").read_text())
    assert expected.ap50 > 10
    assert (actual["ap50"], actual["protocol"]) == (pytest.approx(expected.ap50), expected.protocol)


@pytest.mark.parametrize("run", ["restarted", "started-with-one-rank"])
def test_resume_is_exact_after_killed_rank_or_world_size_change(
    distributed_output, data_root, tmp_path, run
):
    expected = daod.load(
        train_tiny_run(data_root, tmp_path, **rank_worker.RESTART_SETTINGS)
    ).state_dict()
    torch.testing.assert_close(
        daod.load(distributed_output / run).state_dict(), expected, atol=2e-5, rtol=0
    )


def test_train_rejects_batch_not_divisible_by_world_size(data_root, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="--batch 3 is not divisible"):
        train_tiny_run(data_root, tmp_path, batch=3)
