"""An on-disk cache of per-file results, invalidated when a file changes."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from daod.data.files import get_file_name, get_parent_directory
from daod.utils.errors import UserError
from daod.utils.file_io import write_atomically
from daod.utils.prefetch import THREAD_COUNT


def get_cache_directory() -> Path:
    return Path(os.environ.get("DAOD_CACHE") or platformdirs.user_cache_path("daod"))


def map_with_cache[T](
    function: Callable[[str], T],
    paths: Sequence[str],
    *,
    name: str,
    result_type: Any,
    threaded: bool = False,
) -> list[T | UserError]:
    """Apply `function` to each file, reusing cached results. Errors are not cached.

    Args:
        name: the cache name. Increment its version suffix when `function` changes.
        result_type: the return type of `function`, used to validate cache entries.
        threaded: whether to use a thread pool; set it if `function` releases the GIL.

    Returns:
        For each path, the result or the `UserError` that `function` raised.
    """

    def call_function(path: str) -> T | UserError:
        try:
            return function(path)
        except UserError as error:
            return error

    decoder = msgspec.msgpack.Decoder(dict[bytes, tuple[tuple[int, int, int], result_type]])
    indices_by_directory: dict[str, list[int]] = {}
    for index, path in enumerate(paths):
        indices_by_directory.setdefault(get_parent_directory(path), []).append(index)

    results: list[Any] = [None] * len(paths)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for directory, indices in indices_by_directory.items():
            digest = hashlib.sha256(os.fsencode(directory)).hexdigest()[:32]
            cache_file = get_cache_directory() / name / digest
            entries = {}
            with suppress(OSError, msgspec.DecodeError):
                entries = decoder.decode(cache_file.read_bytes())
            stale = []
            for index in indices:
                key, signature = (
                    os.fsencode(get_file_name(paths[index])),
                    _get_file_signature(paths[index]),
                )
                entry = entries.get(key)
                if entry and entry[0] == signature:
                    results[index] = entry[1]
                else:
                    stale.append((index, key, signature))
            stale_paths = [paths[index] for index, _, _ in stale]
            new_results = (
                pool.map(call_function, stale_paths)
                if threaded
                else map(call_function, stale_paths)
            )
            for (index, key, signature), value in zip(stale, new_results, strict=True):
                results[index] = value
                if signature and not isinstance(value, UserError):
                    entries[key] = (signature, value)
            if stale:
                _write_cache_file(cache_file, msgspec.msgpack.encode(entries))
    return results


def _get_file_signature(path: str) -> tuple[int, int, int] | None:
    """Return (size, mtime, ctime). `cp -p` and `unzip` preserve mtime, but not ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _write_cache_file(cache_file: Path, data: bytes) -> None:
    """Write atomically, as other ranks may be reading. An unwritable cache is not an error."""
    with suppress(UserError), write_atomically(cache_file, concurrent=True) as temporary_path:
        temporary_path.write_bytes(data)
