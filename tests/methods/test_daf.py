"""Equations 6 to 9 of DA Faster R-CNN, against a reference with no gradient reversal."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from daod.detector import GroundTruth
from daod.methods.daf import DAFOptions, DomainAdaptiveFasterRCNN
from tests import support

ZERO_WEIGHTS = {"image": 0, "instance": 0, "consistency": 0}
DETECTION_LOSSES = {"rpn_class", "rpn_box", "roi_class", "roi_box"}


def build_daf(model="tiny-fpn", **options):
    options = DAFOptions(image_width=16, instance_width=16, **options)
    method = DomainAdaptiveFasterRCNN(
        detector=support.build_test_detector(model, width=32), options=options
    )
    return method.eval()  # no dropout


def compute_reference_losses(method, batch):
    """Return the three mean losses. The first half of the batch is the source, domain 0."""
    detector = method.detector

    def normalize_input(x):
        normalized = method.options.normalize != "never"
        return x / x.square().mean(-1, keepdim=True).sqrt() if normalized else x

    features = detector.extract_features(batch.images, batch.image_sizes)
    gt = GroundTruth(batch.boxes, batch.labels)
    sample = detector.roi.sample_boxes(detector.rpn.generate_proposals(features), gt)
    box_features = detector.roi.extract_box_features(features, sample.boxes)
    terms = {name: [] for name in ZERO_WEIGHTS}
    for index, (height, width) in enumerate(batch.image_sizes.tolist()):
        domain = float(index >= len(batch.images) // 2)
        patches = [
            x[index, :, : -(-height // stride), : -(-width // stride)].flatten(1).T
            for x, stride in zip(features.maps, features.strides, strict=True)
        ]
        instances = box_features[index, sample.gt_labels[index] >= 0]
        probabilities = {}
        for name, layers, x in (
            ("image", method.image, torch.cat(patches)),
            ("instance", method.instance, instances),
        ):
            x = normalize_input(x)
            for layer in list(layers.children())[:-1]:
                x = F.relu(layer(x))
            probabilities[name] = layers.output(x).sigmoid()
            terms[name].append(
                -(
                    domain * probabilities[name].log()
                    + (1 - domain) * (1 - probabilities[name]).log()
                )
            )
        terms["consistency"].append(
            (probabilities["image"].mean() - probabilities["instance"]).norm(dim=1)
        )
    return {name: torch.cat(parts).mean() for name, parts in terms.items()}


@pytest.mark.parametrize("normalize", ["always", "never"])
@pytest.mark.parametrize("term", ZERO_WEIGHTS)
def test_domain_losses_and_gradients_match_equations(term, normalize):
    weights = {"image": 0.3, "instance": 0.5, "consistency": 0.7}
    method = build_daf(reversal=0.25, normalize=normalize, **weights)
    for parameter in method.image.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    batch = support.make_batch(2, 2)
    torch.manual_seed(0)
    actual = method(batch)[term]
    torch.manual_seed(0)
    expected = weights[term] * compute_reference_losses(method, batch)[term]
    assert_close(actual, expected)

    names, parameters = zip(*method.named_parameters(), strict=True)
    actual_gradients, reference_gradients = (
        torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (actual, expected)
    )
    trained_modules = set()
    for name, gradient, reference_gradient in zip(
        names, actual_gradients, reference_gradients, strict=True
    ):
        # The discriminators minimize the loss, and the detector maximizes it.
        factor = -0.25 if name.startswith("detector") else 1
        assert (
            gradient - factor * reference_gradient
        ).norm() <= 1e-3 * reference_gradient.norm(), name
        if reference_gradient.any():
            trained_modules.add(name.split(".")[0])
    assert trained_modules == {
        "detector",
        *(("image", "instance") if term == "consistency" else (term,)),
    }


@pytest.mark.parametrize(
    "terms", [(), ("image",), ("instance",), ("consistency",), tuple(ZERO_WEIGHTS)]
)
def test_zero_weight_disables_loss(terms):
    losses = build_daf(**ZERO_WEIGHTS | dict.fromkeys(terms, 0.1))(support.make_batch(1, 1))
    assert set(losses) == DETECTION_LOSSES | set(terms)


@pytest.mark.parametrize("options", [{}, ZERO_WEIGHTS | {"image": 1}])
def test_detection_losses_ignore_target_images(options):
    method, batch = build_daf(**options), support.make_batch(2, 2)
    changed_batch = batch._replace(images=torch.cat([batch.images[:2], 1 - batch.images[2:]]))
    torch.manual_seed(0)
    original_losses = method(batch)
    torch.manual_seed(0)
    changed_losses = method(changed_batch)
    assert all(
        torch.equal(original_losses[name], changed_losses[name]) for name in DETECTION_LOSSES
    )
    assert original_losses["image"] != changed_losses["image"]


@pytest.mark.parametrize("model", ["vgg16", "r50-fpn", "r18-fpn"])
def test_daf_has_finite_gradients_for_every_model(model):
    method = build_daf(model).train()
    losses = method(support.make_batch(1, 1))
    sum(losses.values()).backward()
    assert set(losses) == DETECTION_LOSSES | set(ZERO_WEIGHTS)
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


def test_daf_gives_every_parameter_a_gradient_under_autocast():
    method = build_daf().train()
    with torch.autocast("cpu", torch.bfloat16):
        losses = method(support.make_batch(1, 1))
    sum(losses.values()).backward()
    assert all(
        parameter.grad is not None and parameter.grad.any() for parameter in method.parameters()
    )
