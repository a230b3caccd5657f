"""A padded batch of images from one or more domains.

B is the number of images and G the padded number of boxes per image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from daod.utils.geometry import compute_padded_length

_BOX_COUNT_MULTIPLE = 32  # so that few distinct shapes occur


class Example(NamedTuple):
    pixels: np.ndarray  # [height, width, 3], uint8
    boxes: np.ndarray  # [N, 4]
    labels: np.ndarray  # [N], as in `Batch`


class Batch(NamedTuple):
    """Equally many images from each of `domains`, in that order. Labelled domains come first."""

    images: Tensor  # [B, 3, H, W], channels-last, padded at the bottom and right
    image_sizes: Tensor  # [B, 2], (height, width) before padding
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]: 1..K an object, 0 padding, -1 an ignore region
    domains: tuple[str, ...]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.images, self.image_sizes, self.boxes, self.labels

    @property
    def images_per_domain(self) -> int:
        return len(self.images) // len(self.domains)

    def get_domain_slice(self, *names: str) -> slice:
        """Return the indices of the images of the consecutive domains `names`."""
        start = self.domains.index(names[0])
        if self.domains[start : start + len(names)] != names:
            raise ValueError(f"The domains {names} are not consecutive in {self.domains}.")
        return slice(start * self.images_per_domain, (start + len(names)) * self.images_per_domain)

    def compute_domain_indices(self) -> Tensor:
        """Return [B], each image's index into `domains`."""
        return torch.arange(len(self.images), device=self.images.device) // self.images_per_domain

    def select_domains(self, *names: str) -> "Batch":
        return self.select_images(self.get_domain_slice(*names))._replace(domains=names)

    def select_images(self, indices: slice) -> "Batch":
        """Return the images `indices`, which must include equally many from each domain."""
        return self.map_tensors(lambda tensor: tensor[indices])

    def split_images(self) -> list["Batch"]:
        """Split the batch into micro-batches with one image from each domain."""
        count = self.images_per_domain
        return [self.select_images(slice(index, None, count)) for index in range(count)]

    def concatenate(self, other: "Batch") -> "Batch":
        """Append the domains of `other`, which has the same padded shapes."""
        pairs = zip(self.tensors, other.tensors, strict=True)
        images, image_sizes, boxes, labels = map(torch.cat, pairs)
        return Batch(images, image_sizes, boxes, labels, self.domains + other.domains)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        images, image_sizes, boxes, labels = map(function, self.tensors)
        return Batch(images, image_sizes, boxes, labels, self.domains)

    def to(self, device: torch.device) -> "Batch":
        """Copy the batch to `device`, and convert its uint8 images to floats in 0..1."""
        batch = self
        if device.type == "cuda":
            batch = self.map_tensors(lambda x: x.pin_memory().to(device, non_blocking=True))
        return batch._replace(images=batch.images.float().div_(255))


def collate_examples(
    examples: Sequence[Example],
    domains: tuple[str, ...],
    reduce_shape: Callable[..., list[int]] | None = None,
) -> Batch:
    """Pad `examples` into a batch with uint8 images.

    Args:
        examples: equally many from each of `domains`, in order.
        domains: the domain names.
        reduce_shape: maps this batch's (height, width, box count) to the maxima over all ranks.
    """
    image_sizes = np.array([example.pixels.shape[:2] for example in examples], np.int64)
    height, width = map(compute_padded_length, image_sizes.max(0).tolist())
    max_box_count = max(len(example.labels) for example in examples)
    if reduce_shape:
        height, width, max_box_count = reduce_shape(height, width, max_box_count)
    padded_box_count = (max_box_count // _BOX_COUNT_MULTIPLE + 1) * _BOX_COUNT_MULTIPLE

    images = np.zeros((len(examples), height, width, 3), np.uint8)
    boxes = np.zeros((len(examples), padded_box_count, 4), np.float32)
    labels = np.zeros((len(examples), padded_box_count), np.int64)
    for index, example in enumerate(examples):
        images[index, : image_sizes[index, 0], : image_sizes[index, 1]] = example.pixels
        boxes[index, : len(example.boxes)] = example.boxes
        labels[index, : len(example.labels)] = example.labels
    return Batch(
        images=torch.from_numpy(images).permute(0, 3, 1, 2),
        image_sizes=torch.from_numpy(image_sizes),
        boxes=torch.from_numpy(boxes),
        labels=torch.from_numpy(labels),
        domains=domains,
    )
