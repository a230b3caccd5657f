"""The ensemble detector and its config.

Shape letters are those of `daod.detector.structures`, with M members.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone
from daod.detector.boxes import gather_rows
from daod.detector.config import DEFAULT_DETECTION_LIMIT, FAMILY_KEY, BaseDetectorConfig
from daod.detector.ensemble.crop_classifier import CropClassifier, CropClassifierConfig
from daod.detector.ensemble.fusion import fuse_padded_detections, suppress_detections
from daod.detector.ensemble.views import (
    ViewConfig,
    compute_size_ranges,
    render_view,
    restore_boxes,
)
from daod.detector.protocol import Detector
from daod.detector.structures import DetectorOutput, Features, GroundTruth, PaddedDetections
from daod.utils.errors import UserError
from daod.utils.settings import Fraction, PositiveInt, Settings

_MIN_MEMBER_SCORE = 0.01
_CROP_PIXEL_COST = 3  # ViT-B's time per pixel, over that of DETR or ViT-S
_CANDIDATES_PER_DETECTION = 2  # an object may have several classes before the crop classifier


class MemberConfig(Settings, frozen=True, kw_only=True):
    name: str
    detector: dict[str, Any]  # the config, of any family
    classes: tuple[str, ...]
    views: Annotated[tuple[ViewConfig, ...], msgspec.Meta(min_length=1)]
    # For each of the ensemble's classes, the indices in `classes` that correspond to it, and the
    # member's weight in the fusion.
    class_indices: tuple[tuple[int, ...], ...]
    class_weights: tuple[Fraction, ...]


class EnsembleConfig(BaseDetectorConfig, frozen=True, kw_only=True, tag="ensemble"):
    """The config of an ensemble. Its views are scaled by `size / base_size`."""

    backbone: str = "ensemble"
    base_size: PositiveInt
    members: Annotated[tuple[MemberConfig, ...], msgspec.Meta(min_length=1)]
    classifier: CropClassifierConfig | None = None
    score_threshold: Fraction = _MIN_MEMBER_SCORE
    detections: PositiveInt = DEFAULT_DETECTION_LIMIT

    def build_model(self, classes: Sequence[str], weights: str) -> "Ensemble":
        from daod.detector.building import parse_detector_config

        members = [
            parse_detector_config(member.detector).build_model(member.classes, "random")
            for member in self.members
        ]
        classifier = None
        if self.classifier:
            classifier = CropClassifier(
                config=self.classifier, class_count=len(classes), weights="random"
            )
        return Ensemble(config=self, classes=classes, members=members, classifier=classifier)

    def compute_cost(self, width: int, height: int) -> float:
        """Return the number of pixels that the networks process for one image, as a cost."""
        input_width, input_height = self.compute_input_size(width, height)
        cost = 0.0
        for member in self.members:
            for view in member.views:
                if member.detector.get(FAMILY_KEY) == self.__struct_config__.tag:
                    nested = msgspec.convert(member.detector, EnsembleConfig)
                    cost += nested.compute_cost(width, height)
                else:
                    cost += input_width * input_height * (view.size / self.base_size) ** 2
        if self.classifier:
            crop_pixels = self.classifier.crop_count * self.classifier.crop_size**2
            cost += _CROP_PIXEL_COST * crop_pixels
        return cost

    def get_score_threshold(self) -> float:
        return self.score_threshold

    def get_detection_limit(self) -> int:
        return self.detections

    def build_limit_overrides(self, detection_limit: int) -> dict[str, Any]:
        return {"detections": detection_limit}


class _Pixels(Backbone):
    channels = 3
    strides = (1,)


class Ensemble(Detector):
    """Fuses its members' detections in several views, and classifies the top objects again.

    It is assembled from trained detectors, and has no loss of its own.
    """

    config: EnsembleConfig
    class_weights: Tensor  # [M, K + 1]

    def __init__(
        self,
        *,
        config: EnsembleConfig,
        classes: Sequence[str],
        members: Sequence[Detector],
        classifier: CropClassifier | None = None,
    ) -> None:
        super().__init__(config=config, classes=classes, backbone=_Pixels())
        self.members = nn.ModuleList(
            _Member(detector=detector, config=member_config, base_size=config.base_size)
            for detector, member_config in zip(members, config.members, strict=True)
        )
        self.classifier = classifier
        weights = torch.tensor([member.class_weights for member in config.members])
        # Label 0 is an object of an unknown class.
        class_weights = torch.cat([weights.amax(1, keepdim=True), weights], 1)
        self.register_buffer("class_weights", class_weights, persistent=False)

    def extract_features(self, images: Tensor, image_sizes: Tensor) -> Features:
        """Return the images themselves, as each member has its own features."""
        return Features([images], (1,), image_sizes, (images.shape[2], images.shape[3]))

    def compute_losses(self, features: Features, targets: GroundTruth) -> DetectorOutput:
        raise UserError("An ensemble cannot be trained. Pass it as --teacher.")

    def predict_padded(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> PaddedDetections:
        detections = self.fuse_members(features, max_detections)
        boxes, scores, labels, _ = detections
        if self.classifier is not None:
            boxes, scores, labels = self.classifier(features.maps[0], detections)
        return suppress_detections(
            boxes,
            scores * (labels > 0),
            labels,
            max_detections=max_detections,
            score_threshold=score_threshold,
        )

    def fuse_members(self, features: Features, max_detections: int) -> PaddedDetections:
        """Return the members' fused detections, with the label 0 for an unknown class."""
        limit = _CANDIDATES_PER_DETECTION * max_detections
        detections = [
            member(features.maps[0], features.image_sizes, max_detections)
            for member in self.members
        ]
        return fuse_padded_detections(detections, limit, class_weights=self.class_weights)


