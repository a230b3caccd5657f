"""ALDI's distillation step on torchvision. As in ALDI, the teacher's backbone runs twice.

This step does not augment the student's images, whereas daod's step includes that cost.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import rpn
from torchvision.models.detection.image_list import ImageList

from benchmarks.reference_training import ReferenceDAFStep


def run_rpn_head(model, feature_maps):
    return rpn.concat_box_prediction_layers(*model.rpn.head(list(feature_maps.values())))


def run_box_head(model, feature_maps, boxes, image_sizes):
    roi = model.roi_heads
    return roi.box_predictor(roi.box_head(roi.box_roi_pool(feature_maps, boxes, image_sizes)))


class ReferenceDistillationStep(ReferenceDAFStep):
    def build_heads(self, *_):
        return nn.Identity()

    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)
        pairs = zip(self.teacher.parameters(), self.model.parameters(), strict=True)
        self.ema_parameters = [
            ema_parameter for ema_parameter, parameter in pairs if parameter.requires_grad
        ]

    def __call__(self, images, targets):
        loss = super().__call__(images, targets)
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_parameters, self.parameters, 0.0004)
        return loss

    def compute_loss(self, images, targets):
        model, teacher, labelled_count = self.model, self.teacher, len(targets)
        x, image_sizes, feature_maps = self.extract_features(model, images[:labelled_count])
        proposals, losses = model.rpn(ImageList(x, image_sizes), feature_maps, targets)
        losses |= model.roi_heads(feature_maps, proposals, image_sizes, targets)[1]

        x, image_sizes, feature_maps = self.extract_features(model, images[labelled_count:])
        image_list = ImageList(x, image_sizes)
        logits, deltas = run_rpn_head(model, feature_maps)
        with torch.no_grad():
            *_, teacher_maps = self.extract_features(teacher, images[labelled_count:])
            teacher_proposals, _ = teacher.rpn(image_list, teacher_maps)
            detections, _ = teacher.roi_heads(teacher_maps, teacher_proposals, image_sizes)
            pseudo_labels = [
                {key: x[result["scores"] > 0.8] for key, x in result.items()}
                for result in detections
            ]
            anchors = model.rpn.anchor_generator(image_list, list(feature_maps.values()))
            labels, _ = model.rpn.assign_targets_to_anchors(anchors, pseudo_labels)
            is_positive, is_negative = (
                torch.cat(masks).bool() for masks in model.rpn.fg_bg_sampler(labels)
            )
            boxes = model.rpn.box_coder.decode(deltas, anchors).view(labelled_count, -1, 4)
            anchor_counts = [
                x[0, 0].numel() * model.rpn.head.cls_logits.out_channels
                for x in feature_maps.values()
            ]
            proposals, _ = model.rpn.filter_proposals(boxes, logits, image_sizes, anchor_counts)
            sampled_boxes = model.roi_heads.select_training_samples(proposals, pseudo_labels)[0]
            *_, teacher_maps = self.extract_features(teacher, images[labelled_count:])
            teacher_logits, teacher_deltas = run_rpn_head(teacher, teacher_maps)
            teacher_class_logits, teacher_box_deltas = run_box_head(
                teacher, teacher_maps, sampled_boxes, image_sizes
            )

        class_logits, box_deltas = run_box_head(model, feature_maps, sampled_boxes, image_sizes)
        is_sampled, teacher_labels = is_positive | is_negative, teacher_class_logits.argmax(1)
        is_foreground = teacher_labels > 0
        box_errors = (box_deltas - teacher_box_deltas).abs().unflatten(1, (-1, 4))
        box_errors = box_errors[is_foreground, teacher_labels[is_foreground]]
        objectness_targets = teacher_logits[is_sampled].sigmoid()
        anchor_errors = (deltas[is_positive] - teacher_deltas[is_positive]).abs()
        return (
            sum(losses.values())
            + F.binary_cross_entropy_with_logits(logits[is_sampled], objectness_targets)
            + anchor_errors.sum() / (4 * is_positive.sum()).clamp(min=1)
            + F.cross_entropy(class_logits, teacher_class_logits.softmax(1))
            + box_errors.sum() / len(teacher_labels)
        )
