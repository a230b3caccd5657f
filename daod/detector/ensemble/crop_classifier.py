"""A linear classifier on frozen DINOv2 features of object crops, and rescoring detections with it.

Shape letters are those of `daod.detector.structures`, with N crops per image.
"""

from typing import Annotated

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod import ops
from daod.detector.backbones.building import create_classifier
from daod.detector.backbones.vit import run_frozen_block
from daod.detector.boxes import gather_rows
from daod.detector.ensemble.fusion import compute_pairwise_ious, get_masked_scores
from daod.detector.structures import PaddedDetections
from daod.utils.settings import PositiveInt, Settings

_CROP_MARGIN = 0.08  # of a box's width and height, on each side
_SAME_OBJECT_IOU = 0.7
_MAX_RANKED_COUNT = 400  # of the top detections, among which the objects are selected
_PRIOR_OFFSET = 0.02  # on the detectors' class probabilities, so that the crop can overrule them
_BACKGROUND_PRIOR = 0.05
_UNKNOWN_WEIGHT = 0.3
_EPSILON = 1e-9


class CropClassifierConfig(Settings, frozen=True, kw_only=True):
    backbone: str  # timm:NAME, of a plain ViT
    crop_size: Annotated[int, msgspec.Meta(ge=16, le=1024)] = 112
    crop_count: PositiveInt = 12  # the number of objects per image that are classified


class CropClassifier(nn.Module):
    """Classifies boxes as background or one of K classes, from their pixels alone."""

    mean: Tensor
    std: Tensor

    def __init__(self, *, config: CropClassifierConfig, class_count: int, weights: str) -> None:
        super().__init__()
        self.config = config
        vit = create_classifier(config.backbone, weights, img_size=config.crop_size, num_classes=0)
        self.vit = vit.requires_grad_(False).eval()
        self.head = nn.Linear(vit.embed_dim, class_count + 1)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(vit.pretrained_cfg[name]).view(3, 1, 1))

    def extract_crop_features(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Return [B, N, F]: the normalized mean patch token of each box's crop.

        Args:
            images: [B, 3, H, W], RGB in 0..1.
            boxes: [B, N, 4].
        """
        margins = _CROP_MARGIN * (boxes[..., 2:] - boxes[..., :2])
        boxes = boxes + torch.cat([-margins, margins], 2)
        image_indices = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
        rois = torch.cat([image_indices[:, None, None].expand_as(boxes[..., :1]), boxes], 2)
        crops = ops.roi_align(images, rois.flatten(0, 1), self.config.crop_size, 1.0, 2, True)

        vit = self.vit
        tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed((crops - self.mean) / self.std)))
        for block in vit.blocks:
            tokens = run_frozen_block(block, tokens)
        pooled = vit.norm(tokens[:, vit.num_prefix_tokens :]).float().mean(1)
        return F.normalize(pooled, dim=1).unflatten(0, boxes.shape[:2])

    def forward(self, images: Tensor, detections: PaddedDetections) -> tuple[Tensor, ...]:
        """Classify the top objects again.

        Args:
            images: [B, 3, H, W], RGB in 0..1.
            detections: with the label 0 for an object of an unknown class.

        Returns:
            The boxes, scores and labels of the candidates for NMS: each class of each classified
            object, and the detections of all other objects.
        """
        class_count = self.head.out_features - 1
        boxes, class_scores, is_grouped = group_objects(
            detections, class_count, self.config.crop_count
        )
        features = self.extract_crop_features(images, boxes)
        with torch.autocast(images.device.type, enabled=False):
            probabilities = self.head(features).softmax(2)
        scores = combine_scores(class_scores, probabilities)
        labels = torch.arange(1, class_count + 1, device=boxes.device).expand_as(scores)
        class_boxes = boxes[:, :, None].expand(-1, -1, class_count, -1)
        # Squaring ranks the doubtful ones among the other objects below the classified ones.
        other_scores = get_masked_scores(detections).square() * ~is_grouped
        return (
            torch.cat([class_boxes.flatten(1, 2), detections.boxes], 1),
            torch.cat([scores.flatten(1), other_scores], 1),
            torch.cat([labels.flatten(1), detections.labels], 1),
        )


def group_objects(
    detections: PaddedDetections, class_count: int, object_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Group the detections of any class that share a box, and return the top `object_count` groups.

    Returns:
        Each object's box [B, N, 4], its score [B, N, K + 1] for each label, which is 0 for
        padding, and a mask [B, D] of the detections that belong to one of these objects.
    """
    scores = get_masked_scores(detections)
    top_boxes, top_scores = detections.boxes[:, :_MAX_RANKED_COUNT], scores[:, :_MAX_RANKED_COUNT]
    is_same_object = compute_pairwise_ious(top_boxes, top_boxes) > _SAME_OBJECT_IOU
    # Among the detections of one object, the sum is equal, and the detection's own score decides.
    objectness = (is_same_object * top_scores[:, None]).sum(2) + top_scores
    keep, counts = ops.segmented_nms(
        top_boxes, objectness * (top_scores > 0), None, _SAME_OBJECT_IOU, object_count, 0
    )
    boxes = gather_rows(top_boxes, keep)
    is_valid = torch.arange(object_count, device=counts.device) < counts[:, None]
    is_member = compute_pairwise_ious(boxes, detections.boxes) > _SAME_OBJECT_IOU
    is_member = is_member & is_valid[..., None]  # [B, N, D]
    is_class = detections.labels[..., None] == torch.arange(class_count + 1, device=counts.device)
    class_scores = (is_member[..., None] * (scores[..., None] * is_class)[:, None]).amax(2)
    return boxes, class_scores, is_member.any(1)


def combine_scores(class_scores: Tensor, probabilities: Tensor) -> Tensor:
    """Return the scores [B, N, K] of objects: their objectness, times a posterior over classes.

    Args:
        class_scores: [B, N, K + 1], the detectors' scores, first for an unknown class.
        probabilities: [B, N, K + 1], the crop classifier's, first for the background.
    """
    totals = class_scores.sum(2, keepdim=True)
    priors = class_scores / totals.clamp(min=_EPSILON)
    background, class_probabilities = probabilities[..., :1], probabilities[..., 1:]
    evidence = class_probabilities * (_PRIOR_OFFSET + priors[..., 1:])
    # The classifier has no unknown class, so its best class stands in for that likelihood.
    unknown = _UNKNOWN_WEIGHT * class_probabilities.amax(2, keepdim=True) * priors[..., :1]
    normalizer = evidence.sum(2, keepdim=True) + unknown + _BACKGROUND_PRIOR * background
    return totals.clamp(max=1) * evidence / normalizer.clamp(min=_EPSILON)
