"""Matching and sampling anchors and proposals, with shapes that do not depend on the labels."""

import torch
from torch import Tensor

from daod import ops
from daod.detector.boxes import gather_rows
from daod.detector.structures import GroundTruth, SampledBoxes
from daod.runtime import distributed
from daod.utils.settings import Fraction, PositiveInt, Settings


class BoxSampler(Settings, frozen=True, kw_only=True):
    """Matches boxes to the ground truth by IoU, and samples positives and negatives per image."""

    count: PositiveInt  # the sample size per image
    positive_fraction: Fraction
    background_below: Fraction  # a box with a lower IoU is negative
    object_from: Fraction  # a box with at least this IoU is positive
    best_match_too: bool = False  # allow low-quality matches: each object's highest-IoU boxes

    def __post_init__(self) -> None:
        if self.background_below > self.object_from:
            raise ValueError(
                f"background_below ({self.background_below}) must not be above "
                f"object_from ({self.object_from})"
            )

    def __call__(self, boxes: Tensor, gt: GroundTruth, valid: Tensor | None = None) -> SampledBoxes:
        """Sample from `boxes`, which is [N, 4] for all images, or [B, N, 4] with `valid` [B, N]."""
        matches = ops.match_boxes(
            boxes, gt.boxes, gt.labels, self.background_below, self.object_from, self.best_match_too
        )
        if valid is not None:
            matches = torch.where(valid, matches, ops.IGNORED)
        indices, is_sampled = self._sample_indices(matches)
        matches = matches.gather(1, indices)
        gt_indices = matches.clamp(min=0)
        labels = torch.where(matches >= 0, gt.labels.gather(1, gt_indices), 0)
        return SampledBoxes(
            indices=indices,
            boxes=gather_rows(boxes.expand(len(matches), -1, -1), indices),
            gt_boxes=gather_rows(gt.boxes, gt_indices),
            gt_labels=torch.where(is_sampled, labels, -1),
        )

    def _sample_indices(self, matches: Tensor) -> tuple[Tensor, Tensor]:
        """Return indices [B, S], positives first, and a mask [B, S] that is False for padding."""
        sample_count = min(self.count, matches.shape[1])
        positive_count = min(int(self.count * self.positive_fraction), sample_count)
        priorities = distributed.sample_uniform(matches.shape, matches.device)
        positives = torch.where(matches >= 0, priorities, -1).topk(positive_count)
        negatives = torch.where(matches == ops.BACKGROUND, priorities, -1).topk(sample_count)
        is_padding = torch.cat([positives.values, negatives.values], 1) < 0
        order = is_padding.to(torch.uint8).argsort(dim=1, stable=True)[:, :sample_count]
        indices = torch.cat([positives.indices, negatives.indices], 1)
        return indices.gather(1, order), ~is_padding.gather(1, order)
