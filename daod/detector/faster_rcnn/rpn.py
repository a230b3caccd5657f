"""The region proposal network.

The head runs densely, without gradients, to generate proposals. Its loss uses a few hundred anchors
per image, so it runs again on only their 3x3 patches, which avoids a dense backward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod import ops
from daod.detector import boxes as box_ops
from daod.detector.faster_rcnn.anchors import AnchorConfig, Anchors, get_anchors_for_features
from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.detector.layers import Conv, init_normal
from daod.detector.structures import Features, GroundTruth, Proposals
from daod.runtime import distributed
from daod.utils.settings import Fraction, PositiveInt, Settings

_BOX_WEIGHTS = (1.0, 1.0)


class RPNConfig(Settings, frozen=True, kw_only=True):
    anchors: AnchorConfig
    sampler: BoxSampler = BoxSampler(
        count=256, positive_fraction=0.5, background_below=0.3, object_from=0.7, best_match_too=True
    )
    train_candidates: PositiveInt = 2000  # the pre-NMS top k, per level
    train_proposals: PositiveInt = 2000  # the post-NMS top k, per image
    test_candidates: PositiveInt = 1000
    test_proposals: PositiveInt = 1000
    nms_threshold: Fraction = 0.7
    score_threshold: Fraction = 0.0


class RPN(nn.Module):
    def __init__(self, *, config: RPNConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.conv = Conv(channels, channels, 3)
        self.objectness = nn.Linear(channels, config.anchors.anchors_per_cell)
        self.deltas = nn.Linear(channels, config.anchors.anchors_per_cell * 4)
        for layer in (self.conv, self.objectness, self.deltas):
            init_normal(layer, 0.01)

    @torch.no_grad()
    def generate_proposals(self, features: Features, config: RPNConfig | None = None) -> Proposals:
        """Generate proposals, with the limits of `config` if it is given."""
        config = config or self.config
        pre_nms_topk = config.train_candidates if self.training else config.test_candidates
        post_nms_topk = config.train_proposals if self.training else config.test_proposals
        anchors = get_anchors_for_features(config.anchors, features)
        logits, deltas, anchor_indices, levels = self._predict_top_anchors(features, pre_nms_topk)

        boxes = box_ops.decode_boxes(deltas, anchors.boxes[anchor_indices], _BOX_WEIGHTS)
        boxes = box_ops.clip_boxes(boxes, features.image_sizes)
        scores = logits.float().sigmoid()
        is_candidate = box_ops.has_min_size(boxes, 1e-3) & (scores >= config.score_threshold)
        scores = torch.where(is_candidate, scores, -torch.inf)
        if isinstance(scores.shape[1], int):  # an export with symbolic sizes keeps P constant
            post_nms_topk = min(post_nms_topk, scores.shape[1])
        keep, counts = ops.segmented_nms(boxes, scores, levels, config.nms_threshold, post_nms_topk)
        valid = torch.arange(post_nms_topk, device=counts.device) < counts[:, None]
        return Proposals(torch.where(valid[..., None], box_ops.gather_rows(boxes, keep), 0), valid)

    def _predict_top_anchors(self, features: Features, topk: int) -> list[Tensor]:
        """Return the logits, deltas, anchor indices and levels of each level's `topk` anchors."""
        level_outputs = []
        level_offset = 0
        for level, feature_map in enumerate(features.maps):
            hidden = self.conv(feature_map, relu=True).permute(0, 2, 3, 1)
            logits = self.objectness(hidden).flatten(1)
            top_logits, top_indices = logits.topk(torch.sym_min(topk, logits.shape[1]))
            deltas = self.deltas(hidden).reshape(len(feature_map), -1, 4)
            top_deltas = box_ops.gather_rows(deltas, top_indices)
            levels = torch.full_like(top_indices, level)
            level_outputs.append((top_logits, top_deltas, top_indices + level_offset, levels))
            level_offset = level_offset + logits.shape[1]
        return [torch.cat(tensors, 1) for tensors in zip(*level_outputs, strict=True)]

    def predict_at_anchors(
        self, features: Features, anchors: Anchors, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits [B, S] and deltas [B, S, 4] of the anchors `indices` [B, S].

        `features` may have further images after the first B.
        """
        image_count, sample_count = indices.shape
        levels, cells, indices_in_cell = anchors.unravel_indices(indices.flatten())
        batch_indices = torch.arange(indices.numel(), device=indices.device) // sample_count
        rois = torch.cat([batch_indices[:, None], cells - 1, cells + 2], 1).float()
        # With one sample per bin, on the cells' centres, ROI Align is a gather over all levels.
        scales = [1.0] * len(features.maps)
        patches = ops.multiscale_roi_align(features.maps, rois, 3, scales, 1, True, levels=levels)

        coordinates = cells[:, :, None] + torch.arange(-1, 2, device=cells.device)
        is_inside = (coordinates >= 0) & (coordinates < anchors.grid_sizes[levels][:, :, None])
        patch_mask = is_inside[:, 1, :, None, None] & is_inside[:, 0, None, :, None]
        patches = (patches.permute(0, 2, 3, 1) * patch_mask).flatten(1)  # zero padding

        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = ops.linear(patches, weight, self.conv.bias, relu=True)
        logits = self.objectness(hidden).gather(1, indices_in_cell[:, None])
        cell_deltas = self.deltas(hidden).unflatten(1, (-1, 4))
        deltas = box_ops.gather_rows(cell_deltas, indices_in_cell[:, None])
        return logits.view(image_count, sample_count), deltas.view(image_count, sample_count, 4)

    def compute_losses(self, features: Features, gt: GroundTruth) -> dict[str, Tensor]:
        """Compute the objectness and box losses on the first `len(gt.boxes)` images."""
        anchors = get_anchors_for_features(self.config.anchors, features)
        sample = self.config.sampler(anchors.boxes, gt)
        logits, deltas = self.predict_at_anchors(features, anchors, sample.indices)
        is_sampled = sample.gt_labels >= 0
        normalizer = distributed.compute_loss_normalizer(is_sampled.sum())
        objectness_loss = F.binary_cross_entropy_with_logits(
            logits.float(), (sample.gt_labels > 0).float(), is_sampled.float(), reduction="sum"
        )
        box_loss = box_ops.compute_box_regression_loss(deltas, sample, _BOX_WEIGHTS)
        return {"rpn_class": objectness_loss / normalizer, "rpn_box": box_loss / normalizer}
