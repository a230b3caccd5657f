"""Runs tests/ops against the CUDA kernels' source, compiled for the CPU.

Each test runs pytest in a subprocess, with a sanitizer preloaded and the CPU kernels replaced by a
library from CMakeLists.txt. The libraries are built in the package's build directory, to reuse its
object files.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = ROOT / "build" / "native"
LIBRARY_DIRECTORY = BUILD_DIRECTORY / "tests" / "emulator"
SANITIZER_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    # New allocations are filled with 0xff (NaN or -1), so an unwritten output fails its test.
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:protect_shadow_gap=0"
    ":malloc_fill_byte=255:max_malloc_fill_size=1000000:malloc_context_size=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:detect_deadlocks=0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "",
}


class Mutant(NamedTuple):
    sanitizer: str
    file: str
    old: str
    new: str
    test_id: str
    expected_report: str


MUTANTS = {
    "barrier_removed": Mutant(
        "thread",
        "nms.cu",
        "  __syncthreads();\n  return bits;",
        "  return bits;",
        "test_nms.py::test_segmented_nms_spans_multiple_chunks",
        "ThreadSanitizer: data race",
    ),
    "index_shifted": Mutant(
        "address",
        "match_boxes.cu",
        "minimum(index, args.box_count - 1)",
        "minimum(index, args.box_count)",
        "test_match.py::test_match_boxes_low_quality_keeps_ties_and_requires_overlap",
        "AddressSanitizer: heap-buffer-overflow",
    ),
}


def run_command(*command, **variables):
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        timeout=1200,
    )


def get_command_output(*command):
    result = run_command(*command)
    assert result.returncode == 0, result.stdout
    return result.stdout.strip()


def run_op_tests(library, sanitizer, test_id=""):
    names = (
        SANITIZER_RUNTIMES[sanitizer],
        "libstdc++.so",
    )  # libstdc++ must be preloaded to be intercepted
    paths = (
        get_command_output(os.environ.get("CXX", "c++"), f"-print-file-name={name}")
        for name in names
    )
    variables = {
        "DAOD_TEST_LIBRARY": str(LIBRARY_DIRECTORY / f"lib{library}.so"),
        "LD_PRELOAD": " ".join(paths),
    }
    options = "-xq", "-m", "kernels", "--capture=no", "-p", "no:cacheprovider"
    return run_command(
        sys.executable, "-m", "pytest", f"tests/ops/{test_id}", *options, **variables
    )


@pytest.fixture(scope="module", autouse=True)
def _build_libraries():
    shutil.rmtree(LIBRARY_DIRECTORY / "mutants", ignore_errors=True)
    for name, mutant in MUTANTS.items():
        source = (ROOT / "csrc" / "cuda" / mutant.file).read_text()
        assert source.count(mutant.old) == 1
        path = LIBRARY_DIRECTORY / "mutants" / name / mutant.sanitizer / mutant.file
        path.parent.mkdir(parents=True)
        path.write_text(source.replace(mutant.old, mutant.new))
    get_command_output(
        "cmake", "-GNinja", "-B", BUILD_DIRECTORY, f"-DPython_EXECUTABLE={sys.executable}"
    )
    targets = "cuda_address", "cuda_thread", "cpu_wide", *MUTANTS
    get_command_output("cmake", "--build", BUILD_DIRECTORY, "--target", *targets)


@pytest.mark.parametrize(
    ("library", "sanitizer"),
    [("cuda_address", "address"), ("cuda_thread", "thread"), ("cpu_wide", "address")],
)
def test_op_tests_pass_under_sanitizer(library, sanitizer):
    result = run_op_tests(library, sanitizer)
    assert result.returncode == 0, result.stdout
    assert re.search(r"\d+ passed", result.stdout), result.stdout


@pytest.mark.parametrize("name", MUTANTS)
def test_sanitizer_detects_mutant(name):
    mutant = MUTANTS[name]
    result = run_op_tests(name, mutant.sanitizer, mutant.test_id)
    assert result.returncode != 0
    assert mutant.expected_report in result.stdout, result.stdout
