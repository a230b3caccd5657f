"""The rescaled and flipped views of a padded batch, for test-time augmentation."""

from typing import cast

import torch
from torch import Tensor

from daod.detector.config import BaseDetectorConfig
from daod.utils.geometry import PAD_MULTIPLE
from daod.utils.settings import PositiveInt, Settings

_MIN_SIZE_FACTOR = 1.5  # on the smallest anchor: a detector misses many objects below that size


class ViewConfig(Settings, frozen=True, kw_only=True):
    size: PositiveInt  # the shorter side, when the ensemble runs at its `base_size`
    flip: bool = False  # horizontally


def render_view(
    images: Tensor, image_sizes: Tensor, view: ViewConfig, base_size: int
) -> tuple[Tensor, Tensor]:
    """Return a padded batch and its image sizes, scaled by `view.size / base_size`.

    The antialiased resize is two matrix products, so that padding never affects an image and
    every ONNX runtime gives the same result.
    """
    if view.size == base_size and not view.flip:
        return images, image_sizes
    view_sizes = (image_sizes * view.size // base_size).clamp(min=1)
    rows, columns = (
        _build_resize_matrix(
            image_sizes[:, axis],
            view_sizes[:, axis],
            padded_input_length=length,
            padded_output_length=_scale_padded_length(length, view.size, base_size),
            flip=view.flip and axis == 1,
        )
        for axis, length in enumerate(images.shape[2:])
    )
    with torch.autocast(images.device.type, enabled=False):
        return rows[:, None] @ images @ columns[:, None].transpose(2, 3), view_sizes


def _build_resize_matrix(
    input_lengths: Tensor,
    output_lengths: Tensor,
    *,
    padded_input_length: int,
    padded_output_length: int,
    flip: bool,
) -> Tensor:
    """Return each image's triangle filter weights [B, padded output, padded input] on one axis."""
    device = input_lengths.device
    input_lengths, output_lengths = input_lengths[:, None, None], output_lengths[:, None, None]
    input_centres = torch.arange(padded_input_length, device=device) + 0.5
    output_centres = torch.arange(padded_output_length, device=device)[:, None] + 0.5
    stride = input_lengths / output_lengths
    positions = input_lengths - output_centres * stride if flip else output_centres * stride
    weights = (1 - (input_centres - positions).abs() / stride.clamp(min=1)).clamp(min=0)
    weights = weights * ((input_centres < input_lengths) & (output_centres < output_lengths))
    return weights / weights.sum(2, keepdim=True).clamp(min=1e-6)


def restore_boxes(boxes: Tensor, view_sizes: Tensor, image_sizes: Tensor, flip: bool) -> Tensor:
    """Map `boxes` [B, D, 4] from a view to the images that it was rendered from."""
    boxes = boxes * (image_sizes / view_sizes).flip(1).repeat(1, 2)[:, None]
    if not flip:
        return boxes
    left, top, right, bottom = boxes.unbind(2)
    widths = image_sizes[:, 1:]
    return torch.stack([widths - right, top, widths - left, bottom], 2)


def compute_size_ranges(config: BaseDetectorConfig, scales: list[float]) -> Tensor | None:
    """Return [V, 2], the object sizes that the anchors cover in views of an image at `scales`.

    The first view has no minimum, so that no other view alone decides on a small object. The result
    is None for an anchor-free detector.
    """
    anchor_sizes = [size for level in config.get_anchor_sizes() for size in level]
    if not anchor_sizes:
        return None
    min_sizes = [0, *(_MIN_SIZE_FACTOR * min(anchor_sizes) / scale for scale in scales[1:])]
    return torch.tensor([min_sizes, [max(anchor_sizes) / scale for scale in scales]]).T


def _scale_padded_length(length: int, numerator: int, denominator: int) -> int:
    """Scale `length` and round it up to `PAD_MULTIPLE`, in arithmetic that can be traced."""
    block_count = (length // PAD_MULTIPLE * numerator + denominator - 1) // denominator
    # A tracer cannot infer that the count is positive.
    return PAD_MULTIPLE * cast(int, torch.sym_max(block_count, 1))
