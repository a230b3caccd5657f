"""Box coding, sampling, the RPN head and the box head."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder

from daod.detector import GroundTruth, boxes
from daod.detector.faster_rcnn.anchors import get_anchors_for_features
from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.detector.structures import SampledBoxes
from tests import support


def make_random_boxes(count):
    corner = torch.rand(count, 2) * 100
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * 50], 1)


def test_encode_boxes_matches_torchvision_and_decode_inverts_it():
    torch.manual_seed(0)
    gt_boxes, references = make_random_boxes(200), make_random_boxes(200)
    deltas = boxes.encode_boxes(gt_boxes, references, (10, 5))
    expected = BoxCoder((10, 10, 5, 5)).encode_single(gt_boxes, references)
    assert_close(deltas, expected, atol=1e-4, rtol=1e-5)
    assert_close(boxes.decode_boxes(deltas, references, (10, 5)), gt_boxes, atol=1e-3, rtol=0)


def test_decode_boxes_stays_fp32_with_bf16_deltas():
    anchor = torch.tensor([[2001.0, 1003, 2043, 1021]])
    assert torch.equal(boxes.decode_boxes(torch.zeros(1, 4).bfloat16(), anchor, (1, 1)), anchor)


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected"),
    [(9, 20, (2, 6)), (1, 20, (1, 7)), (0, 20, (0, 8)), (9, 3, (2, 3)), (1, 1, (1, 1))],
)
def test_box_sampler_balances_without_replacement(positive_count, negative_count, expected):
    object_box, crowd_box, background_box = [0.0, 0, 10, 10], [50.0, 50, 60, 60], [20.0, 20, 30, 30]
    candidates = torch.tensor(
        [crowd_box] * 5 + [object_box] * positive_count + [background_box] * negative_count
    )
    gt = GroundTruth(
        torch.tensor([[crowd_box, object_box, background_box]]), torch.tensor([[-1, 7, 0]])
    )
    sampler = BoxSampler(count=8, positive_fraction=0.25, background_below=0.5, object_from=0.5)
    sampled_indices = set()
    torch.manual_seed(0)
    for _ in range(60):
        sample = sampler(candidates, gt)
        assert ((sample.gt_labels == 7).sum(), (sample.gt_labels == 0).sum()) == expected
        indices = sample.indices[sample.gt_labels >= 0].tolist()
        assert len(set(indices)) == len(indices)
        sampled_indices.update(indices)
    assert sampled_indices == set(range(5, len(candidates)))


def test_sparse_rpn_head_matches_dense_head():
    detector, batch = support.build_test_detector(), support.make_batch()
    rpn = detector.rpn
    features = detector.extract_features(batch.images, batch.image_sizes)
    anchors = get_anchors_for_features(rpn.config.anchors, features)
    all_indices = torch.arange(len(anchors.boxes)).repeat(2, 1)
    logits, deltas = rpn.predict_at_anchors(features, anchors, all_indices)

    hidden = [F.conv2d(x, rpn.conv.weight, rpn.conv.bias, padding=1) for x in features.maps]
    hidden = torch.cat([x.relu().flatten(2).mT for x in hidden], 1)
    assert_close(logits, rpn.objectness(hidden).flatten(1))
    assert_close(deltas, rpn.deltas(hidden).view(2, -1, 4))


def test_roi_loss_allows_incomplete_classes_on_background():
    roi = support.build_test_detector(classes="abc").roi
    box_features = torch.randn(2, 3, roi.config.width) * 30
    labels, proposals = torch.tensor([[0, 1, -1]] * 2), torch.tensor([0.0, 0, 9, 9]).expand(2, 3, 4)
    incomplete = torch.tensor([[False, False, False], [False, True, False]])
    sample = SampledBoxes(labels, proposals, proposals, labels)
    loss = roi.compute_losses(box_features, sample, incomplete)["roi_class"]

    scores = roi.predict_logits_and_deltas(box_features)[0].softmax(-1)
    merged_background = scores[1, 0, 0] + scores[1, 0, 2]
    expected = -torch.stack(
        [scores[0, 0, 0], scores[0, 1, 1], merged_background, scores[1, 1, 1]]
    ).log()
    assert_close(loss, expected.mean())
    weight = roi.logits.weight
    assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected.mean(), weight))


def test_load_fc_layers_matches_imagenet_classifier():
    head = support.build_test_detector(width=16).roi
    fc6, fc7 = torch.nn.Conv2d(32, 16, 7), torch.nn.Conv2d(16, 16, 1)
    head.load_fc_layers(fc6, fc7)
    pooled_features = torch.randn(5, 32, 7, 7)
    actual = head.fc7(head.fc6(pooled_features.permute(0, 2, 3, 1).flatten(1)))
    assert_close(actual, fc7(fc6(pooled_features)).flatten(1))
