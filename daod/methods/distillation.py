"""ALDI's soft distillation losses (Kay and others, 2024) for Faster R-CNN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.detector import FasterRCNN, Features, GroundTruth
from daod.detector.boxes import gather_rows
from daod.detector.faster_rcnn.anchors import get_anchors_for_features
from daod.runtime.distributed import compute_masked_mean

PSEUDO_LABEL_THRESHOLD = 0.8  # the teacher's detections above it are used only for sampling


def compute_distillation_losses(
    student: FasterRCNN, student_features: Features, teacher: FasterRCNN, teacher_features: Features
) -> dict[str, Tensor]:
    """Compute the student's RPN and box head losses against the teacher's outputs.

    The two features come from views of one batch with the same geometry. Both detectors are
    evaluated on the same sampled anchors and proposals.
    """
    with torch.no_grad():
        pseudo_labels = _predict_pseudo_labels(teacher, teacher_features)
        anchors = get_anchors_for_features(student.config.rpn.anchors, student_features)
        anchor_sample = student.config.rpn.sampler(anchors.boxes, pseudo_labels)
        teacher_objectness, teacher_anchor_deltas = teacher.rpn.predict_at_anchors(
            teacher_features, anchors, anchor_sample.indices
        )
        proposals = student.generate_proposals(student_features)
        roi_sample = student.roi.sample_boxes(proposals, pseudo_labels)
        teacher_logits, teacher_deltas = _run_box_head(teacher, teacher_features, roi_sample.boxes)

    objectness, anchor_deltas = student.rpn.predict_at_anchors(
        student_features, anchors, anchor_sample.indices
    )
    logits, deltas = _run_box_head(student, student_features, roi_sample.boxes)

    objectness_losses = F.binary_cross_entropy_with_logits(
        objectness.float(), teacher_objectness.float().sigmoid(), reduction="none"
    )
    anchor_losses = (anchor_deltas.float() - teacher_anchor_deltas).abs().mean(-1)
    class_losses = -(teacher_logits.float().softmax(-1) * logits.float().log_softmax(-1)).sum(-1)
    teacher_labels = teacher_logits.argmax(-1)
    delta_errors = (deltas.float() - teacher_deltas).abs().flatten(0, 1)
    box_losses = gather_rows(delta_errors, teacher_labels.view(-1, 1)).sum(-1)
    box_losses = box_losses.view_as(teacher_labels) * (teacher_labels > 0)
    return {
        "soft_rpn_class": compute_masked_mean(objectness_losses, anchor_sample.gt_labels >= 0),
        "soft_rpn_box": compute_masked_mean(anchor_losses, anchor_sample.gt_labels > 0),
        "soft_roi_class": compute_masked_mean(class_losses, roi_sample.gt_labels >= 0),
        "soft_roi_box": compute_masked_mean(box_losses, roi_sample.gt_labels >= 0),
    }


def _predict_pseudo_labels(teacher: FasterRCNN, features: Features) -> GroundTruth:
    detections = teacher.predict_padded(
        features,
        score_threshold=teacher.config.get_score_threshold(),
        max_detections=teacher.get_detection_limit(),
    )
    is_confident = detections.compute_valid_mask() & (detections.scores > PSEUDO_LABEL_THRESHOLD)
    return GroundTruth(detections.boxes, detections.labels * is_confident)


def _run_box_head(detector: FasterRCNN, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
    return detector.roi.predict_logits_and_deltas(detector.extract_box_features(features, boxes))
