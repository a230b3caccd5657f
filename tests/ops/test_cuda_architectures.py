"""Tests the build's selection of CUDA architectures, with a fake nvcc and nvidia-smi."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MODULE = Path(__file__).resolve().parents[2] / "csrc" / "cuda" / "architectures.cmake"
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
CUDA_12_4 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
CUDA_12_8 = [*CUDA_12_4, 100, 101, 120]
CUDA_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121]  # in the order that nvcc prints
DEFAULT_ARCHITECTURES = "75-real 80-real 90-real 100-real 100-virtual 120-real 120-virtual"


def write_program(path, lines, exit_status=0):
    commands = "".join(f"echo '{line}'\n" for line in lines)
    path.write_text(f"#!/bin/sh\n{commands}exit {exit_status}\n")
    path.chmod(0o755)


@pytest.fixture
def run_cmake(tmp_path):
    """Runs `choose_cuda_architectures`, and prints its result on the last line of stdout."""
    script = tmp_path / "script.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        f'include("{MODULE}")\n'
        "choose_cuda_architectures(architectures nvcc)\n"
        'list(JOIN architectures " " architectures)\n'
        'message(STATUS "${architectures}")\n'
    )

    def run(supported, *, gpus=None, exit_status=0, arch_list=""):
        write_program(tmp_path / "nvcc", [f"sm_{number}" for number in supported])
        if gpus is not None:
            write_program(tmp_path / "nvidia-smi", gpus, exit_status)
        environment = {"PATH": str(tmp_path), "TORCH_CUDA_ARCH_LIST": arch_list}
        command = [CMAKE, "-P", script]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


def get_architectures(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1].removeprefix("-- ")


@pytest.mark.parametrize(
    ("supported", "gpus", "expected"),
    [
        (CUDA_13_0, None, DEFAULT_ARCHITECTURES),
        (CUDA_12_8, None, DEFAULT_ARCHITECTURES),
        (CUDA_12_4, None, "75-real 80-real 90-real 90-virtual"),
        (CUDA_13_0, ["9.0", "8.6", "9.0"], "90-real 86-real"),
        (CUDA_13_0, ["[N/A]", "8.0"], "80-real"),
        (CUDA_12_4, ["12.0"], "90-virtual"),
        (CUDA_12_8, ["10.3"], "100-virtual"),
        (CUDA_13_0, ["10.7"], "103-virtual"),
        (CUDA_13_0, ["13.0", "8.0"], "121-virtual 80-real"),
        (CUDA_13_0, ["7.0", "8.0"], "80-real"),
    ],
)
def test_architectures_cover_local_gpus(run_cmake, supported, gpus, expected):
    assert get_architectures(run_cmake(supported, gpus=gpus)) == expected


def test_unsupported_gpu_warns_and_uses_defaults(run_cmake):
    result = run_cmake(CUDA_13_0, gpus=["6.1"])
    assert get_architectures(result) == DEFAULT_ARCHITECTURES
    assert "no longer supports sm_61" in result.stderr


def test_nvidia_smi_failure_uses_defaults(run_cmake):
    assert (
        get_architectures(run_cmake(CUDA_13_0, gpus=["8.0"], exit_status=9))
        == DEFAULT_ARCHITECTURES
    )


@pytest.mark.parametrize(
    ("supported", "arch_list", "expected"),
    [
        (CUDA_13_0, "8.0;9.0a 12.0+PTX", "80-real 90a-real 120-real 120-virtual"),
        (CUDA_13_0, "5.2 7.0 7.5", "75-real"),
        (CUDA_12_4, "9.0 10.0a 12.0+PTX", "90-real 90-virtual"),
    ],
)
def test_arch_list_overrides_local_gpus(run_cmake, supported, arch_list, expected):
    assert get_architectures(run_cmake(supported, gpus=["8.6"], arch_list=arch_list)) == expected


def test_arch_list_rejects_malformed_entry(run_cmake):
    result = run_cmake(CUDA_13_0, arch_list="sm_90")
    assert result.returncode != 0
    assert "TORCH_CUDA_ARCH_LIST contains the invalid entry 'sm_90'" in result.stderr
