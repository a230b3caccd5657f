"""Equations 4 to 8 of Diversify and Match."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from daod.detector import GroundTruth
from daod.detector.faster_rcnn.sampling import BoxSampler
from daod.methods.divmatch import DiversifyAndMatch, DivMatchOptions
from daod.methods.dt import DomainTransfer, DTOptions
from tests import support

TRANSLATORS = ("colour", "reconstruction", "both")


@pytest.fixture(autouse=True)
def use_batch_independent_sampling(monkeypatch):
    sample_indices = BoxSampler._sample_indices

    def sample_each_image(self, matches):
        samples = [(torch.manual_seed(0), sample_indices(self, row[None]))[1] for row in matches]
        return tuple(torch.cat(parts) for parts in zip(*samples, strict=True))

    monkeypatch.setattr(BoxSampler, "_sample_indices", sample_each_image)


def build_divmatch(**options):
    options = DivMatchOptions(width=16, **options)
    return DiversifyAndMatch(detector=support.build_test_detector(), options=options)


def make_unpadded_batch(method, images_per_domain=1):
    labelled_count = images_per_domain * len(set(method.domains) - {"tgt"})
    unlabelled_count = images_per_domain * ("tgt" in method.domains)
    batch = support.make_batch(labelled_count, unlabelled_count, method.domains)
    return batch._replace(image_sizes=batch.image_sizes[:1].expand_as(batch.image_sizes))


def compute_gradients(method, loss):
    return torch.autograd.grad(loss, list(method.parameters()), materialize_grads=True)


@pytest.mark.parametrize("translator_count", range(4))
def test_divmatch_losses_are_sums_over_domains(translator_count):
    method = build_divmatch(translators=TRANSLATORS[:translator_count], match=0.3, reversal=0.25)
    assert method.get_phases(method.options) == {0: ("src", *TRANSLATORS[:translator_count], "tgt")}
    detector, head, batch = method.detector, method.discriminator, make_unpadded_batch(method)
    actual = method(batch)

    expected = dict.fromkeys(actual, 0)
    for domain in range(translator_count + 2):
        image = batch.select_domains(batch.domains[domain])
        features = detector.extract_features(image.images, image.image_sizes)
        patches = torch.cat([x[0].flatten(1).T for x in features.maps])
        patches = patches / patches.square().mean(1, keepdim=True).sqrt()
        probabilities = head.output(F.relu(head.hidden(patches))).softmax(1)
        assert probabilities.shape[1] == translator_count + 2
        expected["match"] += -0.3 * probabilities[:, domain].log().mean()
        if domain <= translator_count:
            targets = GroundTruth(image.boxes, image.labels)
            for name, loss in detector.compute_losses(features, targets).losses.items():
                expected[name] += loss
    assert_close(actual, expected, rtol=1e-4, atol=1e-6)

    names = [name for name, _ in method.named_parameters()]
    actual_gradients, reference_gradients = (
        compute_gradients(method, losses["match"]) for losses in (actual, expected)
    )
    for name, gradient, reference_gradient in zip(
        names, actual_gradients, reference_gradients, strict=True
    ):
        factor = -0.25 if name.startswith("detector") else 1
        assert reference_gradient.any() == name.startswith(("detector.backbone", "discriminator"))
        assert (
            gradient - factor * reference_gradient
        ).norm() <= 1e-2 * reference_gradient.norm(), name


def test_divmatch_without_discriminator_omits_target():
    method = build_divmatch(translators=("both",), match=0)
    assert method.get_phases(method.options) == {0: ("src", "both")}
    assert "match" not in method(make_unpadded_batch(method))


def test_split_forward_sums_to_forward():
    method = build_divmatch(translators=("both",))
    batch = make_unpadded_batch(method, images_per_domain=2)
    micro_losses = [forward() for forward in method.split_forward(batch)]
    assert len(micro_losses) == 6
    for name, loss in method(batch).items():
        assert_close(
            sum(losses.get(name, 0) for losses in micro_losses) / 2, loss, rtol=1e-4, atol=1e-6
        )


def test_domain_transfer_fine_tunes_on_translated_images():
    assert DomainTransfer.get_phases(DTOptions()) == {0: ("src",), 0.7: ("both",)}
