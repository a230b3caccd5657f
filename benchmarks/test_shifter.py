"""CycleGAN's full-size networks, compared with the same layers from torch.nn in fp32."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import PRECISION
from daod.dataloading.batch import Batch
from daod.engine.trainer import Trainer
from daod.methods.cyclegan import Generator
from daod.methods.translation import TRANSLATORS, ImageTranslator
from daod.pipelines.config import ShiftConfig
from daod.pipelines.presets import SHIFT_PRESETS
from daod.runtime.device import autocast, resolve_precision
from daod.utils.settings import parse_settings

pytestmark = pytest.mark.headline


def add_norm_and_activation(conv, activation):
    return nn.Sequential(conv, nn.InstanceNorm2d(conv.out_channels), activation)


def build_reflection_padded_conv(in_channels, out_channels, kernel_size):
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode="reflect"
    )


class ResidualBlock(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(
                add_norm_and_activation(build_reflection_padded_conv(256, 256, 3), activation)
                for activation in (nn.ReLU(True), nn.Identity())
            )
        )

    def forward(self, x):
        return x + super().forward(x)


def build_reference_generator():
    return nn.Sequential(
        add_norm_and_activation(build_reflection_padded_conv(3, 64, 7), nn.ReLU(True)),
        *(
            add_norm_and_activation(nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU(True))
            for width in (64, 128)
        ),
        *(ResidualBlock() for _ in range(9)),
        *(
            add_norm_and_activation(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), nn.ReLU(True))
            for width in (128, 64)
        ),
        build_reflection_padded_conv(64, 3, 7),
        nn.Tanh(),
    )


def build_reference_discriminator():
    widths_and_strides = ((64, 2), (128, 2), (256, 1))
    return nn.Sequential(
        nn.Conv2d(3, 64, 4, 2, 1),
        nn.LeakyReLU(0.2, True),
        *(
            add_norm_and_activation(
                nn.Conv2d(width, 2 * width, 4, stride, 1), nn.LeakyReLU(0.2, True)
            )
            for width, stride in widths_and_strides
        ),
        nn.Conv2d(512, 1, 4, 1, 1),
    )


def test_translation(compare, device):
    image = 2 * torch.rand(1, 3, 256, 512, device=device) - 1
    channels_last_image = image.contiguous(memory_format=torch.channels_last)
    generator = Generator(width=64, block_count=9, skip=False)
    generator.to(device, memory_format=torch.channels_last)
    reference = build_reference_generator().to(device)
    with torch.no_grad():
        compare(
            lambda: autocast(device, PRECISION)(generator)(channels_last_image),
            torch=lambda: reference(image),
        )


def test_colour_translator_step(compare, device):
    config = parse_settings(ShiftConfig, SHIFT_PRESETS["paper"] | {"steps": 1000})
    translator = ImageTranslator(
        constraints=TRANSLATORS["colour"], options=config.network, crop_size=config.crop
    )
    translator.to(device, memory_format=torch.channels_last)
    trainer = Trainer(
        module=translator, config=config, precision=resolve_precision(PRECISION, device)
    )
    images = torch.rand(2, 3, config.crop, config.crop, device=device)
    batch = Batch(
        images.contiguous(memory_format=torch.channels_last), None, None, None, ("src", "tgt")
    )
    steps = itertools.count()

    generator = build_reference_generator().to(device)
    discriminator = build_reference_discriminator().to(device)
    optimizers = [
        torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)) for net in (generator, discriminator)
    ]

    def run_reference_step():
        source, target = (2 * images - 1).chunk(2)
        discriminator.requires_grad_(False)
        translated = generator(source)
        adversarial_loss = (discriminator(translated) - 1).square().mean()
        identity_loss = F.l1_loss(generator(target), target)
        (adversarial_loss + 5 * identity_loss).backward()
        discriminator.requires_grad_(True)
        real_loss = (discriminator(target) - 1).square().mean()
        fake_loss = discriminator(translated.detach()).square().mean()
        ((real_loss + fake_loss) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    compare(lambda: trainer.step(next(steps), batch), torch=run_reference_step)
