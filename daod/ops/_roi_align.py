"""ROI Align on one feature map or a feature pyramid.

Shapes: B images, C channels, K boxes, h x w output bins.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from daod.ops._shared import (
    check_same_device,
    forbid_second_derivative,
    get_accumulation_dtype,
    is_channels_last,
    make_empty_feature_map,
)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Computes `torchvision.ops.roi_align`, as `multiscale_roi_align` with one level."""
    return multiscale_roi_align(
        [input], boxes, output_size, [spatial_scale], sampling_ratio, aligned
    )


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    scales: Sequence[float],
    sampling_ratio: int = 2,
    aligned: bool = False,
    *,
    levels: Tensor | None = None,
    canonical_size: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """Pools each box from one level of a feature pyramid.

    A box with a NaN or infinite coordinate, or with an out-of-range batch index or level, gives
    zeros and no gradient. Only `features` is differentiable, and its gradient is deterministic.

    Args:
        features: 1 to 8 feature maps [B, C, H, W] of one dtype, highest resolution first.
        boxes: [K, 5] with the batch index in column 0, or one [k, 4] tensor per image.
        output_size: (h, w), or one int for both.
        scales: the spatial scale of each feature map, such as 1/4, 1/8, 1/16.
        sampling_ratio: sampling points per bin along each axis; if <= 0, ceil(bin size).
        aligned: whether to shift the boxes by -0.5 pixels, as detectron2's ROIAlignV2 does.
        levels: [K] int64 indices into `features`. If None, a box of `canonical_size` is assigned to
            the level of stride 2 ** `canonical_level`, and one level higher per doubling in size.

    Returns:
        [K, C, h, w]. The output and the gradients have the dtype and memory format of
        `features[0]`.
    """
    if len(features) == 0 or features[0].dim() != 4:
        raise ValueError("roi_align: features must be one or more tensors of shape [B, C, H, W]")
    first_level = features[0]
    height, width = (output_size, output_size) if isinstance(output_size, int) else output_size
    return torch.ops.daod.roi_align.default(
        list(features),
        convert_boxes_to_rois(boxes, first_level),
        levels,
        height,
        width,
        list(scales),
        sampling_ratio,
        aligned,
        canonical_size,
        canonical_level,
        is_channels_last(first_level),
    )


def convert_boxes_to_rois(boxes: Tensor | Sequence[Tensor], features: Tensor) -> Tensor:
    """Converts `boxes` to [K, 5] ROIs in the accumulation dtype of `features`."""
    dtype = get_accumulation_dtype(features)
    if isinstance(boxes, Tensor):
        return boxes if boxes.dtype == dtype else boxes.to(dtype)
    if any(image_boxes.dim() != 2 or image_boxes.shape[1] != 4 for image_boxes in boxes):
        raise ValueError("roi_align: each tensor in a list of boxes must have shape [k, 4]")
    if len(boxes) > len(features):
        raise ValueError(
            f"roi_align: boxes has {len(boxes)} tensors, but the batch size is {len(features)}"
        )
    rois = [
        torch.constant_pad_nd(image_boxes.to(dtype), (1, 0), batch_index)
        for batch_index, image_boxes in enumerate(boxes)
    ]
    return torch.cat(rois) if rois else features.new_empty((0, 5), dtype=dtype)


@torch.library.register_fake("daod::roi_align")
def _roi_align_fake(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    height: int,
    width: int,
    *options: Any,
) -> Tensor:
    check_same_device(*features, rois, levels)
    shape = (rois.shape[0], features[0].shape[1], height, width)
    return make_empty_feature_map(features[0], shape, channels_last=options[-1])


@torch.library.register_fake("daod::roi_align_backward")
def _roi_align_backward_fake(
    grad: Tensor,
    rois: Tensor,
    levels: Tensor | None,
    batch_size: int,
    map_sizes: list[int],
    *options: Any,
) -> list[Tensor]:
    return [
        make_empty_feature_map(
            grad, (batch_size, grad.shape[1], height, width), channels_last=options[-1]
        )
        for height, width in zip(map_sizes[::2], map_sizes[1::2], strict=True)
    ]


class _RoiAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *features: Tensor) -> Tensor:
        rois, levels, _height, _width, *ctx.options = arguments
        ctx.save_for_backward(rois, levels)
        ctx.batch_size = features[0].shape[0]
        ctx.map_sizes = [size for level in features for size in level.shape[2:]]
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.daod.roi_align.default(features, *arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arguments = *grads, *ctx.saved_tensors, ctx.batch_size, ctx.map_sizes, *ctx.options
        # Autograd dispatch is needed only under create_graph, to reject the second derivative.
        with nullcontext() if torch.is_grad_enabled() else torch._C._AutoDispatchBelowAutograd():
            return None, *torch.ops.daod.roi_align_backward.default(*arguments)


# torch.library.register_autograd also works, but its tensor-list overhead exceeds the cost of
# pooling a few boxes.
@torch.library.impl("daod::roi_align", "Autograd")
def _roi_align_autograd(features: list[Tensor], *arguments: Any) -> Tensor:
    return _RoiAlign.apply(arguments, *features)


forbid_second_derivative("daod::roi_align_backward")
