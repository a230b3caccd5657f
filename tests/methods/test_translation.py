"""Equations 9 to 11 of Diversify and Match, with CycleGAN'source least-squares form and weights."""

import pytest
import torch
from torch.testing import assert_close

from daod.methods import cyclegan
from daod.methods.cyclegan import Generator, ImagePool, PatchDiscriminator
from daod.methods.translation import TRANSLATORS, ImageTranslator, TranslatorOptions
from tests import support


@pytest.mark.parametrize("name", TRANSLATORS)
def test_translator_losses_and_gradients_match_equations(name):
    torch.manual_seed(0)
    options = TranslatorOptions(width=4, blocks=1, discriminator_width=4)
    translator = ImageTranslator(constraints=TRANSLATORS[name], options=options, crop_size=32)
    batch = support.make_batch(2, 2)._replace(images=torch.rand(4, 3, 32, 32))
    source, target = 2 * batch.images[:2] - 1, 2 * batch.images[2:] - 1

    generator, discriminator = translator.to_target.generator, translator.to_target.discriminator
    generators, generator_loss = [generator], ((discriminator(generator(source)) - 1) ** 2).mean()
    objectives = [
        (
            discriminator,
            (
                ((discriminator(target) - 1) ** 2).mean()
                + (discriminator(generator(source)) ** 2).mean()
            )
            / 2,
        )
    ]
    if name in ("colour", "both"):
        generator_loss += 5 * (generator(target) - target).abs().mean()
    if name in ("reconstruction", "both"):
        inverse_generator, inverse_discriminator = (
            translator.to_source.generator,
            translator.to_source.discriminator,
        )
        generators.append(inverse_generator)
        generator_loss += ((inverse_discriminator(inverse_generator(target)) - 1) ** 2).mean()
        generator_loss += 10 * (
            (inverse_generator(generator(source)) - source).abs().mean()
            + (generator(inverse_generator(target)) - target).abs().mean()
        )
        objectives.append(
            (
                inverse_discriminator,
                (
                    ((inverse_discriminator(source) - 1) ** 2).mean()
                    + (inverse_discriminator(inverse_generator(target)) ** 2).mean()
                )
                / 2,
            )
        )
    objectives.append((torch.nn.ModuleList(generators), generator_loss))

    total = sum(translator(batch).values())
    assert_close(total, sum(loss for _, loss in objectives))
    total.backward()
    for network, loss in objectives:
        parameters = list(network.parameters())
        for parameter, expected in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            assert (parameter.grad - expected).norm() <= 1e-2 * expected.norm()


def test_networks_match_cyclegan_parameter_counts():
    with torch.device("meta"):
        generator, discriminator = (
            Generator(width=64, block_count=9, skip=False),
            PatchDiscriminator(width=64),
        )
        assert discriminator(torch.empty(1, 3, 256, 256)).shape == (1, 1, 30, 30)
    million_parameter_counts = [
        sum(parameter.numel() for parameter in network.parameters()) / 1e6
        for network in (generator, discriminator)
    ]
    assert million_parameter_counts == pytest.approx([11.378, 2.765], abs=0.01)


@pytest.mark.parametrize("size", [(1, 1), (5, 33), (30, 43)])
def test_generator_with_skip_starts_as_identity_at_any_size(size):
    images = 2 * torch.rand(1, 3, *size) - 1
    assert_close(Generator(width=4, block_count=1, skip=True, norm=False)(images), images)


def test_image_pool_fills_then_swaps_with_probability_half():
    torch.manual_seed(0)
    pool, fakes = ImagePool(capacity=5, image_size=1), torch.arange(1.0, 401)
    outputs = pool(fakes.view(-1, 1, 1, 1).expand(-1, 3, 1, 1))[:, 0, 0, 0]
    assert torch.equal(outputs[:5], fakes[:5])
    assert ((outputs >= 1) & (outputs <= fakes)).all()
    assert (outputs < fakes).float().mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel_size"), [(32, 32, 3), (3, 8, 7), (8, 3, 7)]
)
def test_generator_layers_match_torch(in_channels, out_channels, kernel_size):
    conv = cyclegan.ReflectionPaddedConv(in_channels, out_channels, kernel_size)
    reference = torch.nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode="reflect"
    )
    reference.load_state_dict(conv.state_dict())
    x = torch.randn(2, in_channels, 9, 12)
    torch.testing.assert_close(conv(x), reference(x), atol=1e-4, rtol=0)
    expected = torch.nn.functional.instance_norm(x)
    for requires_grad in (False, True):
        actual = cyclegan.InstanceNorm(in_channels)(x.requires_grad_(requires_grad))
        torch.testing.assert_close(actual, expected)
