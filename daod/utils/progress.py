"""Console output: INFO log records on stdout, and warnings and progress on stderr."""

import datetime
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from daod.utils.text import escape_unprintable

PROGRESS_LINE_INTERVAL_SECONDS = 15
TO_STDERR = {"to_stderr": True}  # the `extra` of an INFO record that must stay out of stdout

ProgressCallback = Callable[[int, str], None]


class TaskProgress(NamedTuple):
    """The state of one `track_progress` block."""

    unit: str
    done: int
    elapsed_seconds: float
    remaining_seconds: float  # at the block's mean speed


TimeEstimator = Callable[[TaskProgress], float | None]

_time_estimator: ContextVar[TimeEstimator | None] = ContextVar("time_estimator", default=None)
_quiet = ContextVar("quiet", default=False)
_package_logger = logging.getLogger("daod")


class _ConsoleHandler(logging.Handler):
    """Prints INFO records, and leaves the others to the application's logging configuration."""

    def __init__(self, *, propagate: bool) -> None:
        super().__init__()
        self.propagate = propagate

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno != logging.INFO:
            # Without a handler, the root logger prints to stderr, which is only the last resort.
            is_only_handler = len(_package_logger.handlers) == 1
            if self.propagate and (logging.root.handlers or is_only_handler):
                logging.root.handle(record)
        elif not is_quiet():
            stream = sys.stderr if getattr(record, "to_stderr", False) else sys.stdout
            print(escape_unprintable(record.getMessage()), file=stream, flush=True)


def is_quiet() -> bool:
    """Return whether an enclosing `console_output` suppresses everything but warnings."""
    return _quiet.get()


@contextmanager
def console_output(*, quiet: bool) -> Iterator[None]:
    """Print the package's INFO records within the block. Each API function enters this once.

    INFO records and progress are suppressed if `quiet`, inside a quiet block, and on every torchrun
    rank but the first.
    """
    is_secondary_rank = os.getenv("WORLD_SIZE", "1") != "1" and os.getenv("RANK", "0") != "0"
    with _install_console_handler():
        token = _quiet.set(quiet or is_secondary_rank or is_quiet())
        try:
            yield
        finally:
            _quiet.reset(token)


@contextmanager
def _install_console_handler() -> Iterator[None]:
    if any(isinstance(handler, _ConsoleHandler) for handler in _package_logger.handlers):
        yield
        return
    level, handler = _package_logger.level, _ConsoleHandler(propagate=_package_logger.propagate)
    _package_logger.addHandler(handler)
    _package_logger.propagate = False
    if level == logging.NOTSET:  # a level that the application has set is kept
        _package_logger.setLevel(min(_package_logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.propagate = handler.propagate
        _package_logger.setLevel(level)


@contextmanager
def use_time_estimator(estimator: TimeEstimator) -> Iterator[None]:
    """Show the seconds that `estimator` returns in place of each progress bar's remaining time."""
    token = _time_estimator.set(estimator)
    try:
        yield
    finally:
        _time_estimator.reset(token)


@contextmanager
def track_progress(
    unit: str, total: int, *, done: int = 0, quiet: bool = False
) -> Iterator[ProgressCallback]:
    """Yield a callback that takes the count of `unit`s done and a line of detail."""
    if quiet or is_quiet():
        yield lambda done, detail: None
    elif sys.stderr.isatty():
        with _show_progress_bar(unit, total, done) as report_progress:
            yield report_progress
    else:
        yield _build_line_reporter(unit, total, done)


def _build_time_formatter(unit: str, total: int, initial_count: int) -> Callable[[int], str]:
    """Return a function from the count of `unit`s done to the text of the remaining time."""
    start, estimator = time.monotonic(), _time_estimator.get()

    def format_remaining_time(done: int) -> str:
        elapsed = time.monotonic() - start
        seconds, scope = elapsed / max(done - initial_count, 1) * max(total - done, 0), ""
        if estimator:
            estimate = estimator(TaskProgress(unit, done, elapsed, seconds))
            scope = " in this task" if estimate is None else " in total"
            seconds = seconds if estimate is None else estimate
        return f"{datetime.timedelta(seconds=round(seconds))} left{scope}"

    return format_remaining_time


def _build_line_reporter(unit: str, total: int, initial_count: int) -> ProgressCallback:
    format_remaining_time = _build_time_formatter(unit, total, initial_count)
    last_printed = time.monotonic()

    def report_progress(done: int, detail: str) -> None:
        nonlocal last_printed
        now, remaining = time.monotonic(), format_remaining_time(done)
        if now - last_printed >= PROGRESS_LINE_INTERVAL_SECONDS or done == total:
            last_printed = now
            line = f"{unit} {done}/{total}  {remaining}  {detail}"
            print(line.rstrip(), file=sys.stderr, flush=True)

    return report_progress


@contextmanager
def _show_progress_bar(unit: str, total: int, initial_count: int) -> Iterator[ProgressCallback]:
    from rich import progress as columns
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    bar = columns.Progress(
        unit,
        columns.MofNCompleteColumn(),
        columns.BarColumn(),
        columns.TimeElapsedColumn(),
        "elapsed",
        "{task.fields[remaining]}",
        console=console,
    )
    task = bar.add_task(unit, total=total, completed=initial_count, remaining="")
    format_remaining_time = _build_time_formatter(unit, total, initial_count)
    with Live(bar, console=console, redirect_stdout=False) as live:

        def report_progress(done: int, detail: str) -> None:
            bar.update(task, completed=done, remaining=format_remaining_time(done))
            live.update(Group(bar, Text(detail)) if detail else bar)

        yield report_progress
