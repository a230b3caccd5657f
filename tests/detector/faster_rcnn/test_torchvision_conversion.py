"""Parity of daod's Faster R-CNN with torchvision's, given the same weights."""

import pytest
import torch
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import daod
from daod.detector import GroundTruth
from daod.detector.faster_rcnn.sampling import BoxSampler


def build_reference_model(norm=FrozenBatchNorm2d, **options):
    """Build a random model with non-identity batch norms and activations of order 1."""
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=norm
    )
    model = detection.FasterRCNN(backbone, num_classes=4, min_size=96, max_size=160, **options)
    with torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, norm):
                module.weight.uniform_(0.2, 0.5) if "bn3" in name else module.weight.uniform_(1, 2)
                module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(1, 2)
        model.rpn.head.cls_logits.weight.mul_(10)
    return model


def make_images():
    generator = torch.Generator().manual_seed(1)
    return [torch.rand(3, *size, generator=generator) for size in ((120, 171), (77, 60))]


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, torch.nn.BatchNorm2d])
def test_from_torchvision_matches_detections(norm):
    reference = build_reference_model(
        norm,
        box_score_thresh=0.2,
        box_nms_thresh=0.4,
        box_detections_per_img=30,
        rpn_post_nms_top_n_test=150,
        image_mean=(0.4, 0.5, 0.6),
    ).eval()
    detector = daod.from_torchvision(reference)
    with torch.no_grad():
        reference_results = reference(make_images())
    for actual, expected in zip(detector.predict(make_images()), reference_results, strict=True):
        assert len(expected["boxes"]) == 30
        assert_close(actual["labels"], expected["labels"])
        assert_close(actual["scores"], expected["scores"], atol=1e-5, rtol=0)
        assert_close(actual["boxes"], expected["boxes"], atol=2e-3, rtol=0)


def test_from_torchvision_matches_losses_and_gradients_on_same_samples(monkeypatch):
    reference = build_reference_model(
        box_batch_size_per_image=64, rpn_post_nms_top_n_train=200
    ).train()
    detector = daod.from_torchvision(reference).train()
    targets = [
        {"boxes": torch.tensor([[10.0, 12, 70, 90], [90, 5, 160, 60]]), "labels": [1, 3]},
        {"boxes": torch.tensor([[4.0, 20, 50, 70]]), "labels": [2]},
    ]
    targets = [target | {"labels": torch.tensor(target["labels"])} for target in targets]

    padded, resized_targets = reference.transform(make_images(), targets)
    gt = GroundTruth(torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64))
    for index, target in enumerate(resized_targets):
        gt.boxes[index, : len(target["boxes"])] = target["boxes"]
        gt.labels[index, : len(target["boxes"])] = target["labels"]

    samples, sample_indices = {}, BoxSampler._sample_indices
    monkeypatch.setattr(
        BoxSampler,
        "_sample_indices",
        lambda self, matches: samples.setdefault(self.count, sample_indices(self, matches)),
    )
    pixels = padded.tensors * detector.std + detector.mean
    features = detector.extract_features(pixels, torch.tensor(padded.image_sizes))
    actual = detector.compute_losses(features, gt).losses

    def build_replay_sampler(count):
        def sample_boxes(labels):
            masks = [], []
            for label, indices, is_sampled in zip(labels, *samples[count], strict=True):
                is_selected = torch.zeros_like(label, dtype=torch.bool)
                is_selected[indices[is_sampled]] = True
                masks[0].append(is_selected & (label > 0))
                masks[1].append(is_selected & (label == 0))
            return masks

        return sample_boxes

    with monkeypatch.context() as patch:
        patch.setattr(reference.rpn, "fg_bg_sampler", build_replay_sampler(256))
        patch.setattr(reference.roi_heads, "fg_bg_sampler", build_replay_sampler(64))
        expected = reference(make_images(), targets)
    names = {
        "rpn_class": "loss_objectness",
        "rpn_box": "loss_rpn_box_reg",
        "roi_class": "loss_classifier",
        "roi_box": "loss_box_reg",
    }
    for name, reference_name in names.items():
        assert expected[reference_name] > 0
        assert_close(actual[name], expected[reference_name], rtol=1e-4, atol=0)

    sum(actual.values()).backward()
    sum(expected.values()).backward()
    # Converting the reference's gradients as weights gives them daod's names and layouts.
    for parameter in reference.parameters():
        parameter.data = parameter.grad if parameter.requires_grad else parameter.data
    gradients = dict(daod.from_torchvision(reference).named_parameters())
    trained = {
        name: parameter
        for name, parameter in detector.named_parameters()
        if parameter.requires_grad
    }
    assert len(trained) == sum(parameter.requires_grad for parameter in reference.parameters())
    for name, parameter in trained.items():
        error = (parameter.grad - gradients[name]).norm()
        # Rounding flips the sign of a few ReLU inputs, which changes the earlier layers' gradients.
        is_output_layer = name.startswith(
            ("rpn.objectness", "rpn.deltas", "roi.logits", "roi.deltas")
        )
        assert error <= (1e-4 if is_output_layer else 1e-2) * gradients[name].norm(), name


def test_from_torchvision_rejects_other_architectures():
    with torch.device("meta"):
        v2 = detection.fasterrcnn_resnet50_fpn_v2(weights=None)
    with pytest.raises(daod.UserError, match="RPN head, box head"):
        daod.from_torchvision(v2)
    with pytest.raises(daod.UserError, match="this is a Linear"):
        daod.from_torchvision(torch.nn.Linear(1, 1))
