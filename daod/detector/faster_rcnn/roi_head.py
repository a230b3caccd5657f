"""The box head: ROI Align, two fully connected layers, and the class and box predictors."""

from typing import Annotated

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod import ops
from daod.detector import boxes as box_ops
from daod.detector.config import DEFAULT_DETECTION_LIMIT, DEFAULT_SCORE_THRESHOLD
from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.detector.layers import Linear, init_normal
from daod.detector.structures import (
    Features,
    GroundTruth,
    PaddedDetections,
    Proposals,
    SampledBoxes,
)
from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.settings import Fraction, PositiveFloat, PositiveInt, Settings


def build_roi_sampler(count: int) -> BoxSampler:
    """Return Faster R-CNN's proposal sampler, with `count` boxes per image."""
    return BoxSampler(count=count, positive_fraction=0.25, background_below=0.5, object_from=0.5)


class ROIConfig(Settings, frozen=True, kw_only=True):
    sampler: BoxSampler = build_roi_sampler(512)
    width: PositiveInt = 1024  # of the two fully connected layers
    dropout: Fraction = 0.0
    levels: PositiveInt = 4  # the number of feature maps to pool from, finest first
    canonical_size: PositiveInt = 224  # boxes from this size up to twice it use stride 16
    resolution: Annotated[int, msgspec.Meta(ge=1, le=64)] = 7
    sampling_ratio: Annotated[int, msgspec.Meta(le=64)] = 2
    aligned: bool = False
    box_weights: tuple[PositiveFloat, PositiveFloat] = (10.0, 5.0)  # of the centre and size deltas
    score_threshold: Fraction = DEFAULT_SCORE_THRESHOLD
    nms_threshold: Fraction = 0.5
    detections: PositiveInt = DEFAULT_DETECTION_LIMIT  # the maximum per image