class _Member(nn.Module):
    """A detector with test-time augmentation, whose classes are mapped to the ensemble's."""

    class_map: Tensor  # [the member's classes, K + 1]
    size_ranges: Tensor | None

    def __init__(self, *, detector: Detector, config: MemberConfig, base_size: int) -> None:
        super().__init__()
        self.detector, self.views, self.base_size = detector, config.views, base_size
        class_map = torch.zeros(len(config.classes), len(config.class_indices) + 1)
        for label, indices in enumerate(config.class_indices, 1):
            class_map[list(indices), label] = 1
        class_map[:, 0] = class_map.sum(1) == 0
        self.register_buffer("class_map", class_map, persistent=False)
        scales = [view.size / base_size for view in config.views]
        size_ranges = compute_size_ranges(detector.config, scales)
        self.register_buffer("size_ranges", size_ranges, persistent=False)

    def forward(self, images: Tensor, image_sizes: Tensor, max_detections: int) -> PaddedDetections:
        per_view = [
            self._predict_view(images, image_sizes, view, max_detections) for view in self.views
        ]
        limit = _CANDIDATES_PER_DETECTION * max_detections
        return fuse_padded_detections(per_view, limit, size_ranges=self.size_ranges)

    def _predict_view(
        self, images: Tensor, image_sizes: Tensor, view: ViewConfig, max_detections: int
    ) -> PaddedDetections:
        view_images, view_sizes = render_view(images, image_sizes, view, self.base_size)
        features = self.detector.extract_features(view_images, view_sizes)
        boxes, probabilities = self.detector.predict_class_scores(
            features, score_threshold=_MIN_MEMBER_SCORE, max_detections=max_detections
        )
        boxes = restore_boxes(boxes, view_sizes, image_sizes, view.flip)
        # A sum, not a matrix product, so that autocast does not round the scores.
        class_scores = (probabilities[..., None] * self.class_map).sum(2).clamp(max=1)
        label_count = class_scores.shape[2]
        limit = min(_CANDIDATES_PER_DETECTION * max_detections, boxes.shape[1] * label_count)
        scores, indices = class_scores.flatten(1).topk(limit, 1)
        return PaddedDetections(
            gather_rows(boxes, indices // label_count),
            scores,
            indices % label_count,
            (scores > _MIN_MEMBER_SCORE).sum(1),
        )
