"""Photometric augmentation and style transfer, applied per batch on the training device.

Images are floats in 0..1, [B, 3, H, W].
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.dataloading.batch import Batch
from daod.runtime import distributed

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_BLUR_RADIUS = 4
_PYRAMID_STRIDES = (1, 2, 8, 64)  # the boundaries between style transfer's frequency bands
_GAIN_RANGE = (0.15, 2.0)
# ALDI's three random erasing passes: probability, area fraction range and aspect ratio range.
_ERASING_PASSES = (
    (0.7, (0.05, 0.2), (0.3, 3.3)),
    (0.5, (0.02, 0.2), (0.1, 6.0)),
    (0.3, (0.02, 0.2), (0.05, 8.0)),
)
_MASK_BLOCK_COUNT = 32  # along the shorter side, which gives ALDI's 32 px at its size of 1,024


def sample_photometric_parameters(image_count: int, device: torch.device) -> Tensor:
    """Return [B, 4]: the brightness, contrast and saturation factors, and the blur's sigma."""
    random_values = distributed.sample_uniform((image_count, 7), device).T
    is_jittered = random_values[4] < 0.8
    is_coloured = random_values[5] >= 0.2
    is_blurred = random_values[6] < 0.5
    brightness, contrast, saturation = torch.where(is_jittered, 0.6 + 0.8 * random_values[:3], 1)
    sigma = (0.1 + 1.4 * random_values[3]) * is_blurred
    return torch.stack([brightness, contrast, saturation * is_coloured, sigma], 1)


def apply_photometric_augmentation(batch: Batch, parameters: Tensor) -> Batch:
    """Apply `parameters` from `sample_photometric_parameters`. The padding becomes undefined."""
    brightness, contrast, saturation, sigma = parameters.T[..., None, None, None]
    images = _apply_gaussian_blur(batch.images, batch.image_sizes, sigma)
    pixel_counts = batch.image_sizes.prod(1)[:, None, None, None]
    mean_luma = _compute_luma(batch.images.sum((2, 3), keepdim=True)) / pixel_counts
    images = torch.lerp(_compute_luma(images), images, saturation)
    images = torch.lerp(mean_luma, images, contrast).mul_(brightness).clamp_(0, 1)
    return batch._replace(images=images)


def _apply_gaussian_blur(images: Tensor, image_sizes: Tensor, sigma: Tensor) -> Tensor:
    """Blur each image by its `sigma` [B, 1, 1, 1], with the kernel renormalized at the edges."""
    image_count, _, height, width = images.shape
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma.clamp(min=1e-3)) ** 2).softmax(-1)  # [B, 1, 1, offsets]
    weight = kernels.repeat_interleave(3, 0)
    x = images.reshape(1, image_count * 3, height, width)
    x = F.conv2d(x, weight, padding=(0, _BLUR_RADIUS), groups=image_count * 3)
    x = F.conv2d(x, weight.mT, padding=(_BLUR_RADIUS, 0), groups=image_count * 3).view_as(images)
    for axis, length in enumerate((height, width)):
        coordinates = torch.arange(length, device=images.device)[:, None] + offsets
        is_inside = (coordinates >= 0) & (coordinates < image_sizes[:, axis, None, None])
        weight_sums = (is_inside * kernels[:, 0]).sum(-1).clamp(min=1e-3)  # [B, length]
        x = x / weight_sums[:, None, :, None].movedim(2, 2 + axis)
    return x


def _compute_luma(rgb: Tensor) -> Tensor:
    channels = [weight * rgb[:, index] for index, weight in enumerate(_LUMA_WEIGHTS)]
    return torch.stack(channels).sum(0)[:, None]


def transfer_style(images: Tensor, style_images: Tensor, strength: Tensor) -> Tensor:
    """Match the Laplacian pyramid statistics of `images` to those of `style_images`.

    At full strength an image gets its style image's low frequencies (illumination and colour cast),
    and in each finer band its RMS luma and chroma. So fog, darkness and blur are transferred, and
    the style image's objects are not.

    Args:
        images: [B, 3, H, W], without padding.
        style_images: likewise, one for each image.
        strength: [B], from 0 (unchanged) to 1.
    """
    strength = strength[:, None, None, None]
    result = torch.zeros_like(images)
    low_pass = pooled = torch.cat([images, style_images])
    for previous_stride, stride in itertools.pairwise(_PYRAMID_STRIDES):
        pooled = F.avg_pool2d(pooled, stride // previous_stride, ceil_mode=True)
        upsampled = F.interpolate(pooled, images.shape[-2:], mode="bilinear")
        band, low_pass = low_pass - upsampled, upsampled
        luma = _compute_luma(band)
        for component in (luma, band - luma):
            rms = component.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3
            content_rms, style_rms = rms.chunk(2)
            gain = (style_rms / content_rms).clamp(*_GAIN_RANGE) ** strength
            result += component[: len(images)] * gain
    content_low_pass, style_low_pass = low_pass.chunk(2)
    return result.add_(torch.lerp(content_low_pass, style_low_pass, strength)).clamp_(0, 1)


def erase_random_rectangles(images: Tensor, image_sizes: Tensor) -> Tensor:
    """Fill up to three random rectangles within each image's (height, width) with noise."""
    image_count, _, height, width = images.shape
    device = images.device
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    is_erased = torch.zeros(image_count, height, width, dtype=torch.bool, device=device)
    for probability, (min_area, max_area), (min_ratio, max_ratio) in _ERASING_PASSES:
        random_values = distributed.sample_uniform((image_count, 5), device)
        is_applied = random_values[:, 0] < probability
        area_fractions = min_area + (max_area - min_area) * random_values[:, 1]
        areas = area_fractions * image_sizes.prod(1) * is_applied
        ratios = min_ratio + (max_ratio - min_ratio) * random_values[:, 2]
        sizes = torch.stack([areas * ratios, areas / ratios], 1).sqrt().minimum(image_sizes)
        starts = random_values[:, 3:] * (image_sizes - sizes)
        ends = starts + sizes
        row_mask = (rows >= starts[:, :1]) & (rows < ends[:, :1])
        column_mask = (columns >= starts[:, 1:]) & (columns < ends[:, 1:])
        is_erased |= row_mask[:, :, None] & column_mask[:, None]
    noise = distributed.sample_uniform(images.shape, device)
    return torch.where(is_erased[:, None], noise, images)


def mask_random_blocks(images: Tensor) -> Tensor:
    """Set each square block of each image to 0 with probability 0.5."""
    image_count, _, height, width = images.shape
    block_size = max(min(height, width) // _MASK_BLOCK_COUNT, 1)
    mask_shape = image_count, 1, height // block_size, width // block_size
    is_kept = distributed.sample_uniform(mask_shape, images.device) >= 0.5
    return images * F.interpolate(is_kept.float(), (height, width))
