"""Tests library loading, instruction set selection and `daod doctor`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from daod_cli import main

import daod
from daod import ops
from daod.ops import _library, diagnosis
from daod.ops._library import native


def test_kernels_match_references(kernel_device):
    errors = {
        name: diagnosis._compare_with_reference(probe, kernel_device)
        for name, probe in diagnosis.PROBES.items()
    }
    assert errors == dict.fromkeys(diagnosis.PROBES)


def test_doctor_reports_build_and_passes():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
    for expected_text in (
        torch.__version__,
        native.instruction_set(),
        native.compiler,
        "cpu     NMS",
    ):
        assert expected_text in result.output


def test_doctor_reports_incorrect_kernel(monkeypatch):
    original_grad_fork = ops.grad_fork
    monkeypatch.setattr(
        ops, "grad_fork", lambda x, coefficient: original_grad_fork(x, -coefficient)
    )
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1
    failures = [line for line in result.output.splitlines() if "FAILED" in line]
    assert failures
    assert all("gradient reversal" in line for line in failures)


def test_cpu_isa_variable_selects_instruction_set(monkeypatch):
    original_set = native.instruction_set()
    monkeypatch.setenv("DAOD_CPU_ISA", "baseline")
    try:
        _library._apply_instruction_set_override()
        assert native.instruction_set() == "baseline"
    finally:
        native.set_instruction_set(original_set)

    monkeypatch.setenv("DAOD_CPU_ISA", "mmx")
    with pytest.raises(daod.UserError, match=r"DAOD_CPU_ISA is 'mmx'.*baseline"):
        _library._apply_instruction_set_override()


def test_require_device_rejects_unsupported_devices(monkeypatch):
    ops.require_device(torch.device("cpu"))
    with pytest.raises(daod.UserError, match="no kernels for 'mps'"):
        ops.require_device(torch.device("mps"))

    monkeypatch.setattr(_library, "cuda_error", None)
    with pytest.raises(daod.UserError, match="no device cuda:99"):
        ops.require_device(torch.device("cuda:99"))

    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(native, "cuda_version", "")
    monkeypatch.setattr(_library, "cuda_error", _library._load_cuda_kernels())
    with pytest.raises(daod.UserError, match=r"without its CUDA kernels.*nvcc of CUDA 12\.8"):
        ops.require_device(torch.device("cuda"))


def test_load_cuda_kernels_reports_load_error(monkeypatch, tmp_path):
    (tmp_path / "libdaod_cuda.so").write_text("truncated")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(native, "cuda_version", "12.8")
    monkeypatch.setattr(native, "__file__", str(tmp_path / "_C.so"))
    assert "file too short" in _library._load_cuda_kernels()


def test_doctor_prints_build_command_for_corrupt_extension(tmp_path):
    source = Path(daod.__file__).parent  # `python -m` imports the copy in its working directory
    shutil.copytree(source, tmp_path / "daod", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "daod" / Path(native.__file__).name).write_text("truncated")
    result = subprocess.run(
        [sys.executable, "-m", "daod_cli", "doctor"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2
    assert "file too short" in result.stderr
    assert "pip install --no-build-isolation -e ." in result.stderr
    assert "Traceback" not in result.stderr
