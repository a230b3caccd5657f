"""Faster R-CNN and its config."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from daod.detector.backbones.base import Backbone
from daod.detector.backbones.building import build_backbone, create_classifier
from daod.detector.config import BaseDetectorConfig
from daod.detector.faster_rcnn.roi_head import ROIConfig, ROIHead
from daod.detector.faster_rcnn.rpn import RPN, RPNConfig
from daod.detector.protocol import Detector
from daod.detector.structures import (
    DetectorOutput,
    Features,
    GroundTruth,
    PaddedDetections,
    Proposals,
)
from daod.utils.errors import UserError

_PROPOSALS_PER_DETECTION = 3  # post-NMS top k / detections per image
_PRE_TO_POST_NMS_RATIO = 2
_DISABLED_LOGIT_OFFSET = -10.0  # from the background's logit, for a score below 0.0001


class DetectorConfig(BaseDetectorConfig, frozen=True, kw_only=True, tag="faster_rcnn"):
    """The config of Faster R-CNN."""

    rpn: RPNConfig
    roi: ROIConfig = ROIConfig()

    def build_model(self, classes: Sequence[str], weights: str) -> "FasterRCNN":
        classifier = create_classifier(self.backbone, weights)
        backbone = build_backbone(self.backbone, classifier)
        detector = FasterRCNN(config=self, classes=classes, backbone=backbone)
        if weights != "random":
            detector.mark_backbone_pretrained()
            if self.backbone == "vgg16":  # its fully connected layers initialize the box head
                detector.roi.load_fc_layers(classifier.pre_logits.fc1, classifier.pre_logits.fc2)
                detector.pretrained_modules += ["roi.fc6", "roi.fc7"]
        return detector

    def has_pretrained_weights(self) -> bool:
        return self.backbone != "tiny"

    def get_anchor_sizes(self) -> tuple[tuple[float, ...], ...]:
        return self.rpn.anchors.sizes

    def build_anchor_overrides(self, sizes: Sequence[Sequence[float]]) -> dict[str, Any]:
        return {"rpn": {"anchors": {"sizes": sizes}}}

    def get_score_threshold(self) -> float:
        return self.roi.score_threshold

    def get_detection_limit(self) -> int:
        return self.roi.detections

    def build_limit_overrides(self, detection_limit: int) -> dict[str, Any]:
        """Increasing the detections per image also increases the RPN's pre- and post-NMS top k."""
        roi = {"detections": detection_limit}
        if detection_limit <= self.roi.detections:
            return {"roi": roi}
        post_nms_top_k = _PROPOSALS_PER_DETECTION * detection_limit
        pre_nms_top_k = _PRE_TO_POST_NMS_RATIO * post_nms_top_k
        minimums = {
            "train_candidates": pre_nms_top_k,
            "train_proposals": post_nms_top_k,
            "test_candidates": pre_nms_top_k,
            "test_proposals": post_nms_top_k,
        }
        rpn = {key: value for key, value in minimums.items() if value > getattr(self.rpn, key)}
        return {"rpn": rpn, "roi": roi}


class FasterRCNN(Detector):
    """Faster R-CNN (Ren, He, Girshick and Sun, NIPS 2015) with fixed shapes."""

    class_layers: Mapping[str, int] = {"roi.logits": 1, "roi.deltas": 4}
    config: DetectorConfig

    def __init__(
        self, *, config: DetectorConfig, classes: Sequence[str], backbone: Backbone
    ) -> None:
        super().__init__(config=config, classes=classes, backbone=backbone)
        if len(config.rpn.anchors.sizes) != len(backbone.strides):
            raise UserError(
                f"detector.rpn.anchors.sizes has {len(config.rpn.anchors.sizes)} lists, but needs "
                f"one for each of {len(backbone.strides)} levels."
            )
        self.instance_channels = config.roi.width
        self.rpn = RPN(config=config.rpn, channels=backbone.channels)
        self.roi = ROIHead(config=config.roi, channels=backbone.channels, class_count=len(classes))

    def compute_losses(self, features: Features, targets: GroundTruth) -> DetectorOutput:
        proposals = self.generate_proposals(features.select_images(slice(len(targets.boxes))))
        sample = self.roi.sample_boxes(proposals, targets)
        box_features = self.extract_box_features(features, sample.boxes)

        labelled_targets = targets.select_labelled()
        labelled = slice(len(labelled_targets.boxes))
        labelled_features = box_features[labelled] if targets.unlabelled_count else box_features
        losses = self.rpn.compute_losses(features, labelled_targets)
        losses |= self.roi.compute_losses(
            labelled_features, sample.select_images(labelled), labelled_targets.incomplete
        )
        return DetectorOutput(losses, box_features, sample.gt_labels >= 0)

    def predict_padded(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> PaddedDetections:
        config = self.config
        if max_detections > config.roi.detections:
            config = config.with_overrides(config.build_limit_overrides(max_detections))
        proposals = self.rpn.generate_proposals(features, config.rpn)
        return self.roi.predict_padded(
            features, proposals, score_threshold=score_threshold, max_detections=max_detections
        )

    def generate_proposals(self, features: Features) -> Proposals:
        return self.rpn.generate_proposals(features)

    def extract_box_features(self, features: Features, boxes: Tensor) -> Tensor:
        return self.roi.extract_box_features(features, boxes)

    def classify_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        return self.roi.logits(self.extract_box_features(features, boxes))

    @torch.no_grad()
    def disable_class(self, label: int) -> None:
        classifier = self.roi.logits
        classifier.weight[label] = classifier.weight[0]
        classifier.bias[label] = classifier.bias[0] + _DISABLED_LOGIT_OFFSET

    def set_config(self, config: BaseDetectorConfig) -> None:
        super().set_config(config)
        self.rpn.config = self.config.rpn
        self.roi.config = self.config.roi
