"""A model's latency, measured on the report's one pass over the images."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from daod.inference.predictor import ImagePrediction

SLOW_SECONDS = 2.0  # per image: from here on, the report omits what needs another pass


class Latency(NamedTuple):
    median_seconds: float  # per image: a batch's wall time divided by its size
    p95_seconds: float
    batch_size: int  # the median
    device_name: str

    @property
    def is_slow(self) -> bool:
        return self.median_seconds >= SLOW_SECONDS


class LatencyMeter:
    """Times the batches of a stream of predictions."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._batches: list[list[float]] = []  # the time taken to yield each image

    def time_predictions(self, results: Iterable[ImagePrediction]) -> Iterator[ImagePrediction]:
        start = time.perf_counter()
        for result in results:
            if result.starts_batch or not self._batches:
                self._batches.append([])
            self._batches[-1].append(time.perf_counter() - start)
            yield result
            start = time.perf_counter()

    def compute_latency(self) -> Latency:
        """Summarize the batches. The first is the warm-up, and counts only if it is alone."""
        batches = self._batches[1:] or self._batches
        median, p95 = np.percentile([np.mean(batch) for batch in batches], [50, 95]).tolist()
        batch_size = round(float(np.median([len(batch) for batch in batches])))
        return Latency(median, p95, batch_size, _describe_device(self._device))


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    return f"{thread_count} CPU {'thread' if thread_count == 1 else 'threads'}"
