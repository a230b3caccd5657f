"""Reference implementations of the ops in pure PyTorch, with the same signatures.

Tests and `daod doctor` compare the kernels with these. They are slow, and no op falls back to them
except `conv2d`, whose reference calls `F.conv2d`. The ops' docstrings describe the arguments.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.ops._match import BACKGROUND, IGNORED
from daod.ops._roi_align import convert_boxes_to_rois
from daod.ops._shared import get_accumulation_dtype

MAX_COORDINATE = 2**20  # in feature pixels; a box that exceeds it pools to zeros


def _compute_bin_weights(
    endpoints: Tensor, bin_count: int, map_size: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """Returns [bin_count, map_size] linear interpolation weights, averaged over each bin."""
    start, stop = endpoints - 0.5 if aligned else endpoints
    bin_size = (stop - start).clamp(min=0 if aligned else 1) / bin_count
    sample_count = sampling_ratio if sampling_ratio > 0 else math.ceil(bin_size)
    origins = start + torch.arange(bin_count).to(endpoints) * bin_size
    positions = (
        origins[:, None]
        + (torch.arange(sample_count).to(endpoints) + 0.5) * bin_size / sample_count
    )
    is_inside = (positions >= -1) & (positions <= map_size)
    distances = positions.clamp(0, map_size - 1)[..., None] - torch.arange(map_size).to(endpoints)
    weights = (1 - distances.abs()).clamp(min=0) * is_inside[..., None]
    return weights.sum(1) / max(sample_count, 1)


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
    rois = convert_boxes_to_rois(boxes, features[0]).detach()
    height, width = (output_size, output_size) if isinstance(output_size, int) else output_size
    if levels is None:
        level_offsets = torch.log2(_box_area(rois[:, 1:]).sqrt() / canonical_size)
        level = (canonical_level + level_offsets + 1e-6).floor() - round(-math.log2(scales[0]))
        levels = level.nan_to_num(0).clamp(0, len(features) - 1).long()

    feature_maps = [level.to(rois.dtype) for level in features]
    batch_size, channels = feature_maps[0].shape[:2]
    pooled = rois.new_zeros(len(rois), channels, height, width)
    for roi_index, (roi, level_index) in enumerate(zip(rois, levels.tolist(), strict=True)):
        if not (0 <= roi[0] < batch_size and 0 <= level_index < len(feature_maps)):
            continue
        box, image = roi[1:] * scales[level_index], feature_maps[level_index][int(roi[0])]
        if (box.abs() <= MAX_COORDINATE).all():
            rows = _compute_bin_weights(box[1::2], height, image.shape[1], sampling_ratio, aligned)
            columns = _compute_bin_weights(
                box[0::2], width, image.shape[2], sampling_ratio, aligned
            )
            pooled[roi_index] = rows @ image @ columns.T
    return pooled.to(features[0].dtype)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    scales = [spatial_scale]
    return multiscale_roi_align([input], boxes, output_size, scales, sampling_ratio, aligned)


def _box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _box_intersection(a: Tensor, b: Tensor) -> Tensor:
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    return sides.clamp(min=0).prod(-1)


def _box_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = _box_intersection(a, b)
    return intersection / (_box_area(a) + _box_area(b) - intersection)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    boxes = boxes.float()
    remaining = scores.argsort(descending=True, stable=True)
    remaining = remaining[~scores[remaining].isnan()]
    kept_indices = []
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        kept_indices.append(int(best))
        is_overlapping = _box_iou(boxes[best], boxes[remaining]).double() > iou_threshold
        remaining = remaining[~(is_overlapping & (idxs[remaining] == idxs[best]))]
    return remaining.new_tensor(kept_indices)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores), iou_threshold)


def segmented_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None,
    iou_threshold: float,
    max_output: int,
    score_threshold: float = -math.inf,
) -> tuple[Tensor, Tensor]:
    scores = scores.float().where(scores.float() > score_threshold, math.nan)
    groups = torch.zeros_like(scores) if groups is None else groups
    indices = boxes.new_zeros((len(boxes), max_output), dtype=torch.int64)
    counts = indices.new_zeros(len(boxes))
    for image in range(len(boxes)):
        kept_indices = batched_nms(boxes[image], scores[image], groups[image], iou_threshold)[
            :max_output
        ]
        indices[image, : len(kept_indices)] = kept_indices
        counts[image] = len(kept_indices)
    return indices, counts


def match_boxes(
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    low: float,
    high: float,
    allow_low_quality: bool,
) -> Tensor:
    boxes = boxes.float().expand(len(gt_boxes), -1, -1)[:, None]  # [B, 1, A, 4]
    gt_boxes, labels = gt_boxes.float()[:, :, None], gt_labels[:, :, None]  # [B, G, 1, ...]
    if boxes.numel() == 0 or gt_boxes.numel() == 0:
        return gt_labels.new_full((len(boxes), boxes.shape[2]), BACKGROUND)

    ious = _box_iou(gt_boxes, boxes).nan_to_num(0).clamp(min=0).where(labels > 0, -math.inf)
    intersection = _box_intersection(gt_boxes, boxes)
    in_ignore_region = (
        (labels < 0) & (intersection > 0) & (2 * intersection >= _box_area(boxes))
    ).any(1)
    max_ious, gt_indices = ious.max(1)
    matches = gt_indices.where(max_ious >= high, IGNORED)
    matches = matches.where(max_ious >= low, torch.where(in_ignore_region, IGNORED, BACKGROUND))
    if allow_low_quality:
        is_gt_max = (ious == ious.amax(2, keepdim=True)) & (ious > 0)
        matches = gt_indices.where(is_gt_max.any(1), matches)
    return matches


def grad_reverse(x: Tensor, coefficient: float | Tensor = 1.0) -> Tensor:
    return x.detach() - coefficient * (x - x.detach())


def grad_fork(x: Tensor, coefficient: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
    return x, grad_reverse(x, coefficient)


def patch_domain_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    domains: Tensor,
    sizes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch_size, _, height, width = hidden.shape
    dtype = get_accumulation_dtype(hidden)
    activations = hidden.to(dtype).relu().permute(0, 2, 3, 1)
    logits = F.linear(activations, weight.to(dtype), None if bias is None else bias.to(dtype))
    targets = domains[:, None, None, None].expand(batch_size, height, width, 1)
    if len(weight) == 1:
        probabilities = logits.sigmoid()
        losses = F.binary_cross_entropy_with_logits(logits, targets.to(dtype), reduction="none")
    else:
        probabilities = logits.softmax(3)
        losses = -logits.log_softmax(3).gather(3, targets)

    valid = torch.ones_like(losses, dtype=torch.bool)  # [B, H, W, 1]
    if sizes is not None:
        rows, columns = sizes.T[:, :, None, None, None]
        valid &= torch.arange(height, device=sizes.device)[:, None, None] < rows
        valid &= torch.arange(width, device=sizes.device)[:, None] < columns
    loss = losses.where(valid, 0).sum() / valid.sum().clamp(min=1)
    mean_probability = probabilities.where(valid, 0).sum((1, 2)) / valid.sum((1, 2)).clamp(min=1)
    return loss, mean_probability


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    if scale is not None:
        weight = weight * scale.detach()[:, None, None, None]
    output = F.conv2d(input, weight, bias, stride, padding)
    if residual is not None:
        output += residual
    return output.relu_() if relu else output
