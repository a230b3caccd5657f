"""The memory and disk tiers of `ImageCache`."""

import errno
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from daod.data import Dataset, Record
from daod.dataloading import image_cache
from daod.dataloading.image_cache import ImageCache

IMAGE_COUNT, SIZE = 6, (30, 20)
IMAGE_BYTES = 30 * 20 * 3


@pytest.fixture
def dataset(tmp_path):
    rng, records = np.random.default_rng(0), []
    for index in range(IMAGE_COUNT):
        path = tmp_path / f"{index}.png"
        Image.fromarray(rng.integers(256, size=(50, 70, 3), dtype=np.uint8)).save(path)
        empty_labels = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, np.uint8)
        records.append(Record(path, index, 70, 50, *empty_labels))
    return Dataset.from_records(records, ["a"])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Two images fit in memory, and the disk tier uses this directory."""
    directory = tmp_path / "cache"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(image_cache, "MEMORY_BYTES", 2 * IMAGE_BYTES)
    monkeypatch.setattr(image_cache, "MIN_FREE_DISK_BYTES", 0)
    monkeypatch.setattr(image_cache, "_caches", weakref.WeakSet())  # without other tests' caches
    return directory


def read_resized(dataset, index, size=SIZE):
    with Image.open(dataset[index].path) as image:
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def count_cache_misses(dataset, monkeypatch):
    """Return the number of images that a second pass decodes, and check the pixels of both."""
    cache, reads, read_image = ImageCache(dataset), [], image_cache.read_image
    monkeypatch.setattr(
        image_cache,
        "read_image",
        lambda *args, **kwargs: reads.append(args) or read_image(*args, **kwargs),
    )
    for index in [*range(IMAGE_COUNT)] * 2:
        actual = cache.get(index, SIZE)
        assert np.array_equal(actual, read_resized(dataset, index))
        assert not actual.flags.writeable
    return len(reads) - IMAGE_COUNT


def test_cache_decodes_each_image_once(dataset, monkeypatch):
    assert count_cache_misses(dataset, monkeypatch) == 0


@pytest.mark.parametrize(
    ("limit", "value", "miss_count"),
    [("DISK_BYTES", 3 * IMAGE_BYTES, 1), ("MIN_FREE_DISK_BYTES", 1 << 60, 4)],
)
def test_cache_respects_disk_limits(dataset, monkeypatch, limit, value, miss_count):
    monkeypatch.setattr(image_cache, limit, value)
    assert count_cache_misses(dataset, monkeypatch) == miss_count


@pytest.mark.parametrize("local_world_size", [1, 2])
def test_cache_limits_are_shared_by_datasets_and_ranks(dataset, monkeypatch, local_world_size):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_world_size))
    monkeypatch.setattr(image_cache, "DISK_BYTES", 6 * IMAGE_BYTES)
    caches = [ImageCache(dataset), ImageCache(dataset)]
    keys = list(itertools.product(range(IMAGE_COUNT), range(len(caches))))
    for index, cache_index in keys:
        caches[cache_index].get(index, SIZE)
    for record in dataset:
        record.path.unlink()
    cached_count = sum(
        caches[cache_index].get(index, SIZE) is not None for index, cache_index in keys
    )
    assert cached_count == (2 + 6) // local_world_size


def test_deleted_cache_frees_its_capacity(dataset, monkeypatch):
    monkeypatch.setattr(image_cache, "DISK_BYTES", (IMAGE_COUNT - 2) * IMAGE_BYTES)
    cache = ImageCache(dataset)
    for index in range(IMAGE_COUNT):
        cache.get(index, SIZE)
    del cache
    assert count_cache_misses(dataset, monkeypatch) == 0


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("function_name", "replacement"),
    [
        ("pwrite", raise_disk_full),
        ("pwrite", lambda *_: 1),
        ("pread", raise_disk_full),
        ("pread", lambda *_: b""),
    ],
)
def test_disk_error_is_a_cache_miss(dataset, monkeypatch, function_name, replacement):
    monkeypatch.setattr(os, function_name, replacement)
    assert count_cache_misses(dataset, monkeypatch) == 4


def test_missing_temporary_directory_is_a_cache_miss(dataset, monkeypatch, cache_directory):
    cache_directory.rmdir()
    assert count_cache_misses(dataset, monkeypatch) == 4


def test_cache_is_thread_safe_and_leaves_no_file(dataset, cache_directory):
    cache = ImageCache(dataset)
    keys = [(index, size) for index in range(IMAGE_COUNT) for size in (SIZE, SIZE[::-1]) * 2] * 5
    with ThreadPoolExecutor(8) as pool:
        for key, actual in zip(keys, pool.map(lambda key: cache.get(*key), keys), strict=True):
            assert np.array_equal(actual, read_resized(dataset, *key))
    assert not list(cache_directory.iterdir())


def test_cache_warns_once_about_unreadable_image(dataset, caplog):
    dataset[2].path.write_bytes(b"")
    cache = ImageCache(dataset)
    assert cache.get(2, SIZE) is cache.get(2, SIZE) is None
    assert caplog.text.count("Training skips this image") == 1
    assert "2.png" in cache.read_errors[2]
