"""Faster R-CNN's losses and predictions."""

import pytest
import torch
from torch.testing import assert_close

from daod.detector import GroundTruth
from tests import support


@pytest.mark.parametrize("label", [0, -1])
def test_compute_losses_is_finite_without_objects(label):
    detector, batch = support.build_test_detector(), support.make_batch()
    gt = GroundTruth(batch.boxes, torch.full_like(batch.labels, label))
    losses = detector.compute_losses(
        detector.extract_features(batch.images, batch.image_sizes), gt
    ).losses
    sum(losses.values()).backward()
    assert losses["rpn_box"] == losses["roi_box"] == 0
    assert losses["rpn_class"] > 0
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


def test_forward_ignores_padding_values():
    detector, batch = support.build_test_detector(score_threshold=0.0).eval(), support.make_batch()
    filled_images = batch.images.clone()
    filled_images[1, :, 70:], filled_images[1, :, :, 100:] = 1, 0
    with torch.no_grad():
        assert_close(
            detector(filled_images, batch.image_sizes), detector(batch.images, batch.image_sizes)
        )


def test_predict_clips_boxes_and_ignores_mode_and_autocast():
    detector = support.build_test_detector(dropout=0.5)
    images = [torch.rand(3, 50, 70), torch.rand(3, 1, 300)]
    actual = detector.predict(images)
    assert detector.training
    assert len(actual[0]["boxes"]) == 100
    for image, result in zip(images, actual, strict=True):
        assert (result["boxes"] >= 0).all()
        assert (result["boxes"][:, 2:] <= torch.tensor(image.shape[:0:-1])).all()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(detector.eval().predict(images), actual, atol=0, rtol=0)
    assert detector.predict([]) == []


@pytest.mark.parametrize("image", [torch.zeros(8, 8, 3, dtype=torch.uint8), torch.zeros(8, 8, 3)])
def test_predict_rejects_channels_last_tensors(image):
    with pytest.raises(ValueError, match=r"\[3, height, width\]"):
        support.build_test_detector().predict([image])


def test_predict_applies_score_threshold():
    detector, images = support.build_test_detector(), [torch.rand(3, 50, 70)]
    scores = detector.predict(images)[0]["scores"]
    threshold = (scores[9] + scores[10]).item() / 2
    assert_close(detector.predict(images, score_threshold=threshold)[0]["scores"], scores[:10])


def test_compute_losses_returns_instance_features_of_unlabelled_images():
    detector, batch = support.build_test_detector(), support.make_batch(2, 2)
    features = detector.extract_features(batch.images, batch.image_sizes)
    targets = GroundTruth(batch.boxes, batch.labels, unlabelled_count=2)
    output = detector.compute_losses(features, targets)
    assert output.instance_features.shape == (4, 64, detector.instance_channels)
    assert output.instance_mask.any(1).all()
    [gradient] = torch.autograd.grad(sum(output.losses.values()), features.maps[0])
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]
