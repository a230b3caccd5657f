"""Loader threads and the rendezvous store under several ranks, without starting any."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from daod import UserError
from daod.runtime.distributed import negotiate_store_prefix
from daod.utils.prefetch import get_thread_count


@pytest.mark.parametrize(
    ("allowed_cpu_count", "local_rank_count", "expected"),
    [(4, 1, 4), (64, 8, 8), (2, 8, 1), (128, 1, 16)],
)
def test_thread_count_divides_allowed_cpus_among_ranks(
    monkeypatch, allowed_cpu_count, local_rank_count, expected
):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed_cpu_count)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_rank_count))
    assert get_thread_count() == expected


def launch_ranks(store, world_size, generator):
    """Return each rank's prefix, with the ranks arriving in a random order."""
    delays = [generator.uniform(0, 0.03) for _ in range(world_size)]

    def run_rank(rank):
        time.sleep(delays[rank])
        return negotiate_store_prefix(store, rank, world_size)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run_rank, range(world_size)))


def test_store_prefix_is_shared_and_unique_per_launch():
    store, generator, used_prefixes = dist.HashStore(), random.Random(0), set()
    store.set_timeout(timedelta(seconds=30))
    for _ in range(8):
        (prefix,) = set(launch_ranks(store, generator.randint(2, 5), generator))
        assert prefix not in used_prefixes
        used_prefixes.add(prefix)


def test_store_prefix_ignores_incomplete_earlier_launch():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=0.05))
    with pytest.raises(UserError, match="Only 1 of 2 ranks"):
        negotiate_store_prefix(store, 0, 2)
    with pytest.raises(RuntimeError):  # rank 1 does not accept the prefix of that launch
        negotiate_store_prefix(store, 1, 2)
    store.set_timeout(timedelta(seconds=30))
    assert len(set(launch_ranks(store, 3, random.Random(0)))) == 1
