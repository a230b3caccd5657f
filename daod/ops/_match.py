"""Matching of anchors or proposals to ground-truth boxes.

Shapes: B images, A boxes, G ground-truth boxes including padding.
"""

from typing import Any

import torch
from torch import Tensor

from daod.ops._shared import check_same_device

BACKGROUND = -1
IGNORED = -2


def match_boxes(
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    low: float,
    high: float,
    allow_low_quality: bool,
) -> Tensor:
    """Applies torchvision's `Matcher` to `box_iou` for a batch, without storing the IoU matrix.

    Args:
        boxes: [B, A, 4], or [A, 4] if shared by all images.
        gt_boxes: [B, G, 4].
        gt_labels: [B, G] int64. Positive for an object, 0 for padding, negative for an ignore
            region.
        low: a box whose maximum IoU is below this threshold is background.
        high: a box whose maximum IoU is at least this threshold is foreground.
        allow_low_quality: also match the boxes that have an object's highest IoU, if it is above 0.

    Returns:
        [B, A] int64: the ground-truth index, `BACKGROUND` or `IGNORED`. A box is ignored if its
        maximum IoU is in [low, high), or if it would be background but at least half of its area
        lies in an ignore region.
    """
    return torch.ops.daod.match_boxes.default(
        boxes.float(), gt_boxes.float(), gt_labels, low, high, allow_low_quality
    )


@torch.library.register_fake("daod::match_boxes")
def _match_boxes_fake(boxes: Tensor, gt_boxes: Tensor, gt_labels: Tensor, *options: Any) -> Tensor:
    check_same_device(boxes, gt_boxes, gt_labels)
    return boxes.new_empty((gt_boxes.shape[0], boxes.shape[-2]), dtype=torch.int64)
