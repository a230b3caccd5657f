"""Prefetching in threads, which run in parallel because Pillow releases the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREADS = 16


def get_thread_count() -> int:
    """Return the number of CPUs in the affinity mask per local rank, clamped to 1..16."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(len(os.sched_getaffinity(0)) // local_world_size, 1), _MAX_THREADS)


THREAD_COUNT = get_thread_count()


def map_with_prefetch[In, Out](
    function: Callable[[In], Out],
    items: Iterable[In],
    prefetch_count: int,
    get_weight: Callable[[In], float] = lambda _: 1,
) -> Generator[Out, None, None]:
    """Like `map`, but compute up to `prefetch_count` results in advance in a thread pool.

    Args:
        get_weight: returns the number of results that an item counts as, such as a large image.
    """
    pool = ThreadPoolExecutor(THREAD_COUNT)
    pending: deque[tuple[Future[Out], float]] = deque()
    try:
        for item in items:
            pending.append((pool.submit(function, item), get_weight(item)))
            while sum(weight for _, weight in pending) > prefetch_count:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
