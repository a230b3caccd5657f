"""Box operations. Deltas follow equation 2 of Faster R-CNN, each multiplied by a weight."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.detector.structures import SampledBoxes

MAX_LOG_SCALE = math.log(1000 / 16)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` [B, S] of each image's `values` [B, N, X], as [B, S, X]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def _compute_centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes


def encode_boxes(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Return the deltas from `references` to `boxes`. `weights` are for (centre, size)."""
    centres, sizes = _compute_centres_and_sizes(boxes)
    reference_centres, reference_sizes = _compute_centres_and_sizes(references)
    centre_deltas = weights[0] * (centres - reference_centres) / reference_sizes
    size_deltas = weights[1] * (sizes / reference_sizes).log()
    return torch.cat([centre_deltas, size_deltas], -1)


def decode_boxes(deltas: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """Invert `encode_boxes`, in fp32 for `deltas` of any dtype."""
    deltas = deltas.float()
    reference_centres, reference_sizes = _compute_centres_and_sizes(references)
    centres = deltas[..., :2] / weights[0] * reference_sizes + reference_centres
    log_scales = (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_SCALE)
    half_sizes = 0.5 * log_scales.exp() * reference_sizes
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip `boxes` [B, N, 4] to each image's (height, width) in `image_sizes` [B, 2]."""
    return boxes.clamp(min=0).minimum(image_sizes.flip(1).repeat(1, 2)[:, None])


def rescale_boxes(boxes: Tensor, image_sizes: Tensor, original_sizes: Tensor) -> Tensor:
    """Map `boxes` [B, N, 4] from images of `image_sizes` to images of `original_sizes` [B, 2]."""
    box_scales = (original_sizes / image_sizes).flip(1).repeat(1, 2)
    return clip_boxes(boxes * box_scales[:, None], original_sizes)


def has_min_size(boxes: Tensor, min_size: float) -> Tensor:
    """Return whether both sides of each box are at least `min_size`. False for NaN boxes."""
    return (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)


def compute_box_regression_loss(
    pred_deltas: Tensor, sample: SampledBoxes, weights: tuple[float, float]
) -> Tensor:
    """Return the smooth L1 loss of `pred_deltas` [B, S, 4], summed over the positive samples."""
    is_positive = (sample.gt_labels > 0)[..., None]
    gt_deltas = torch.where(is_positive, encode_boxes(sample.gt_boxes, sample.boxes, weights), 0)
    pred_deltas = torch.where(is_positive, pred_deltas.float(), 0)
    return F.smooth_l1_loss(pred_deltas, gt_deltas, beta=1 / 9, reduction="sum")
