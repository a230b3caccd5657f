"""Converting between torchvision's Faster R-CNN and daod's."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from daod.detector.backbones.building import FPN_CONFIGS
from daod.detector.backbones.convolutional import ResNetFPN
from daod.detector.faster_rcnn.anchors import AnchorConfig
from daod.detector.faster_rcnn.model import DetectorConfig, FasterRCNN
from daod.detector.faster_rcnn.roi_head import ROIConfig
from daod.detector.faster_rcnn.rpn import RPNConfig
from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.detector.layers import FoldedConv
from daod.detector.protocol import Detector
from daod.utils.errors import UserError
from daod.utils.geometry import PAD_MULTIPLE


def from_torchvision(model: nn.Module, classes: Sequence[str] | None = None) -> FasterRCNN:
    """Copy a `fasterrcnn_resnet50_fpn`, with its image sizes, anchors and thresholds.

    Args:
        model: torchvision's model.
        classes: the names of its labels from 1. By default a label's name is its number.

    Returns:
        A detector on the model's device, in eval mode and with frozen batch norms.
    """
    tv_model: Any = model
    _check_supported(tv_model)
    predictor = tv_model.roi_heads.box_predictor
    class_count = predictor.cls_score.out_features - 1
    classes = [str(label + 1) for label in range(class_count)] if classes is None else classes
    if len(classes) != class_count:
        raise UserError(
            f"classes has {len(classes)} names, but the model has {class_count} foreground classes."
        )

    backbone = ResNetFPN(
        resnet=copy.deepcopy(tv_model.backbone.body), **FPN_CONFIGS["resnet50"]._asdict()
    )
    backbone.freeze_early_layers()
    detector = FasterRCNN(config=_convert_config(tv_model), classes=classes, backbone=backbone)
    for layer, torchvision_layer in _pair_layers(detector, tv_model):
        _copy_layer(torchvision_layer, layer)
    detector.roi.load_fc_layers(tv_model.roi_heads.box_head.fc6, tv_model.roi_heads.box_head.fc7)
    device = predictor.cls_score.weight.device
    return detector.to(device, torch.float32).to(memory_format=torch.channels_last).eval()


def to_torchvision(detector: Detector) -> nn.Module:
    """Copy an r50-fpn into a `fasterrcnn_resnet50_fpn`, on the same device and in eval mode."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    arguments = get_torchvision_arguments(detector)
    tv_model = fasterrcnn_resnet50_fpn(
        rpn_anchor_generator=AnchorGenerator(**arguments["anchors"]),
        box_roi_pool=MultiScaleRoIAlign(**arguments["pooling"]),
        **arguments["arguments"],
    )
    faster_rcnn: Any = detector
    body, head = tv_model.backbone.body, tv_model.roi_heads.box_head
    with torch.no_grad():
        stages = [body.layer1, body.layer2, body.layer3, body.layer4]
        folded_convs = [
            layer for layer in detector.backbone.modules() if isinstance(layer, FoldedConv)
        ]
        layers = [body.conv1, body.bn1, *nn.ModuleList(stages).modules()]
        convs = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
        norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
        for folded_conv, conv, norm in zip(folded_convs, convs, norms, strict=True):
            conv.weight.copy_(folded_conv.weight)
            norm.weight.copy_(folded_conv.scale)
            norm.bias.copy_(folded_conv.shift)
            norm.get_buffer("running_var").fill_(1 - norm.eps)
        for layer, torchvision_layer in _pair_layers(detector, tv_model):
            _copy_layer(layer, torchvision_layer)
        _copy_layer(faster_rcnn.roi.fc7, head.fc7)
        fc6_weight = faster_rcnn.roi.fc6.weight.unflatten(1, (-1, detector.backbone.channels))
        head.fc6.weight.copy_(fc6_weight.transpose(1, 2).flatten(1))
        head.fc6.bias.copy_(faster_rcnn.roi.fc6.bias)
    return tv_model.to(detector.device).eval()


def get_torchvision_arguments(detector: Detector) -> dict[str, Any]:
    """Return the arguments of torchvision's constructors for `detector`, as JSON values."""
    config = detector.config
    if not isinstance(config, DetectorConfig) or config.backbone != "resnet50":
        raise UserError(
            f"Only r50-fpn has a counterpart in torchvision, and this backbone is "
            f"{config.backbone}. Export to ONNX, or train with --model r50-fpn."
        )
    rpn, roi = config.rpn, config.roi
    checks = {
        "roi.width": roi.width == 1024,
        "roi.aligned": not roi.aligned,
        "roi.levels": roi.levels <= 4,
        "rpn.anchors.offset": rpn.anchors.offset == 0,
    }
    unsupported = [f"detector.{key}" for key, is_supported in checks.items() if not is_supported]
    if unsupported:
        raise UserError(
            f"torchvision's Faster R-CNN does not support this {', '.join(unsupported)}. "
            "Export to ONNX."
        )
    centre_weight, size_weight = roi.box_weights
    return {
        "classes": detector.classes,
        "anchors": {
            "sizes": rpn.anchors.sizes,
            "aspect_ratios": [rpn.anchors.aspect_ratios] * len(rpn.anchors.sizes),
        },
        "pooling": {
            "featmap_names": [str(level) for level in range(roi.levels)],
            "output_size": roi.resolution,
            "sampling_ratio": roi.sampling_ratio,
            "canonical_scale": roi.canonical_size,
        },
        "arguments": {
            "weights": None,
            "weights_backbone": None,
            "num_classes": len(detector.classes) + 1,
            "min_size": config.size,
            "max_size": config.max_size,
            "image_mean": config.mean,
            "image_std": config.std,
            "rpn_pre_nms_top_n_test": rpn.test_candidates,
            "rpn_post_nms_top_n_test": rpn.test_proposals,
            "rpn_nms_thresh": rpn.nms_threshold,
            "rpn_score_thresh": rpn.score_threshold,
            "bbox_reg_weights": (centre_weight, centre_weight, size_weight, size_weight),
            "box_score_thresh": roi.score_threshold,
            "box_nms_thresh": roi.nms_threshold,
            "box_detections_per_img": roi.detections,
        },
    }


