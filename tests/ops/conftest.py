"""Fixtures that select the backend under test.

A test that takes `kernel_device` runs on every backend: each CPU instruction set, a GPU if there is
one, and the emulator. tests/emulator runs it in a subprocess in which DAOD_TEST_LIBRARY names a
library that replaces the CPU kernels. A test that takes `device` runs once per real device.
"""

import os
import warnings

import pytest
import torch

from daod.ops._library import native

LIBRARY = os.environ.get("DAOD_TEST_LIBRARY")
GPUS = ["cuda"] if torch.cuda.is_available() else []
BACKENDS = ["library"] if LIBRARY else [*native.supported_instruction_sets(), *GPUS]
CPU_BACKENDS = [
    name for name in BACKENDS if name != "cuda" and (not LIBRARY or "cpu_wide" in LIBRARY)
]

if LIBRARY:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are replaced
        torch.ops.load_library(LIBRARY)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def _activate_backend(request):
    original = native.instruction_set()
    if request.param not in ("cuda", "library"):
        native.set_instruction_set(request.param)
    yield torch.device("cuda" if request.param == "cuda" else "cpu")
    native.set_instruction_set(original)


def _make_backend_params(names):
    return [pytest.param(name, marks=pytest.mark.kernels) for name in names]


@pytest.fixture(params=_make_backend_params(BACKENDS))
def kernel_device(request):
    """Activates each backend in turn, and returns its device."""
    yield from _activate_backend(request)


@pytest.fixture(params=_make_backend_params(CPU_BACKENDS) or ["library"])
def cpu_backend(request):
    """Activates each CPU backend in turn, for ops that have no CUDA kernel."""
    yield from _activate_backend(request)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def run_at_thread_counts():
    """Returns a function that calls its argument with 1, 2 and 5 threads and lists the results."""
    original = torch.get_num_threads()

    def run(function):
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(function())
        return results

    yield run
    torch.set_num_threads(original)
