"""The detection and proposal limits on dense images."""

import pytest
import torch

from daod import UserError
from daod.detector import MODELS, limits
from tests import support


@pytest.mark.parametrize("model", MODELS)
def test_fit_limits_keeps_ordinary_limits_and_covers_dense_images(model):
    config = MODELS[model]
    assert limits.fit_limits(config, 0) == limits.fit_limits(config, 50) == config
    for object_count in (51, 196, 3000):
        fitted = limits.fit_limits(config, object_count)
        assert fitted.roi.detections >= 2 * object_count
        assert fitted.rpn.test_candidates >= fitted.rpn.test_proposals > fitted.roi.detections
        assert fitted.rpn.train_candidates >= fitted.rpn.train_proposals > fitted.roi.detections
        assert fitted.rpn.train_candidates >= config.rpn.train_candidates
        assert limits.fit_limits(fitted, 10) == fitted
    assert limits.fit_limits(config, 10**6).roi.detections == limits.MAX_DETECTION_LIMIT


def test_raise_limits_updates_the_heads_and_keeps_their_other_settings():
    detector = support.build_test_detector(score_threshold=0.0)
    original_config = detector.config
    limits.raise_limits(detector, 196)
    assert detector.config == limits.fit_limits(original_config, 196)
    assert detector.rpn.config == detector.config.rpn
    assert (detector.roi.config.detections, detector.roi.config.score_threshold) == (400, 0)


def test_raise_limits_keeps_the_users_limit():
    configured, fixed = support.build_test_detector(detections=10), support.build_test_detector()
    limits.set_max_detections(fixed, 150)
    for detector, expected in ((configured, 10), (fixed, 150)):
        limits.raise_limits(detector, 500)
        assert detector.roi.config.detections == expected


@pytest.mark.parametrize("value", [0, -1, 1.5, limits.MAX_DETECTION_LIMIT + 1])
def test_set_max_detections_rejects_values_out_of_range(value):
    with pytest.raises(UserError, match="--max-detections"):
        limits.set_max_detections(support.build_test_detector(), value)


def test_adaptive_limits_stay_low_if_every_proposal_scores_high():
    detector = support.build_test_detector(classes=("a",)).eval()
    with torch.no_grad():
        detector.roi.logits.bias[1] = 10
        images, sizes = torch.rand(1, 3, 96, 96), torch.tensor([[96, 96]])
        detections = limits.predict_with_adaptive_limits(detector, images, sizes)
    assert 100 <= detections.counts.item() <= 400
    assert detections.scores.min() > 0.9
