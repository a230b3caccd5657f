"""Reference training steps: daod's layers, sampling and losses on torchvision's model and ops."""

import itertools
import math
import os
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.models.detection import FasterRCNN, faster_rcnn, roi_heads
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

from daod.detector.backbones.building import FPN_CONFIGS


class Variant(NamedTuple):
    tuned: bool = False  # folded batch norms, a fused optimizer and daod's precision
    layout: torch.memory_format = torch.contiguous_format
    compiled: bool = False

    def configure_model(self, model, device):
        if self.tuned:
            fold_batch_norms(model)
        model.to(device, memory_format=self.layout)
        if self.compiled:
            model.backbone.compile()
            model.rpn.head.compile()


def get_reference_variants():
    """Return the variants by name. The faster memory layout depends on the model, so both run."""
    variants = {
        "default": Variant(),
        "tuned NCHW": Variant(tuned=True),
        "tuned NHWC": Variant(tuned=True, layout=torch.channels_last),
    }
    if os.environ.get("DAOD_BENCHMARK_COMPILE"):
        variants["compiled"] = variants["tuned NHWC"]._replace(compiled=True)
    return variants


def fold_batch_norms(model):
    for parent in list(model.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(norm, FrozenBatchNorm2d):
                folded = fuse_conv_bn_eval(conv.eval(), norm.eval())
                folded.bias.requires_grad_(False)
                setattr(parent, name, folded)
                setattr(parent, norm_name, nn.Identity())


class NoExtraLevel(ExtraFPNBlock):
    def forward(self, results, x, names):
        return results, names


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, coefficient):
        ctx.coefficient = coefficient
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.coefficient, None


def build_backbone(name):
    if name == "vgg16":
        layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1]
        layers[:10].requires_grad_(False)
        layers.out_channels = 512
        return layers
    resnet = torchvision.models.get_model(name, norm_layer=FrozenBatchNorm2d)
    for frozen in (resnet.conv1, resnet.layer1):
        frozen.requires_grad_(False)
    for block in resnet.modules():  # keeps a random network's activations finite
        if hasattr(block, "bn2"):
            getattr(block, "bn3", block.bn2).weight.fill_(0.2)
    widths, levels, channels, has_p6 = FPN_CONFIGS[name]
    stages = {f"layer{5 - levels + i}": str(i) for i in range(levels)}
    extra = None if has_p6 else NoExtraLevel()
    return BackboneWithFPN(resnet, stages, widths[-levels:], channels, extra)


def build_reference_detector(config, class_count):
    """Build torchvision's Faster R-CNN with the architecture of a `DetectorConfig`."""
    rpn, roi, body = config.rpn, config.roi, build_backbone(config.backbone)
    ratios = (rpn.anchors.aspect_ratios,) * len(rpn.anchors.sizes)
    levels = [str(level) for level in range(roi.levels)]
    return FasterRCNN(
        body,
        min_size=config.size,
        max_size=config.max_size,
        rpn_anchor_generator=AnchorGenerator(rpn.anchors.sizes, ratios),
        rpn_pre_nms_top_n_train=rpn.train_candidates,
        rpn_post_nms_top_n_train=rpn.train_proposals,
        rpn_pre_nms_top_n_test=rpn.test_candidates,
        rpn_post_nms_top_n_test=rpn.test_proposals,
        box_roi_pool=MultiScaleRoIAlign(levels, 7, 2, canonical_scale=roi.canonical_size),
        box_head=faster_rcnn.TwoMLPHead(body.out_channels * 49, roi.width),
        box_predictor=faster_rcnn.FastRCNNPredictor(roi.width, class_count + 1),
        box_batch_size_per_image=roi.sampler.count,
        box_nms_thresh=roi.nms_threshold,
    )


def reverse_and_normalize(x, reversal):
    """Return a discriminator's input: features with unit RMS and a reversed gradient."""
    return F.normalize(GradientReversal.apply(x, reversal), dim=1) * math.sqrt(x.shape[1])


