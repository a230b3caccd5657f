"""Converting the images that `Detector.predict` accepts into resized tensors."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from daod.data.images import convert_image, read_image
from daod.data.intensity import IntensityMapping
from daod.detector.config import BaseDetectorConfig
from daod.utils.geometry import compute_padded_length, resize_image
from daod.utils.settings import PathLike

ImageInput = Tensor | np.ndarray | Image.Image | PathLike

_RANGE_TOLERANCE = 0.5  # outside 0..1, for added noise and the overshoot of bicubic resizing


def get_image_list(images: Sequence[ImageInput] | ImageInput) -> list[ImageInput]:
    """Return the images of a list or of a batch with four dimensions, or one image in a list."""
    if isinstance(images, Tensor | np.ndarray):
        return list(images) if images.ndim == 4 or not len(images) else [images]
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)


def pad_images(images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `images` [3, height, width] as a padded channels-last batch, and their sizes."""
    image_sizes = torch.tensor([image.shape[1:] for image in images])
    height, width = map(compute_padded_length, image_sizes.amax(0).tolist())
    batch = torch.zeros(len(images), height, width, 3, device=images[0].device).permute(0, 3, 1, 2)
    for padded_image, image in zip(batch, images, strict=True):
        padded_image[:, : image.shape[1], : image.shape[2]] = image
    return batch, image_sizes


def compute_pixel_mask(image_sizes: Tensor, padded_size: tuple[int, int]) -> Tensor:
    """Return [B, H, W], which is False for the padding of images of `image_sizes` [B, 2]."""
    heights, widths = image_sizes.T[..., None, None]
    is_image_row = torch.arange(padded_size[0], device=image_sizes.device)[:, None] < heights
    is_image_column = torch.arange(padded_size[1], device=image_sizes.device) < widths
    return is_image_row & is_image_column


def prepare_input(
    image: ImageInput,
    config: BaseDetectorConfig,
    intensity: Sequence[IntensityMapping],
    device: torch.device,
) -> tuple[Tensor, tuple[int, int]]:
    """Return `image` as resized RGB [3, height, width] in 0..1, and its original (height, width).

    Raises:
        ValueError: the shape or the range of `image` is not one that `predict` accepts.
    """
    if isinstance(image, Tensor) and image.is_floating_point():
        return _resize_tensor(image.to(device), config), (image.shape[1], image.shape[2])
    rgb = convert_input(image, intensity)
    pixels = torch.tensor(resize_image(rgb, config.compute_input_size(*rgb.size)), device=device)
    return pixels.permute(2, 0, 1) / 255, (rgb.height, rgb.width)


def convert_input(image: ImageInput, intensity: Sequence[IntensityMapping]) -> Image.Image:
    """Return `image` as 8-bit RGB at its original size."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), intensity=intensity)
    if isinstance(image, Tensor):
        if image.is_floating_point():
            image = image.float().mul(255).round_().clamp_(0, 255).byte()
        image = _convert_to_array(image)
    if isinstance(image, np.ndarray):
        image = _check_array(image, intensity)
    return convert_image(image, intensity)


def _resize_tensor(image: Tensor, config: BaseDetectorConfig) -> Tensor:
    if image.ndim != 3 or len(image) != 3 or not image.numel():
        raise ValueError(
            "predict takes a list of images, and a float tensor must be RGB [3, height, width] in "
            f"0..1, but one is {image.dtype} {list(image.shape)}."
        )
    min_value, max_value = torch.stack(image.aminmax()).tolist()
    if not (min_value >= -_RANGE_TOLERANCE and max_value <= 1 + _RANGE_TOLERANCE):
        raise ValueError(
            f"predict takes float tensors in 0..1, but one has values from {min_value:g} to "
            f"{max_value:g}. Divide values in 0..255 by 255, and do not normalize them. Pass raw "
            "sensor values as a NumPy array [height, width] or [height, width, bands]."
        )
    width, height = config.compute_input_size(image.shape[2], image.shape[1])
    return F.interpolate(
        image[None].float(), (height, width), mode="bilinear", antialias=config.antialias
    )[0]


def _convert_to_array(image: Tensor) -> np.ndarray:
    if image.ndim != 3 or len(image) > max(min(image.shape[1:]), 3):
        raise ValueError(
            "predict takes a list of images, and an integer tensor must be [3, height, width] or "
            f"[bands, height, width], but one is {image.dtype} {list(image.shape)}."
        )
    return image.permute(1, 2, 0).cpu().numpy()


def _check_array(image: np.ndarray, intensity: Sequence[IntensityMapping]) -> np.ndarray:
    """Return `image`, with RGB floats in 0..1 or 0..255 as uint8 for a model of 8-bit images."""
    is_channels_first = image.ndim == 3 and image.shape[2] > 4 and len(image) <= 4
    if image.ndim not in (2, 3) or not image.size or is_channels_first:
        raise ValueError(
            "predict takes a list of images, and an array must be [height, width] or "
            f"[height, width, bands], but one is {image.dtype} {list(image.shape)}."
        )
    is_float_rgb = image.dtype.kind == "f" and image.shape[2:] == (3,)
    has_window = any(mapping.window for mapping in intensity)
    if is_float_rgb and not has_window and image.min() >= 0 and image.max() <= 255:
        scale = 255 if image.max() <= 1 + _RANGE_TOLERANCE else 1
        return np.rint(image * scale).clip(max=255).astype(np.uint8)
    return image
