"""ALDI's soft distillation losses."""

import copy

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.methods import distillation
from tests import support


def build_student_and_teacher():
    student = support.build_test_detector()
    teacher = copy.deepcopy(student).eval()
    batch = support.make_batch()
    with torch.no_grad():
        teacher.roi.logits.bias[1] = 5  # so that it has confident detections
    return (
        student,
        teacher,
        *(model.extract_features(batch.images, batch.image_sizes) for model in (student, teacher)),
    )


def predict_dense(detector, features):
    """Return every anchor's logit and deltas from dense convolutions, in anchor order."""
    rpn = detector.rpn
    hidden = [F.conv2d(x, rpn.conv.weight, rpn.conv.bias, padding=1) for x in features.maps]
    hidden = torch.cat([x.relu().flatten(2).mT for x in hidden], 1)
    return rpn.objectness(hidden).flatten(1), rpn.deltas(hidden).view(len(hidden), -1, 4)


def test_rpn_distillation_losses_match_dense_reference_on_sampled_anchors(monkeypatch):
    student, teacher, student_features, teacher_features = build_student_and_teacher()
    with torch.no_grad():
        for parameter in teacher.rpn.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    samples, sample_boxes = [], BoxSampler.__call__
    monkeypatch.setattr(
        BoxSampler, "__call__", lambda *args: samples.append(sample_boxes(*args)) or samples[-1]
    )
    losses = distillation.compute_distillation_losses(
        student, student_features, teacher, teacher_features
    )

    (logits, deltas), (teacher_logits, teacher_deltas) = (
        predict_dense(student, student_features),
        predict_dense(teacher, teacher_features),
    )
    is_sampled, is_positive = (
        torch.zeros_like(logits).scatter_add(1, samples[0].indices, mask.float()) > 0
        for mask in (samples[0].gt_labels >= 0, samples[0].gt_labels > 0)
    )
    assert 0 < is_positive.sum() < is_sampled.sum() < is_sampled.numel()
    expected = F.binary_cross_entropy_with_logits(
        logits[is_sampled], teacher_logits[is_sampled].sigmoid()
    )
    assert_close(losses["soft_rpn_class"], expected)
    assert_close(
        losses["soft_rpn_box"], F.l1_loss(deltas[is_positive], teacher_deltas[is_positive])
    )


def test_distillation_gradient_is_zero_if_student_equals_teacher():
    student, teacher, student_features, teacher_features = build_student_and_teacher()
    sum(
        distillation.compute_distillation_losses(
            student, student_features, teacher, teacher_features
        ).values()
    ).backward()
    assert student.roi.logits.bias.grad[1] < -0.3
    assert all(parameter.grad is None for parameter in teacher.parameters())

    student, teacher, student_features, teacher_features = build_student_and_teacher()
    student.roi.load_state_dict(teacher.roi.state_dict())
    losses = distillation.compute_distillation_losses(
        student, student_features, teacher, teacher_features
    )
    assert losses["soft_rpn_box"] == losses["soft_roi_box"] == 0
    sum(losses.values()).backward()
    assert max(parameter.grad.abs().max() for parameter in student.parameters()) < 1e-5
