"""The `compare` and `add_note` fixtures, and the table of results against reference code."""

import statistics

import pytest
import torch

from benchmarks.measure import measure_peak_bytes, measure_seconds

# The time to spend on each callable, and the limits on its number of calls.
DEFAULT_BUDGET_SECONDS, HEADLINE_BUDGET_SECONDS = 0.25, 2.5
MIN_ROUNDS, MAX_ROUNDS = 3, 300
SLOW_CALL_SECONDS, SLOW_CALL_ROUNDS = 1.5, 2

_RESULTS_KEY = pytest.StashKey[list]()
_NOTES_KEY = pytest.StashKey[list]()


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: a whole step or command in docs/benchmarks.md")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def add_note(request):
    """`add_note(text)` prints a line about this case below the table."""
    lines = request.config.stash.setdefault(_NOTES_KEY, [])
    return lambda text: lines.append(f"{request.node.name.removeprefix('test_')}: {text}")


@pytest.fixture
def compare(benchmark, device, request):
    """`compare(function, name=reference, ...)` measures each callable's time and peak memory.

    `traffic` is the minimum number of bytes that the op must move, to report a bandwidth. Returns
    the measurements. With --benchmark-disable, each callable runs once and none is measured.
    """
    is_headline = request.node.get_closest_marker("headline")
    budget_seconds = HEADLINE_BUDGET_SECONDS if is_headline else DEFAULT_BUDGET_SECONDS

    def warm_up(function):
        """Return a synchronous version of `function`, its number of rounds and its peak bytes."""

        def call_synchronously():
            result = function()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return result

        call_synchronously()
        peaks = []
        seconds = measure_seconds(
            lambda: peaks.append(measure_peak_bytes(call_synchronously, device))
        )
        if seconds > SLOW_CALL_SECONDS:
            return call_synchronously, SLOW_CALL_ROUNDS, peaks[0]
        rounds = int(budget_seconds / measure_seconds(call_synchronously))
        return call_synchronously, min(max(rounds, MIN_ROUNDS), MAX_ROUNDS), peaks[0]

    def compare_functions(function, *, traffic=None, **references):
        if benchmark.disabled:
            benchmark(function)
            for reference in references.values():
                reference()
            pytest.skip("timing is disabled")
        call, rounds, peak_bytes = warm_up(function)
        benchmark.pedantic(call, rounds=rounds)
        result = benchmark.extra_info
        result.update(seconds=benchmark.stats["median"], peak_bytes=peak_bytes, references={})
        if traffic is not None:
            result["bytes_per_second"] = traffic / result["seconds"]
        for name, reference in references.items():
            call, rounds, peak_bytes = warm_up(reference)
            seconds = statistics.median(measure_seconds(call) for _ in range(rounds))
            result["references"][name] = {"seconds": seconds, "peak_bytes": peak_bytes}
        request.config.stash.setdefault(_RESULTS_KEY, []).append((request.node.name, result))
        return result

    return compare_functions


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(torch=torch.__version__, torch_threads=torch.get_num_threads())
    if torch.cuda.is_available():
        machine_info["gpu"] = torch.cuda.get_device_name()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash.get(_RESULTS_KEY, []):
        _print_table(terminalreporter, results)
    for line in config.stash.get(_NOTES_KEY, []):
        terminalreporter.line(line)


def _print_table(terminalreporter, results):
    width = max(len(case) for case, _ in results)
    terminalreporter.section("daod and reference implementations: median time and peak memory")
    terminalreporter.line(
        f"{'case':{width}} {'reference':>11} {'daod ms':>9} {'ref. ms':>9} {'ratio':>7} "
        f"{'daod MB':>8} {'ref. MB':>8} {'GB/s':>6}"
    )
    for case, result in results:
        bytes_per_second = result.get("bytes_per_second")
        bandwidth = "" if bytes_per_second is None else f"{bytes_per_second / 1e9:6.1f}"
        for name, reference in result["references"].items():
            speedup = reference["seconds"] / result["seconds"]
            terminalreporter.line(
                f"{case.removeprefix('test_'):{width}} {name:>11} {1e3 * result['seconds']:9.3f} "
                f"{1e3 * reference['seconds']:9.3f} {speedup:6.2f}x "
                f"{result['peak_bytes'] / 1e6:8.1f} {reference['peak_bytes'] / 1e6:8.1f} "
                f"{bandwidth}"
            )
