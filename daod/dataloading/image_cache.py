"""A cache of decoded and resized images, in memory and then in an anonymous temporary file.

Neither tier evicts, because under shuffling every image is equally likely to be needed next. The
limits are per machine: each local rank has an equal part, which its datasets share.
"""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from daod.data.dataset import Dataset
from daod.data.images import read_image
from daod.utils.errors import UserError
from daod.utils.geometry import Size, resize_image

MEMORY_BYTES = 512 << 20
DISK_BYTES = 32 << 30
MIN_FREE_DISK_BYTES = 8 << 30  # the disk space to leave free, for checkpoints and other programs

Key = tuple[int, Size]

logger = logging.getLogger(__name__)

_caches: "weakref.WeakSet[ImageCache]" = weakref.WeakSet()  # collection frees capacity
_lock = threading.Lock()


class ImageCache:
    """A thread-safe cache for one dataset. `read_errors` has the error of each unreadable image."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.read_errors: dict[int, str] = {}
        self._memory: dict[Key, np.ndarray] = {}
        self._memory_bytes = 0
        self._disk = _DiskCache()
        with _lock:
            _caches.add(self)

    def get(self, index: int, size: Size) -> np.ndarray | None:
        """Return the image as read-only uint8 [height, width, 3], or None if it cannot be read."""
        key = index, size
        pixels = self._memory.get(key)
        if pixels is None:
            pixels = self._disk.read(key)
        if pixels is None:
            pixels = self._decode_image(index, size)
            if pixels is not None:
                self._store_image(key, pixels)
        return pixels

    def _decode_image(self, index: int, size: Size) -> np.ndarray | None:
        try:
            image = read_image(
                self.dataset[index].path,
                min_size=(2 * size[0], 2 * size[1]),
                intensity=self.dataset.intensity,
            )
        except UserError as error:
            with _lock:
                if index not in self.read_errors:
                    logger.warning("%s Training skips this image.", error)
                self.read_errors[index] = str(error)
            return None
        return resize_image(image, size)

    def _store_image(self, key: Key, pixels: np.ndarray) -> None:
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        with _lock:
            if key in self._memory:
                return
            memory_bytes = pixels.nbytes + sum(cache._memory_bytes for cache in _caches)
            disk_bytes = pixels.nbytes + sum(cache._disk.byte_count for cache in _caches)
            if memory_bytes <= MEMORY_BYTES // local_world_size:
                self._memory_bytes += pixels.nbytes
                self._memory[key] = pixels
            elif disk_bytes <= DISK_BYTES // local_world_size:
                self._disk.write(key, pixels)


class _DiskCache:
    """Raw pixels in an unlinked file, which the system deletes however the process exits.

    An I/O error is a cache miss. The caller must serialize writes.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._offsets: dict[Key, int] = {}
        self.byte_count = 0

    def read(self, key: Key) -> np.ndarray | None:
        if self._file is None or key not in self._offsets:
            return None
        _, (width, height) = key
        with suppress(OSError):
            data = os.pread(self._file.fileno(), height * width * 3, self._offsets[key])
            if len(data) == height * width * 3:
                return np.frombuffer(data, np.uint8).reshape(height, width, 3)
        return None

    def write(self, key: Key, pixels: np.ndarray) -> None:
        if key in self._offsets:
            return
        directory = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often a tmpfs
        with suppress(OSError):
            if shutil.disk_usage(directory).free - pixels.nbytes < MIN_FREE_DISK_BYTES:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if os.pwrite(self._file.fileno(), pixels.data, self.byte_count) == pixels.nbytes:
                self._offsets[key] = self.byte_count
                self.byte_count += pixels.nbytes
