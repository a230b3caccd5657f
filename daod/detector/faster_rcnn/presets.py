"""The named Faster R-CNN models."""

from daod.detector.faster_rcnn.anchors import AnchorConfig
from daod.detector.faster_rcnn.model import DetectorConfig
from daod.detector.faster_rcnn.roi_head import ROIConfig, build_roi_sampler
from daod.detector.faster_rcnn.rpn import RPNConfig


def _build_small_config(backbone: str, *, head_width: int, roi_count: int) -> DetectorConfig:
    sampler = build_roi_sampler(roi_count)
    return DetectorConfig(
        backbone=backbone,
        rpn=RPNConfig(
            anchors=AnchorConfig(sizes=((16, 28), (48, 80), (128, 208))),
            train_candidates=600,
            train_proposals=300,
            test_candidates=600,
            test_proposals=300,
        ),
        roi=ROIConfig(sampler=sampler, width=head_width, levels=3, canonical_size=96),
    )


FASTER_RCNN_MODELS = {
    "vgg16": DetectorConfig(
        backbone="vgg16",
        rpn=RPNConfig(
            anchors=AnchorConfig(sizes=((128, 256, 512),), offset=0.5),
            train_candidates=12000,
            test_candidates=6000,
            test_proposals=300,
        ),
        roi=ROIConfig(
            sampler=build_roi_sampler(128),
            width=4096,
            dropout=0.5,
            levels=1,
            aligned=True,
            nms_threshold=0.3,
        ),
    ),
    "r50-fpn": DetectorConfig(
        backbone="resnet50",
        rpn=RPNConfig(anchors=AnchorConfig(sizes=((32,), (64,), (128,), (256,), (512,)))),
    ),
    "r18-fpn": _build_small_config("resnet18", head_width=256, roi_count=128),
    "dinov2": _build_small_config("dinov2", head_width=256, roi_count=128),
    "tiny-fpn": _build_small_config("tiny", head_width=128, roi_count=64),
}
