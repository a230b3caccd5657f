"""The interface of a detector, and the code that all detector families share.

Shape letters are those of `daod.detector.structures`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from daod.data import NO_MATCH, match_class_names
from daod.data.intensity import IntensityMapping
from daod.detector.backbones.base import Backbone
from daod.detector.boxes import rescale_boxes
from daod.detector.config import BaseDetectorConfig
from daod.detector.inputs import ImageInput, compute_pixel_mask, get_image_list
from daod.detector.limits import predict_with_adaptive_limits
from daod.detector.prediction import Prediction, predict_inputs
from daod.detector.source_statistics import SourceStatistics
from daod.detector.structures import (
    DetectorOutput,
    Features,
    GroundTruth,
    PaddedDetections,
    Proposals,
)
from daod.runtime.device import autocast


class Detector(nn.Module, ABC):
    """An object detector whose label `i` is the class `classes[i - 1]`.

    A family implements `compute_losses` and `predict_padded`. They and `extract_features` take
    padded batches of resized images, must not synchronize with the device, and must not have
    data-dependent shapes. A family whose loss does either clears `is_capturable`.

    Attributes:
        class_layers: the layers with per-class outputs, and their number of outputs per class.
            `match_class_rows` defines the order of their rows.
        is_capturable: whether a training step can be a CUDA graph.
        has_unused_parameters: whether a trainable parameter may get no gradient in a step.
        instance_channels: F, or None for a detector with no per-box features. A detector that sets
            it implements `generate_proposals`, `extract_box_features` and `classify_boxes`.
        intensity: the mappings from high-bit-depth images to RGB: the target's, then the source's.
        pretrained_modules: the names of the submodules that started from pretrained weights.
        max_detections: a fixed limit per image, from `limits.set_max_detections`.
        source_statistics: of the training set, or None if the model file has none.
        calibrated_thresholds: the score thresholds from `daod calibrate`, by class name. Training
            mode and `load_state_dict` discard them, because they hold for one set of weights.
    """

    class_layers: Mapping[str, int] = {}
    is_capturable: ClassVar[bool] = True
    has_unused_parameters: ClassVar[bool] = False
    instance_channels: int | None = None
    mean: Tensor
    std: Tensor

    def __init__(
        self, *, config: BaseDetectorConfig, classes: Sequence[str], backbone: Backbone
    ) -> None:
        super().__init__()
        self.config = config
        self.classes = tuple(classes)
        self.intensity: tuple[IntensityMapping, ...] = ()
        self.pretrained_modules: list[str] = []
        self.max_detections: int | None = None
        self.source_statistics: SourceStatistics | None = None
        self.calibrated_thresholds: dict[str, float] = {}
        self.register_load_state_dict_post_hook(_discard_calibrated_thresholds)
        self.backbone = backbone
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1))

    def extract_features(self, images: Tensor, image_sizes: Tensor) -> Features:
        """Run the backbone.

        Args:
            images: [B, 3, H, W], RGB in 0..1.
            image_sizes: [B, 2], each image's (height, width) before padding.
        """
        maps = self.backbone(self.normalize_images(images, image_sizes))
        padded_size = images.shape[2], images.shape[3]
        return Features(maps, self.backbone.strides, image_sizes, padded_size)

    @abstractmethod
    def compute_losses(self, features: Features, targets: GroundTruth) -> DetectorOutput:
        """Compute the detection losses, and the instance features if the family has any.

        Args:
            features: of the images in `targets`. Domain-adversarial methods append further images,
                which get no loss.
            targets: the boxes and labels.
        """

    @abstractmethod
    def predict_padded(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> PaddedDetections:
        """Return each image's top `max_detections` detections above `score_threshold`."""

    def predict_class_scores(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> tuple[Tensor, Tensor]:
        """Return boxes [B, D, 4], and every class's score [B, D, K], which is 0 for padding.

        By default they are those of `predict_padded`, with one nonzero score per box.
        """
        detections = self.predict_padded(
            features, score_threshold=score_threshold, max_detections=max_detections
        )
        labels = torch.arange(1, len(self.classes) + 1, device=self.device)
        scores = torch.where(detections.compute_valid_mask(), detections.scores, 0)
        return detections.boxes, (detections.labels[..., None] == labels) * scores[..., None]

    def generate_proposals(self, features: Features) -> Proposals:
        raise NotImplementedError

    def extract_box_features(self, features: Features, boxes: Tensor) -> Tensor:
        """Return the instance features [B, S, F] of `boxes` [B, S, 4]."""
        raise NotImplementedError

    def classify_boxes(self, features: Features, boxes: Tensor) -> Tensor:
        """Return the class logits [B, S, K + 1] of `boxes` [B, S, 4], background first."""
        raise NotImplementedError

    def disable_class(self, label: int) -> None:
        """Change the weights in place, so that the class `label` is never detected."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def get_detection_limit(self) -> int:
        return self.max_detections or self.config.get_detection_limit()

    def get_class_thresholds(self, override: float | None, default: float) -> list[float]:
        """Return the minimum score of each class, in the order of `classes`.

        That is `override` unless it is None, then the calibrated threshold, then `default`.
        """
        if override is not None:
            return [override] * len(self.classes)
        return [self.calibrated_thresholds.get(name, default) for name in self.classes]

    def train(self, mode: bool = True) -> Self:
        if mode:
            _discard_calibrated_thresholds(self)
        return super().train(mode)

    def set_config(self, config: BaseDetectorConfig) -> None:
        """Replace the config with one of the same architecture, in the submodules too."""
        self.config = config

    def mark_backbone_pretrained(self) -> None:
        """Freeze the backbone's early layers, and add it to `pretrained_modules`."""
        self.backbone.freeze_early_layers()
        self.pretrained_modules += [f"backbone.{name}" for name in self.backbone.pretrained_modules]

    def is_pretrained_parameter(self, name: str) -> bool:
        """Return whether the parameter `name` trains at the learning rate of pretrained layers."""
        return name.startswith(tuple(f"{module}." for module in self.pretrained_modules))

    def match_class_rows(
        self, initial: "Detector", row_count: int, initial_row_count: int
    ) -> dict[int, int]:
        """Map the rows of one of `class_layers` to those with the same meaning in `initial`.

        By default the classes are the last rows, after any background row.
        """
        offset = row_count - len(self.classes)
        rows = {row: row for row in range(offset)}
        for index, match in enumerate(match_class_names(self.classes, initial.classes)):
            if match != NO_MATCH:
                rows[offset + index] = offset + match
        return rows

    def normalize_images(self, images: Tensor, image_sizes: Tensor) -> Tensor:
        """Standardize `images` [B, 3, H, W], and set their padding to 0."""
        pixel_mask = compute_pixel_mask(image_sizes, (images.shape[2], images.shape[3]))
        images = images.contiguous(memory_format=torch.channels_last)
        return (images - self.mean).div_(self.std).mul_(pixel_mask[:, None])

    def forward(self, images: Tensor, image_sizes: Tensor) -> PaddedDetections:
        return self.predict_padded(
            self.extract_features(images, image_sizes),
            score_threshold=self.config.get_score_threshold(),
            max_detections=self.get_detection_limit(),
        )

    @torch.no_grad()
    def predict(
        self,
        images: Sequence[ImageInput] | ImageInput,
        *,
        precision: str = "fp32",
        score_threshold: float | None = None,
        tile: str | int = "auto",
    ) -> list[Prediction]:
        """Detect objects in images of any size, in eval mode whatever the module's mode.

        Args:
            images: each is a float RGB tensor [3, H, W] in 0..1, or else a path, a Pillow image, an
                array [H, W] or [H, W, bands] or an integer tensor [bands, H, W], which is converted
                with `intensity` and resized as in `daod predict`.
            precision: "fp32", "bf16", "fp16" or "auto".
            score_threshold: the minimum score. By default each class's calibrated threshold, or
                else the config's.
            tile: "auto" tiles an image if shrinking it would lose its objects, and "off" never
                does. An integer is the side of a tile, in pixels of the image.

        Returns:
            For each image, "boxes" [N, 4] in its own pixels, "scores" [N] and "labels" [N], by
            descending score and on the detector's device. Its `names` are the class names.
        """
        images = get_image_list(images)
        return predict_inputs(
            self, images, precision=precision, score_threshold=score_threshold, tile=tile
        )

    @torch.no_grad()
    def predict_batch(
        self,
        images: Tensor,
        image_sizes: Tensor,
        original_sizes: Tensor,
        *,
        precision: str = "fp32",
        score_threshold: float | None = None,
    ) -> list[dict[str, Tensor]]:
        """Like `predict`, for a padded batch of resized images.

        Args:
            images: [B, 3, H, W], RGB in 0..1.
            image_sizes: [B, 2], each image's (height, width) before padding.
            original_sizes: [B, 2], its (height, width) before resizing.
        """
        image_sizes, original_sizes = image_sizes.to(self.device), original_sizes.to(self.device)
        was_training = self.training
        self.eval()
        try:
            with autocast(self.device, precision):
                detections = predict_with_adaptive_limits(
                    self, images, image_sizes, score_threshold
                )
        finally:
            self.train(was_training)
        boxes = rescale_boxes(detections.boxes, image_sizes, original_sizes)
        fields = {"boxes": boxes, "scores": detections.scores, "labels": detections.labels}
        return [
            {name: values[index, :count] for name, values in fields.items()}
            for index, count in enumerate(detections.counts.tolist())
        ]


def _discard_calibrated_thresholds(detector: Detector, *_: object) -> None:
    detector.calibrated_thresholds = {}