class DAFDiscriminators(nn.Module):
    """Both discriminators and the three domain losses, for images with no padding."""

    def __init__(self, channels, width, options):
        super().__init__()
        self.options = options
        self.image = nn.Sequential(
            nn.Conv2d(channels, options.image_width, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(options.image_width, 1, 1),
        )
        hidden = options.instance_width
        self.instance = nn.Sequential(
            *(nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Dropout(0.5)),
            *(nn.Linear(hidden, hidden), nn.ReLU(inplace=True), nn.Dropout(0.5)),
            nn.Linear(hidden, 1),
        )

    def forward(self, feature_maps, box_features, image_indices, domains):
        options = self.options
        patch_logits = [
            self.image(reverse_and_normalize(x, options.reversal)).flatten(1) for x in feature_maps
        ]
        patch_logits = torch.cat(patch_logits, 1).float()
        box_features = reverse_and_normalize(box_features, options.reversal)
        instance_logits = self.instance(box_features).flatten().float()
        bce = F.binary_cross_entropy_with_logits
        differences = patch_logits.sigmoid().mean(1)[image_indices] - instance_logits.sigmoid()
        return (
            options.image * bce(patch_logits, domains[:, None].expand_as(patch_logits))
            + options.instance * bce(instance_logits, domains[image_indices])
            + options.consistency * differences.abs().mean()
        )


class ReferenceDAFStep:
    """A training step of DA Faster R-CNN."""

    build_heads = DAFDiscriminators

    def __init__(self, config, class_count, device, variant, dtype):
        self.layout, self.max_grad_norm = variant.layout, config.optimizer.clip
        self.dtype = dtype if variant.tuned else torch.float32
        detector_config = config.detector
        self.model = build_reference_detector(detector_config, class_count)
        variant.configure_model(self.model, device)
        channels = self.model.backbone.out_channels
        self.heads = self.build_heads(channels, detector_config.roi.width, config.adapt)
        modules = nn.ModuleList([self.model, self.heads])
        modules.to(device, memory_format=self.layout).train()
        self.parameters = [p for p in modules.parameters() if p.requires_grad]
        self.parameter_views = [self.permute_to_memory_order(p.detach()) for p in self.parameters]
        settings = {"lr": config.optimizer.lr, "weight_decay": config.optimizer.weight_decay}
        if config.optimizer.kind == "sgd":
            self.optimizer = torch.optim.SGD(
                self.parameter_views, momentum=0.9, fused=variant.tuned, **settings
            )
        else:
            self.optimizer = torch.optim.AdamW(
                self.parameter_views, fused=variant.tuned, **settings
            )
        if variant.compiled:
            self.heads.compile()

    def permute_to_memory_order(self, x):
        """Return a contiguous view. As in daod, the fused optimizer then needs no copy."""
        return x.permute(0, 2, 3, 1) if x.ndim == 4 and self.layout == torch.channels_last else x

    def __call__(self, images, targets):
        """Train on `images` [B, 3, H, W], of which the first `len(targets)` are labelled."""
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.compute_loss(images, targets)
        loss.backward()
        for parameter, view in zip(self.parameters, self.parameter_views, strict=True):
            if parameter.grad is not None:
                view.grad, parameter.grad = self.permute_to_memory_order(parameter.grad), None
        nn.utils.clip_grad_norm_(self.parameter_views, self.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def extract_features(self, model, images):
        """Return the normalised images, their sizes, and the feature maps by name."""
        x = model.transform.normalize(images).contiguous(memory_format=self.layout)
        feature_maps = model.backbone(x)
        if not isinstance(feature_maps, dict):
            feature_maps = {"0": feature_maps}
        return x, [tuple(x.shape[-2:])] * len(x), feature_maps

    def compute_loss(self, images, targets):
        model, labelled_count, device = self.model, len(targets), images.device
        x, image_sizes, feature_maps = self.extract_features(model, images)
        empty_targets = [{key: value[:0] for key, value in target.items()} for target in targets]

        def generate_proposals(indices, labels):
            selected_maps = {name: level[indices] for name, level in feature_maps.items()}
            return model.rpn(ImageList(x[indices], image_sizes[indices]), selected_maps, labels)

        proposals, losses = generate_proposals(slice(0, labelled_count), targets)
        with torch.no_grad():
            proposals += generate_proposals(slice(labelled_count, None), empty_targets)[0]
        roi = model.roi_heads
        boxes, _, labels, deltas = roi.select_training_samples(proposals, targets + empty_targets)
        box_features = roi.box_head(roi.box_roi_pool(feature_maps, boxes, image_sizes))
        predictions = roi.box_predictor(box_features[: sum(map(len, boxes[:labelled_count]))])
        box_losses = roi_heads.fastrcnn_loss(
            *predictions, labels[:labelled_count], deltas[:labelled_count]
        )
        image_indices = torch.cat(
            [torch.full((len(b),), i, device=device) for i, b in enumerate(boxes)]
        )
        domains = (torch.arange(2 * labelled_count, device=device) >= labelled_count).float()
        domain_loss = self.heads(list(feature_maps.values()), box_features, image_indices, domains)
        return sum(losses.values()) + sum(box_losses) + domain_loss


class ReferenceDivMatchStep(ReferenceDAFStep):
    """A training step of Diversify and Match."""

    def build_heads(self, channels, _width, options):
        self.options, self.domain_count = options, len(options.translators) + 2
        return nn.Sequential(
            nn.Conv2d(channels, options.width, 1, bias=False),
            nn.ReLU(inplace=True),
            nn.Conv2d(options.width, self.domain_count, 1, bias=False),
        )

    def compute_loss(self, images, targets):
        model, options, labelled_count = self.model, self.options, len(targets)
        x, image_sizes, feature_maps = self.extract_features(model, images)
        labelled_maps = {name: level[:labelled_count] for name, level in feature_maps.items()}
        labelled_images = ImageList(x[:labelled_count], image_sizes[:labelled_count])
        proposals, losses = model.rpn(labelled_images, labelled_maps, targets)
        losses |= model.roi_heads(labelled_maps, proposals, labelled_images.image_sizes, targets)[1]
        patch_logits = [
            self.heads(reverse_and_normalize(level, options.reversal)).flatten(2)
            for level in feature_maps.values()
        ]
        patch_logits = torch.cat(patch_logits, 2).float()
        domain_labels = torch.arange(len(x), device=x.device) // (len(x) - labelled_count)
        domain_loss = F.cross_entropy(
            patch_logits, domain_labels[:, None].expand(-1, patch_logits.shape[2])
        )
        detection_loss = (self.domain_count - 1) * sum(losses.values())
        return detection_loss + options.match * self.domain_count * domain_loss
