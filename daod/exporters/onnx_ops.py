"""ONNX translations of daod's custom ops, which `torch.onnx.export` calls as it converts a trace.

`daod.ops.conv2d` and `daod.ops.linear` need none, since they call torch during an export. The
arguments follow the op schemas in csrc/module.cpp, with graph values in place of tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxscript
import torch
from onnx import TensorProto

from daod.ops.reference import MAX_COORDINATE

OPSET = 18
op: Any = onnxscript.opset18

_LOWEST_SCORE = float(np.finfo(np.float32).min)
_GROUPS_PER_ROW = 32


def translate_segmented_nms(
    boxes: Any,
    scores: Any,
    groups: Any,
    iou_threshold: float,
    max_output: Any,
    score_threshold: float | None,
) -> tuple[Any, Any]:
    """Translate `daod::segmented_nms` to one NonMaxSuppression per image."""
    batch_size = boxes.shape[0]
    is_finite = op.Less(op.Abs(boxes), math.inf)
    boxes = op.Where(is_finite, boxes, 0.0)
    if groups is not None:
        boxes = _separate_groups(boxes, groups)
    min_score = _LOWEST_SCORE if score_threshold is None else max(score_threshold, _LOWEST_SCORE)
    scores = op.Where(scores > float(min_score), scores, -math.inf)  # also replaces NaN
    max_count = op.Reshape(max_output, [1])
    positions = op.Range(0, op.Squeeze(max_count), 1)
    image_indices, image_counts = [], []
    for image in range(batch_size):
        selected = op.NonMaxSuppression(
            op.Gather(boxes, [image]),
            op.Unsqueeze(op.Gather(scores, [image]), [1]),
            max_count,
            [float(iou_threshold)],
            [float(min_score)],
        )
        count = op.Shape(selected, end=1)
        indices = op.Concat(op.Gather(selected, 2, axis=1), op.Constant(value_ints=[0]), axis=0)
        padded_indices = op.Gather(indices, op.Min(positions, count))
        image_indices.append(op.Unsqueeze(padded_indices, [0]))
        image_counts.append(count)
    return op.Concat(*image_indices, axis=0), op.Concat(*image_counts, axis=0)


def _separate_groups(boxes: Any, groups: Any) -> Any:
    """Shift each group of `boxes` [B, N, 4] to its own cell of a grid, where it overlaps no other.

    A grid has smaller offsets than a diagonal, so the coordinates lose less precision.
    """
    groups = op.Unsqueeze(groups - op.ReduceMin(groups), [2])
    row = groups / _GROUPS_PER_ROW
    column = groups - row * _GROUPS_PER_ROW
    cells = op.Cast(op.Concat(column, row, column, row, axis=2), to=TensorProto.FLOAT)
    return boxes + cells * (op.ReduceMax(boxes) - op.ReduceMin(boxes) + 1.0)


def translate_roi_align(
    features: Sequence[Any],
    rois: Any,
    levels: Any,
    height: int,
    width: int,
    scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_size: float,
    canonical_level: int,
    channels_last: bool,
) -> Any:
    """Translate `daod::roi_align` to one RoiAlign per level, on the valid boxes of that level."""
    batch_indices = op.Gather(rois, 0, axis=1)
    boxes = op.Slice(rois, [1], [5], [1])
    if levels is None:
        levels = _assign_levels(boxes, scales, canonical_size, canonical_level)
    batch_size = op.Cast(op.Shape(features[0], end=1), to=TensorProto.FLOAT)
    is_in_batch = op.And(batch_indices >= 0.0, batch_indices < batch_size)
    coordinate_sums = op.ReduceSum(op.Abs(boxes), [1], keepdims=0)  # NaN if a coordinate is
    level_outputs, level_indices = [], []
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        is_valid = op.And(is_in_batch, coordinate_sums <= MAX_COORDINATE / scale)
        indices = op.Squeeze(op.NonZero(op.And(is_valid, op.Equal(levels, level))), [0])
        pooled = op.RoiAlign(
            feature_map,
            op.Gather(boxes, indices),
            op.Cast(op.Gather(batch_indices, indices), to=TensorProto.INT64),
            output_height=height,
            output_width=width,
            spatial_scale=float(scale),
            sampling_ratio=max(sampling_ratio, 0),
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        level_outputs.append(pooled)
        level_indices.append(op.Unsqueeze(indices, [1]))
    output_shape = op.Concat(
        op.Shape(rois, end=1),
        op.Shape(features[0], start=1, end=2),
        op.Constant(value_ints=[height, width]),
        axis=0,
    )
    return op.ScatterND(
        op.ConstantOfShape(output_shape),
        op.Concat(*level_indices, axis=0),
        op.Concat(*level_outputs, axis=0),
    )


def _assign_levels(
    boxes: Any, scales: Sequence[float], canonical_size: float, canonical_level: int
) -> Any:
    """Return the pyramid level [K] of `boxes` [K, 4], by counting the area thresholds reached."""
    sizes = op.Slice(boxes, [2], [4], [1]) - op.Slice(boxes, [0], [2], [1])
    areas = op.ReduceProd(sizes, [1])
    first_level = round(-math.log2(scales[0]))
    min_areas = [
        (canonical_size * 2 ** (first_level + level - canonical_level - 1e-6)) ** 2
        for level in range(1, len(scales))
    ]
    is_reached = areas >= op.Constant(value_floats=[*min_areas, math.inf])
    return op.ReduceSum(op.Cast(is_reached, to=TensorProto.INT64), [1], keepdims=0)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.daod.roi_align.default: translate_roi_align,
    torch.ops.daod.segmented_nms.default: translate_segmented_nms,
}
