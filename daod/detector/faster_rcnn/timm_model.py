"""Faster R-CNN on any timm backbone: `--model timm:NAME`."""

from collections.abc import Sequence

import msgspec

from daod.detector.backbones.building import create_classifier
from daod.detector.backbones.timm_fpn import PyramidConfig, TimmFPN
from daod.detector.backbones.timm_registry import TIMM_PREFIX, get_pretrained_config
from daod.detector.backbones.timm_trunk import get_dynamic_size_options
from daod.detector.backbones.weights import get_hub_repository, get_timm_name
from daod.detector.faster_rcnn.model import DetectorConfig, FasterRCNN
from daod.detector.faster_rcnn.presets import FASTER_RCNN_MODELS


class TimmDetectorConfig(DetectorConfig, frozen=True, kw_only=True, tag="timm_faster_rcnn"):
    """The config of a Faster R-CNN whose `backbone` is `timm:NAME`."""

    fpn: PyramidConfig = PyramidConfig()

    def build_model(self, classes: Sequence[str], weights: str) -> FasterRCNN:
        options = get_dynamic_size_options(get_timm_name(self.backbone))
        classifier = create_classifier(self.backbone, weights, **options)
        backbone = TimmFPN(classifier=classifier, config=self.fpn)
        detector = FasterRCNN(config=self, classes=classes, backbone=backbone)
        if weights == "random":
            backbone.trunk.calibrate_batch_norms()
        else:
            detector.mark_backbone_pretrained()
        return detector

    def has_pretrained_weights(self) -> bool:
        return bool(get_hub_repository(self.backbone))


def get_timm_config(name: str) -> TimmDetectorConfig:
    """Return the config of timm's model `name`, with its normalization and r18-fpn's heads."""
    pretrained_config = get_pretrained_config(name)
    if pretrained_config.tag:  # timm's default tag can change, and with it the architecture
        name = f"{name.partition('.')[0]}.{pretrained_config.tag}"
    settings = msgspec.structs.asdict(FASTER_RCNN_MODELS["r18-fpn"])
    settings["backbone"] = TIMM_PREFIX + name
    settings["mean"] = tuple(map(float, pretrained_config.mean))
    settings["std"] = tuple(map(float, pretrained_config.std))
    return TimmDetectorConfig(**settings)
