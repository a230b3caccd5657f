"""Prediction on one batch of resized 8-bit images, and the size of such a batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from daod.evaluation import Detections
from daod.utils.geometry import Size, compute_padded_length

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

_MAX_CPU_BATCH_SIZE, _MAX_CPU_BATCH_PIXELS = 8, 1 << 19
_MAX_GPU_BATCH_SIZE, _MAX_GPU_BATCH_PIXELS = 64, 1 << 25
_GPU_BYTES_PER_PIXEL = 2048  # of the GPU's total memory, which does not vary between runs


def compute_max_batch_size(device: torch.device, input_size: Size) -> int:
    """Return the number of images of `input_size` that a batch on `device` may have."""
    max_size, max_pixels = _MAX_CPU_BATCH_SIZE, _MAX_CPU_BATCH_PIXELS
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        max_size = _MAX_GPU_BATCH_SIZE
        max_pixels = min(total_bytes // _GPU_BYTES_PER_PIXEL, _MAX_GPU_BATCH_PIXELS)
    width, height = map(compute_padded_length, input_size)
    return min(max(max_pixels // (width * height), 1), max_size)


def collate_arrays(images: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return uint8 `images` [height, width, 3] as a padded batch in 0..1, and their sizes."""
    image_sizes = torch.tensor([image.shape[:2] for image in images])
    height, width = map(compute_padded_length, image_sizes.amax(0).tolist())
    batch = torch.zeros(
        len(images), height, width, 3, dtype=torch.uint8, pin_memory=device.type == "cuda"
    )
    for padded_image, image in zip(batch.numpy(), images, strict=True):
        padded_image[: image.shape[0], : image.shape[1]] = image
    batch = batch.to(device, non_blocking=True).permute(0, 3, 1, 2)
    return batch.float().div_(255), image_sizes.to(device)


def convert_to_detections(results: Sequence[dict[str, Tensor]]) -> list[Detections]:
    """Convert results of `Detector.predict_batch`, with one copy from the device per field."""
    ends = np.cumsum([len(result["scores"]) for result in results])[:-1]
    boxes, scores, labels = (
        np.split(torch.cat([result[key] for result in results]).cpu().numpy(), ends)
        for key in Detections._fields
    )
    return [Detections(*row) for row in zip(boxes, scores, [x - 1 for x in labels], strict=True)]


def predict_resized(
    detector: "Detector",
    images: list[np.ndarray],
    original_sizes: list[Size],
    precision: str,
    score_threshold: float | None = None,
) -> list[Detections]:
    """Predict on one batch of resized `images`. The boxes are scaled to `original_sizes`."""
    results = detector.predict_batch(
        *collate_arrays(images, detector.device),
        torch.tensor(original_sizes).flip(1),
        precision=precision,
        score_threshold=score_threshold,
    )
    return convert_to_detections(results)
