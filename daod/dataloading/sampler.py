"""Sampling training examples and batches.

The n-th example of a domain depends only on the seed and n. So a run resumes with no loader state,
and two domains with the same scenes are shuffled independently.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from daod.data import Dataset, Kind, Record
from daod.dataloading.batch import Batch, Example, collate_examples
from daod.dataloading.geometric import Augmentation, build_mosaic, resize_crop_flip
from daod.dataloading.image_cache import ImageCache
from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.geometry import Size, compute_resized_size, scale_size
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch


@functools.lru_cache(maxsize=32)
def _get_permutation(length: int, *seed: int) -> np.ndarray:
    return np.random.default_rng([0, *seed]).permutation(length)


class DomainSampler:
    """Samples augmented examples from the domain `name`, reshuffled in each epoch."""

    def __init__(
        self,
        *,
        name: str,
        dataset: Dataset,
        size: int,
        max_size: int,
        augmentation: Augmentation,
        seed: tuple[int, ...],
    ) -> None:
        self.name = name
        self.dataset = dataset
        self.size, self.max_size = size, max_size
        self.augmentation = augmentation
        self.seed = seed
        width, height = np.median(dataset.sizes, axis=0)
        self._median_base_size = compute_resized_size(width, height, size, max_size)
        self._cache = ImageCache(dataset)

    def __call__(self, sample_index: int) -> tuple[Example, Path]:
        """Return the example `sample_index`, and the path of its image or of its first tile."""
        augmentation, crop_size = self.augmentation, self.augmentation.crop_size
        epoch, first_position = divmod(sample_index, len(self.dataset))
        rng = np.random.default_rng([1, *self.seed, sample_index])
        scale = augmentation.sample_scale(rng)
        paths: list[Path] = []

        def load_tile(tile_size: Size | None) -> Example:
            position = int(rng.integers(len(self.dataset))) if paths else first_position
            record, example = self._load_example(epoch, position)
            paths.append(record.path)
            return resize_crop_flip(example, self._compute_base_size(record), scale, rng, tile_size)

        if crop_size and augmentation.mosaic:
            example = build_mosaic(crop_size, scale_size(self._median_base_size, scale), load_tile)
        elif crop_size and augmentation.pad:
            example = build_mosaic(crop_size, crop_size, load_tile)
        else:
            example = load_tile(crop_size)
        return example, paths[0]

    def _load_example(self, epoch: int, position: int) -> tuple[Record, Example]:
        """Load the first readable image from `position` on in the permutation of `epoch`."""
        image_count = len(self.dataset)
        permutation = _get_permutation(image_count, *self.seed, epoch)
        for skipped_count in range(image_count):
            index = int(permutation[(position + skipped_count) % image_count])
            record = self.dataset[index]
            # Cached at the largest scale that augmentation can sample, but never upsampled.
            base_size = self._compute_base_size(record)
            cache_scale = min(self.augmentation.scale_range[1], record.width / base_size[0])
            pixels = self._cache.get(index, scale_size(base_size, cache_scale))
            if pixels is not None:
                resize_factors = np.divide(pixels.shape[1::-1], (record.width, record.height))
                labels = np.where(record.kinds == Kind.OBJECT, record.labels + 1, -1)
                return record, Example(pixels, record.boxes * np.tile(resize_factors, 2), labels)
        last_error = self._cache.read_errors[index]
        raise UserError(f"No image of {self.dataset.name} is readable. {last_error}")

    def _compute_base_size(self, record: Record) -> Size:
        return compute_resized_size(record.width, record.height, self.size, self.max_size)


def iterate_batches(
    phases: Mapping[int, Sequence[DomainSampler]],
    images_per_domain: int,
    steps: range,
    get_batch_index: Callable[[int], int] = int,
) -> Generator[tuple[Batch, tuple[Path, ...]], None, None]:
    """Yield this rank's batch for each step, and its image paths. All ranks get the same shapes.

    Args:
        phases: maps the first step of each phase to the samplers of its domains.
        images_per_domain: over all ranks.
        steps: the steps to load.
        get_batch_index: maps a step to the index of its batch.
    """

    def get_samplers(step: int) -> Sequence[DomainSampler]:
        return phases[max(start for start in phases if start <= step)]

    local_batch_size = images_per_domain // distributed.get_world_size()
    rank_offset = distributed.get_rank() * local_batch_size
    tasks = (
        functools.partial(sampler, get_batch_index(step) * images_per_domain + rank_offset + index)
        for step in steps
        for sampler in get_samplers(step)
        for index in range(local_batch_size)
    )
    prefetch_count = max(2 * local_batch_size * len(get_samplers(steps.start)), THREAD_COUNT)
    with closing(map_with_prefetch(lambda task: task(), tasks, prefetch_count)) as samples:
        for step in steps:
            domains = tuple(sampler.name for sampler in get_samplers(step))
            step_samples = itertools.islice(samples, local_batch_size * len(domains))
            examples, paths = zip(*step_samples, strict=True)
            yield collate_examples(examples, domains, distributed.all_reduce_max), paths