def _pair_layers(detector: Any, tv_model: Any) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the (daod, torchvision) pairs of layers whose weights differ only in shape."""
    fpn, head = tv_model.backbone.fpn, tv_model.rpn.head
    predictor = tv_model.roi_heads.box_predictor
    yield from zip(detector.backbone.lateral, (block[0] for block in fpn.inner_blocks), strict=True)
    yield from zip(detector.backbone.output, (block[0] for block in fpn.layer_blocks), strict=True)
    yield detector.rpn.conv, head.conv[0][0]
    yield detector.rpn.objectness, head.cls_logits
    yield detector.rpn.deltas, head.bbox_pred
    yield detector.roi.logits, predictor.cls_score
    yield detector.roi.deltas, predictor.bbox_pred


def _copy_layer(source: Any, destination: Any) -> None:
    weight = source.weight.reshape(destination.weight.shape)
    destination.load_state_dict({"weight": weight, "bias": source.bias})


def _check_supported(model: Any) -> None:
    from torchvision.models.detection import faster_rcnn
    from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

    def build_error(reason: str) -> UserError:
        return UserError(f"from_torchvision takes a fasterrcnn_resnet50_fpn, but {reason}.")

    if not isinstance(model, faster_rcnn.FasterRCNN):
        raise build_error(f"this is a {type(model).__name__}")
    fpn = getattr(model.backbone, "fpn", None)
    widths = [block[0].in_channels for block in fpn.inner_blocks] if fpn else []
    if fpn is None or widths != FPN_CONFIGS["resnet50"].widths:
        raise build_error("this one has another backbone")
    roi, anchors, transform = model.roi_heads, model.rpn.anchor_generator, model.transform
    pool, weights = roi.box_roi_pool, roi.box_coder.weights
    convolutions = [
        layer for layer in model.backbone.body.modules() if isinstance(layer, nn.Conv2d)
    ]
    checks = {
        "backbone": all(conv.groups == 1 and conv.dilation == (1, 1) for conv in convolutions),
        "pyramid": len(fpn.inner_blocks[0]) == 1 and isinstance(fpn.extra_blocks, LastLevelMaxPool),
        "RPN head": len(model.rpn.head.conv) == 1,
        "box head": isinstance(roi.box_head, faster_rcnn.TwoMLPHead) and not roi.has_mask(),
        "box coder": weights[0] == weights[1] and weights[2] == weights[3],
        "ROI pooling": list(pool.featmap_names) == ["0", "1", "2", "3"]
        and pool.canonical_level == 4
        and pool.output_size[0] == pool.output_size[1],
        "aspect ratios": len({tuple(ratios) for ratios in anchors.aspect_ratios}) == 1,
        "resizing": transform.fixed_size is None and transform.size_divisible == PAD_MULTIPLE,
    }
    if unsupported := [name for name, is_supported in checks.items() if not is_supported]:
        raise build_error(f"this one differs in its {', '.join(unsupported)}")


def _convert_sampler(stage: Any) -> BoxSampler:
    return BoxSampler(
        count=stage.fg_bg_sampler.batch_size_per_image,
        positive_fraction=stage.fg_bg_sampler.positive_fraction,
        background_below=stage.proposal_matcher.low_threshold,
        object_from=stage.proposal_matcher.high_threshold,
        best_match_too=stage.proposal_matcher.allow_low_quality_matches,
    )


def _convert_config(model: Any) -> DetectorConfig:
    rpn, roi, transform = model.rpn, model.roi_heads, model.transform
    return DetectorConfig(
        backbone="resnet50",
        size=transform.min_size[-1],
        max_size=transform.max_size,
        antialias=False,
        mean=tuple(transform.image_mean),
        std=tuple(transform.image_std),
        rpn=RPNConfig(
            anchors=AnchorConfig(
                sizes=tuple(tuple(level) for level in rpn.anchor_generator.sizes),
                aspect_ratios=tuple(rpn.anchor_generator.aspect_ratios[0]),
            ),
            sampler=_convert_sampler(rpn),
            train_candidates=rpn._pre_nms_top_n["training"],
            train_proposals=rpn._post_nms_top_n["training"],
            test_candidates=rpn._pre_nms_top_n["testing"],
            test_proposals=rpn._post_nms_top_n["testing"],
            nms_threshold=rpn.nms_thresh,
            score_threshold=rpn.score_thresh,
        ),
        roi=ROIConfig(
            sampler=_convert_sampler(roi),
            width=roi.box_head.fc7.out_features,
            canonical_size=roi.box_roi_pool.canonical_scale,
            resolution=roi.box_roi_pool.output_size[0],
            sampling_ratio=roi.box_roi_pool.sampling_ratio,
            box_weights=roi.box_coder.weights[1:3],
            score_threshold=roi.score_thresh,
            nms_threshold=roi.nms_thresh,
            detections=roi.detections_per_img,
        ),
    )
