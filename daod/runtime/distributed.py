"""Distributed training under torchrun, with the same results as a single process.

Each rank has an equal shard of every domain's images. Without torchrun there is one rank, and
no function here communicates.
"""

import atexit
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from daod.utils.errors import UserError

_POLL_SECONDS = 0.01

_are_collectives_enabled = ContextVar("are_collectives_enabled", default=False)
_local_batch_size = ContextVar("local_batch_size", default=0)  # per domain; 0 outside a step


def get_launched_world_size() -> int:
    """Return the number of processes that torchrun started."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def get_world_size() -> int:
    return dist.get_world_size() if _are_collectives_enabled.get() else 1


def get_rank() -> int:
    return dist.get_rank() if _are_collectives_enabled.get() else 0


@contextmanager
def _set_variable(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def negotiate_store_prefix(store: dist.Store, process_rank: int, world_size: int) -> str:
    """Return a key prefix that all ranks of this launch share, and no earlier launch has used.

    Each node has its own TORCHELASTIC_RESTART_COUNT, so that cannot serve. Rank 0 takes the prefix
    from a counter, and writes it under the unique request number of each other rank, which
    therefore never reads the value of an earlier launch.

    Args:
        store: the rendezvous store, which may hold the keys of earlier launches.
        process_rank: this process's rank.
        world_size: the number of ranks in this launch.
    """
    if process_rank != 0:
        request = store.add("daod/request_count", 1)
        prefix = store.get(f"daod/reply/{request}").decode()
        store.add(f"{prefix}/joined_count", 1)
        return prefix
    prefix = f"daod/launch/{store.add('daod/launch_count', 1)}"
    timeout = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    reply_count = 0
    while (joined_count := store.add(f"{prefix}/joined_count", 0)) < world_size - 1:
        if time.monotonic() > deadline:
            raise UserError(
                f"Only {joined_count + 1} of {world_size} ranks joined within {timeout}. "
                "Check the logs of the other nodes."
            )
        request_count = store.add("daod/request_count", 0)
        for request in range(reply_count + 1, request_count + 1):
            store.set(f"daod/reply/{request}", prefix)
        reply_count = request_count
        time.sleep(_POLL_SECONDS)
    return prefix


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the process group if torchrun started several ranks, and enable collectives."""
    if get_launched_world_size() > 1 and not dist.is_initialized():
        if not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise UserError("WORLD_SIZE is set, but not by torchrun. Unset it, or use torchrun.")
        store, rank, world_size = next(dist.rendezvous("env://"))
        # torchrun keeps its store when it restarts the ranks, with their old addresses in it.
        store = dist.PrefixStore(negotiate_store_prefix(store, rank, world_size), store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    with _set_variable(_are_collectives_enabled, get_launched_world_size() > 1):
        yield


def disable_collectives() -> AbstractContextManager[None]:
    """Return a context in which this process behaves as the only rank."""
    return _set_variable(_are_collectives_enabled, False)


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's `value`."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and broadcast its result or its `UserError` to all ranks."""
    if get_world_size() == 1:
        return function()
    result: Any = None
    if get_rank() == 0:
        try:
            result = function()
        except UserError as error:
            result = error
    result = all_gather_object(result)[0]
    if isinstance(result, UserError):
        raise result
    return result


def map_across_ranks[T](function: Callable[[Any], list[T]], items: Sequence[Any]) -> list[T]:
    """Call `function` on each rank's shard of `items`, and gather its per-item results in order."""
    shards = all_gather_object(function(items[get_rank() :: get_world_size()]))
    return [shards[index % len(shards)][index // len(shards)] for index in range(len(items))]


def all_reduce_max(*numbers: int) -> list[int]:
    """Return each number's maximum over the ranks, without a GPU synchronization."""
    if get_world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.int64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def all_reduce_mean(values: Tensor) -> Tensor:
    """Return the mean of `values` over the ranks. With several ranks it is detached."""
    if get_world_size() == 1:
        return values
    values = values.detach().float() / get_world_size()
    dist.all_reduce(values)
    return values


def use_local_batch_size(local_batch_size: int) -> AbstractContextManager[None]:
    """Return the context of a step in which this rank has `local_batch_size` images per domain."""
    return _set_variable(_local_batch_size, local_batch_size)


def _is_distributed_step() -> bool:
    return (
        not torch.compiler.is_compiling() and _local_batch_size.get() > 0 and get_world_size() > 1
    )


def compute_loss_normalizer(count: Tensor) -> Tensor:
    """Return the divisor of a sum of `count` terms that makes the ranks' mean the global mean."""
    if not _is_distributed_step():
        return count.clamp(min=1)
    return all_reduce_mean(count).clamp(min=1 / get_world_size())


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, normalized over all ranks."""
    return torch.where(mask, values, 0).sum() / compute_loss_normalizer(mask.sum())


def sample_uniform(shape: Sequence[int], device: torch.device) -> Tensor:
    """Like `torch.rand` with one row per image, but independent of the world size."""
    if not _is_distributed_step():
        return torch.rand(shape, device=device)
    local_batch_size = _local_batch_size.get()
    domain_count = shape[0] // local_batch_size
    global_shape = domain_count, get_world_size(), local_batch_size, *shape[1:]
    global_values = torch.rand(global_shape, device=device)
    return global_values[:, get_rank()].flatten(0, 1)


def apply_dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    """Like `F.dropout`, with the mask from `sample_uniform`."""
    if not training or not probability:
        return x
    return x * (sample_uniform(x.shape, x.device) >= probability) / max(1 - probability, 1e-6)
