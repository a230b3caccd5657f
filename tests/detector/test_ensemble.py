"""The ensemble detector: its views, its fusion and its crop classifier."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from daod.detector import PaddedDetections
from daod.detector.ensemble.building import Member, build_ensemble
from daod.detector.ensemble.crop_classifier import (
    CropClassifier,
    CropClassifierConfig,
    group_objects,
)
from daod.detector.ensemble.fusion import fuse_padded_detections
from daod.detector.ensemble.views import ViewConfig, render_view, restore_boxes
from daod.detector.serialization import load_detector, save_detector
from tests import support

CLASSIFIER = CropClassifierConfig(backbone="timm:test_vit", crop_size=32, crop_count=3)


def make_padded(*rows):
    """Return one image's detections from rows of x1, y1, x2, y2, score, label."""
    values = torch.tensor([[*rows, [0, 0, 50, 50, 0.99, 1]]])  # the last row is padding
    return PaddedDetections(
        values[..., :4], values[..., 4], values[..., 5].long(), torch.tensor([len(rows)])
    )


def build_member(class_indices=((0,), (1,)), class_weights=(1, 1), **options):
    detector = support.build_test_detector().eval()
    detector.set_config(detector.config.with_size(64))
    return Member("tiny", detector, class_indices, class_weights, **options)


@pytest.mark.parametrize("seed", range(5))
def test_view_matches_antialiased_interpolation_whatever_the_padding(seed):
    generator = np.random.default_rng(seed)
    height, width, size = generator.integers(33, 96, 3).tolist()
    view = ViewConfig(size=size, flip=bool(seed % 2))
    images = torch.rand(1, 3, 96, 128, generator=torch.Generator().manual_seed(seed))
    actual, sizes = render_view(images, torch.tensor([[height, width]]), view, 64)
    [[view_height, view_width]] = sizes.tolist()
    image = images[:, :, :height, :width]
    expected = F.interpolate(image, (view_height, view_width), mode="bilinear", antialias=True)
    expected = expected.flip(3) if view.flip else expected
    padding = 0, actual.shape[3] - view_width, 0, actual.shape[2] - view_height
    torch.testing.assert_close(actual, F.pad(expected, padding), atol=1e-4, rtol=0)


def test_restored_boxes_undo_scale_and_flip():
    boxes, sizes = torch.tensor([[[1.0, 2, 5, 8]]]), torch.tensor([[10, 20]])
    assert restore_boxes(boxes, sizes, 2 * sizes, flip=True).tolist() == [[[30, 4, 38, 16]]]


def test_fusion_weights_scores_and_boxes_by_class():
    first = make_padded([0, 0, 10, 10, 0.8, 1], [20, 20, 30, 30, 0.6, 2])
    second = make_padded([2, 0, 12, 10, 0.4, 1], [40, 40, 50, 50, 0.9, 2])
    weights = torch.tensor([[0, 1, 1], [0, 0.5, 0]])
    fused = fuse_padded_detections([first, second], 4, class_weights=weights)
    assert fused.counts.tolist() == [2]
    torch.testing.assert_close(fused.scores[0, :2], torch.tensor([(0.8 + 0.2) / 1.5, 0.6]))
    expected_boxes = torch.tensor([[0.4, 0, 10.4, 10], [20, 20, 30, 30]])
    torch.testing.assert_close(fused.boxes[0, :2], expected_boxes)


def test_fusion_is_independent_of_chunk_size(monkeypatch):
    torch.manual_seed(0)
    corners = 30 * torch.rand(2, 1, 40, 2)
    boxes, scores = torch.cat([corners, corners + 20], 3), torch.rand(2, 1, 40)
    labels, counts = torch.randint(2, (1, 40)), torch.tensor([35])
    inputs = [PaddedDetections(boxes[index], scores[index], labels, counts) for index in (0, 1)]
    expected = fuse_padded_detections(inputs, 10)
    monkeypatch.setattr("daod.detector.ensemble.fusion._MAX_PAIRS_PER_CHUNK", 70)
    torch.testing.assert_close(fuse_padded_detections(inputs, 10), expected)


def test_wide_image_keeps_each_members_input_size():
    large, small = build_member(), build_member()
    large.detector.set_config(large.detector.config.with_overrides({"size": 96, "max_size": 128}))
    small.detector.set_config(small.detector.config.with_overrides({"max_size": 256}))
    config = build_ensemble([large, small], ["a", "b"]).config
    assert config.compute_input_size(1200, 300) == (480, 120)


def test_nested_ensemble_gets_no_further_views():
    inner = build_ensemble([build_member()], ["a", "b"])
    outer = build_ensemble([Member("inner", inner, [[0], [1]], [1, 1])], ["a", "b"])
    assert outer.config.compute_cost(640, 480) == inner.config.compute_cost(640, 480)


def test_ensemble_of_one_view_equals_its_member():
    member = build_member(uses_tta=False)
    image = torch.rand(3, 64, 96)
    [expected] = member.detector.predict([image], score_threshold=0.2)
    [actual] = build_ensemble([member], ["a", "b"]).predict([image], score_threshold=0.2)
    assert len(expected["scores"]) > 10
    torch.testing.assert_close(actual, expected)


def test_ensemble_maps_classes_and_drops_unknown_ones():
    member = build_member(((), (), (0,)), (0, 0, 1))
    [detections] = build_ensemble([member], ["x", "y", "z"]).predict([torch.rand(3, 64, 96)])
    assert set(detections["labels"].tolist()) == {3}


def test_objects_group_the_classes_of_one_box():
    detections = make_padded(
        [20, 20, 30, 30, 0.5, 1], [0, 0, 10, 10, 0.4, 2], [0, 0, 10, 11, 0.3, 0]
    )
    boxes, class_scores, is_grouped = group_objects(detections, 2, 1)
    assert boxes.tolist() == [[[0, 0, 10, 10]]]
    torch.testing.assert_close(class_scores, torch.tensor([[[0.3, 0, 0.4]]]))
    assert is_grouped[0, :3].tolist() == [False, True, True]


def test_crop_features_match_timm():
    classifier = CropClassifier(config=CLASSIFIER, class_count=2, weights="random")
    reference = timm.create_model("test_vit", img_size=32, num_classes=0).eval()
    reference.load_state_dict(classifier.vit.state_dict())
    images = F.interpolate(torch.rand(1, 3, 4, 4), 96, mode="bicubic")
    half_side = 16 / 1.16  # with its margin, the box is the central 32x32 pixels
    box = 48 + half_side * torch.tensor([[[-1, -1, 1, 1]]])
    tokens = reference.forward_features((images[..., 32:64, 32:64] - 0.5) / 0.5)
    expected = F.normalize(tokens[:, 1:].mean(1))
    actual = classifier.extract_crop_features(images, box)[0]
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_crop_classifier_overrules_members_and_survives_saving(tmp_path):
    classifier = CropClassifier(config=CLASSIFIER, class_count=2, weights="random")
    classifier.head.bias.data = torch.tensor([0.0, 0, 30])
    ensemble = build_ensemble([build_member(((0, 1), ()), (1, 1))], ["a", "b"], classifier)
    save_detector(ensemble, tmp_path / "model.safetensors")
    images = [torch.rand(3, 64, 96), torch.rand(3, 50, 64)]
    expected = ensemble.predict(images)
    assert (expected[0]["labels"] == 2).sum() > 0
    torch.testing.assert_close(
        load_detector(tmp_path / "model.safetensors").predict(images), expected
    )
