"""Measuring the time and the peak memory of a function call."""

import ctypes
import itertools
import os
import re
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

PR_SET_THP_DISABLE = 41
USE_LARGE_INPUTS = torch.cuda.is_available() or bool(os.environ.get("DAOD_BENCHMARK_LARGE"))
PRECISION = os.environ.get("DAOD_BENCHMARK_PRECISION", "auto")


def read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_bytes(function, device):
    """Return the peak memory that one call allocates, including its result.

    On a CPU this is the resident set, so it counts the scratch memory that torch does not track.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or a small allocation may count as a huge page
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = read_status_bytes("VmRSS")
    result = function()
    peak = read_status_bytes("VmHWM")
    del result
    libc.prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)
    return max(peak - before, 0)


def measure_peak_tensor_bytes(function, device):
    """Return the peak bytes of the tensors that one call allocates, which is deterministic."""
    if device.type == "cuda":
        return measure_peak_bytes(function, device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
