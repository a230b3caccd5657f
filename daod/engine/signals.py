"""Deferring SIGINT and SIGTERM, so that a training step or a save is never interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from daod.runtime import distributed


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received, and stop all ranks for them after the block.

    A second SIGINT stops the process at once.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise_for_signal(signal_number)
        received.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    [stop_signal] = distributed.all_reduce_max(max(received, default=0))
    if stop_signal:
        raise_for_signal(stop_signal)


def raise_for_signal(signal_number: int) -> None:
    """Raise the exception that ends the process as the signal would have."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