class ROIHead(nn.Module):
    def __init__(self, *, config: ROIConfig, channels: int, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.fc6 = Linear(config.resolution**2 * channels, config.width)
        self.fc7 = Linear(config.width, config.width)
        self.logits = Linear(config.width, class_count + 1)
        self.deltas = Linear(config.width, (class_count + 1) * 4)
        init_normal(self.logits, 0.01)
        init_normal(self.deltas, 0.001)

    def load_fc_layers(self, fc6: nn.Module, fc7: nn.Module) -> None:
        """Copy two layers whose input is flattened as [C, H, W]. This head's is [H, W, C]."""
        width, resolution = self.config.width, self.config.resolution
        for layer, source, cell_count in ((self.fc6, fc6, resolution**2), (self.fc7, fc7, 1)):
            state = source.state_dict()
            if state["weight"].flatten(1).shape != layer.weight.shape:
                raise UserError(
                    f"detector.roi.width ({width}) and detector.roi.resolution ({resolution}) do "
                    "not match the pretrained fc6 and fc7. Keep the model's defaults."
                )
            weight = state["weight"].reshape(width, -1, cell_count).transpose(1, 2)
            layer.load_state_dict({"weight": weight.flatten(1), "bias": state["bias"]})

    def sample_boxes(self, proposals: Proposals, gt: GroundTruth) -> SampledBoxes:
        """Sample from the proposals and the ground-truth boxes.

        An unlabelled image gets a uniform sample of its proposals.
        """
        boxes = torch.cat([proposals.boxes, gt.boxes], 1)
        valid = torch.cat([proposals.valid, gt.labels > 0], 1)
        return self.config.sampler(boxes, gt, valid)

    def extract_box_features(self, features: Features, boxes: Tensor) -> Tensor:
        """Return the features [B, S, F] of `boxes` [B, S, 4] in the first B images."""
        config = self.config
        image_count, box_count = boxes.shape[:2]
        batch_indices = torch.arange(image_count, device=boxes.device, dtype=boxes.dtype)
        batch_indices = batch_indices[:, None, None].expand(-1, box_count, 1)
        rois = torch.cat([batch_indices, boxes], 2).flatten(0, 1)
        x = ops.multiscale_roi_align(
            features.maps[: config.levels],
            rois,
            config.resolution,
            [1 / stride for stride in features.strides[: config.levels]],
            config.sampling_ratio,
            config.aligned,
            canonical_size=config.canonical_size,
        )
        x = x.permute(0, 2, 3, 1).flatten(1)
        for layer in (self.fc6, self.fc7):
            x = layer(x.flatten(0, -2), relu=True).unflatten(0, (image_count, box_count))
            x = distributed.apply_dropout(x, config.dropout, self.training)
        return x

    def predict_logits_and_deltas(self, box_features: Tensor) -> tuple[Tensor, Tensor]:
        """Map `box_features` [..., F] to logits [..., K + 1] and deltas [..., K + 1, 4]."""
        return self.logits(box_features), self.deltas(box_features).unflatten(-1, (-1, 4))

    def compute_losses(
        self, box_features: Tensor, sample: SampledBoxes, incomplete: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Compute the classification and box losses.

        Args:
            box_features: [B, S, F], of the boxes in `sample`.
            incomplete: [B, K], the classes that may have unlabelled objects in each image.
                Predicting one of them for a background box is not penalized.
        """
        logits, deltas = self.predict_logits_and_deltas(box_features.flatten(0, 1))
        gt_labels = sample.gt_labels.flatten()
        if incomplete is not None:
            is_allowed = incomplete[:, None] & (sample.gt_labels == 0)[..., None]
            logits = _merge_into_background(logits.float(), is_allowed.flatten(0, 1))
        normalizer = distributed.compute_loss_normalizer((gt_labels >= 0).sum())
        class_loss = F.cross_entropy(logits.float(), gt_labels, ignore_index=-1, reduction="sum")
        gt_class_deltas = box_ops.gather_rows(deltas, gt_labels.clamp(min=0)[:, None])
        box_loss = box_ops.compute_box_regression_loss(
            gt_class_deltas.view_as(sample.boxes), sample, self.config.box_weights
        )
        return {"roi_class": class_loss / normalizer, "roi_box": box_loss / normalizer}

    def predict_padded(
        self,
        features: Features,
        proposals: Proposals,
        *,
        score_threshold: float,
        max_detections: int,
    ) -> PaddedDetections:
        """Classify and regress `proposals`, and apply per-class NMS."""
        box_features = self.extract_box_features(features, proposals.boxes)
        logits, deltas = self.predict_logits_and_deltas(box_features)
        scores = logits.float().softmax(-1)[..., 1:]  # [B, P, K]
        boxes = box_ops.decode_boxes(
            deltas[:, :, 1:], proposals.boxes[:, :, None], self.config.box_weights
        )
        boxes = box_ops.clip_boxes(boxes.flatten(1, 2), features.image_sizes)

        labels = torch.arange(1, scores.shape[2] + 1, device=scores.device)
        labels = labels.expand_as(scores).flatten(1)
        is_nonempty = box_ops.has_min_size(boxes, 1e-2).view_as(scores)
        scores = torch.where(proposals.valid[..., None] & is_nonempty, scores, -torch.inf)
        scores = scores.flatten(1)
        keep, counts = ops.segmented_nms(
            boxes, scores, labels, self.config.nms_threshold, max_detections, score_threshold
        )
        return PaddedDetections(
            box_ops.gather_rows(boxes, keep), scores.gather(1, keep), labels.gather(1, keep), counts
        )


def _merge_into_background(logits: Tensor, is_merged: Tensor) -> Tensor:
    """Move the probability of the classes `is_merged` [N, K] to column 0 of `logits` [N, K + 1]."""
    background_logits, class_logits = logits[:, :1], logits[:, 1:]
    merged_logits = class_logits.masked_fill(~is_merged, -torch.inf)
    background_logits = torch.cat([background_logits, merged_logits], 1).logsumexp(1, True)
    return torch.cat([background_logits, class_logits.masked_fill(is_merged, -torch.inf)], 1)
