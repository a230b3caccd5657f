"""Image translators: Diversify and Match's domain shifters, equation 3 with 9, 10 or 11."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.dataloading.batch import Batch
from daod.detector.layers import init_normal
from daod.engine.train_module import Losses, TrainModule
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN
from daod.methods.cyclegan import Generator, ImagePool, PatchDiscriminator
from daod.utils.settings import NonNegativeFloat, PositiveInt, Settings


class Constraints(NamedTuple):
    colour: bool  # equation 9: an identity loss on target images
    reconstruction: bool  # equation 10: a cycle consistency loss, with an inverse generator


TranslatorName = Literal["colour", "reconstruction", "both"]
TRANSLATORS = {
    "colour": Constraints(colour=True, reconstruction=False),
    "reconstruction": Constraints(colour=False, reconstruction=True),
    "both": Constraints(colour=True, reconstruction=True),
}


class ToneMapper(nn.Module):
    """Predicts a per-channel gain and offset from an image's mean and mean absolute deviation.

    A narrow generator's bottleneck loses high frequencies, so it cannot change the contrast, and
    under a constraint it converges to the identity. This module is initialized to the identity.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(6, 32)
        self.output = nn.Linear(32, 6)
        init_normal(self.output, 0.0)

    def forward(self, images: Tensor) -> Tensor:
        mean = images.mean((2, 3))
        deviation = (images - mean[..., None, None]).abs().mean((2, 3))
        hidden = self.hidden(torch.cat([mean, 4 * deviation], 1)).relu()
        log_gain, offset = self.output(hidden).float().tanh()[..., None, None].chunk(2, 1)
        return images * log_gain.exp() + offset


class TranslatorOptions(Settings, frozen=True, kw_only=True):
    width: PositiveInt = 64  # the channels of the generator's first layer
    blocks: PositiveInt = 9  # the number of residual blocks
    skip: bool = False  # a skip connection from the generator's input to its output
    tone: bool = False  # a `ToneMapper` before the generator
    norm: bool = True  # instance norm, which removes an image's mean colour in both networks
    discriminator_width: PositiveInt = 64
    pool: PositiveInt = 50  # the capacity of the `ImagePool`
    identity: NonNegativeFloat = 5.0  # the weight of the identity loss
    cycle: NonNegativeFloat = 10.0  # the weight of the cycle consistency loss

    def build_generator(self) -> nn.Module:
        generator = Generator(
            width=self.width, block_count=self.blocks, skip=self.skip, norm=self.norm
        )
        return nn.Sequential(ToneMapper(), generator) if self.tone else generator


class GAN(nn.Module):
    """A generator that translates into one domain, and that domain's discriminator."""

    def __init__(self, *, options: TranslatorOptions, crop_size: int) -> None:
        super().__init__()
        self.generator = options.build_generator()
        self.discriminator = PatchDiscriminator(
            width=options.discriminator_width, norm=options.norm
        )
        self.pool = ImagePool(capacity=options.pool, image_size=crop_size)

    def compute_adversarial_losses(self, fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least-squares losses of the generator and of the discriminator.

        Each has a gradient only in its own network, so one optimizer step on their sum equals
        CycleGAN's two.
        """
        parameters = self.discriminator.named_parameters()
        detached_parameters = {name: parameter.detach() for name, parameter in parameters}
        scores = torch.func.functional_call(self.discriminator, detached_parameters, fake).float()
        discriminator_input = torch.cat([real, self.pool(fake)])
        real_scores, fake_scores = self.discriminator(discriminator_input).float().chunk(2)
        discriminator_loss = (real_scores - 1).square().mean() + fake_scores.square().mean()
        return (scores - 1).square().mean(), discriminator_loss / 2


class ImageTranslator(TrainModule):
    """Trains on batches of source and target crops of `crop_size` pixels."""

    def __init__(
        self, *, constraints: Constraints, options: TranslatorOptions, crop_size: int
    ) -> None:
        super().__init__()
        self.constraints, self.options = constraints, options
        self.to_target = GAN(options=options, crop_size=crop_size)
        self.to_source = None
        if constraints.reconstruction:
            self.to_source = GAN(options=options, crop_size=crop_size)

    def forward(self, batch: Batch) -> Losses:
        images = 2 * batch.images - 1
        source = images[batch.get_domain_slice(SOURCE_DOMAIN)]
        target = images[batch.get_domain_slice(TARGET_DOMAIN)]

        # Instance norm is per image, so all inputs of the generator share one pass.
        inputs = {"fake_target": source}  # by the name of the output
        if self.constraints.colour:
            inputs["identity_target"] = target
        if self.to_source is not None:
            fake_source = self.to_source.generator(target)
            inputs["cycle_target"] = fake_source
        generated = self.to_target.generator(torch.cat(list(inputs.values())))
        outputs = dict(zip(inputs, generated.chunk(len(inputs)), strict=True))

        losses = {}
        losses["generator"], losses["discriminator"] = self.to_target.compute_adversarial_losses(
            outputs["fake_target"], target
        )
        if self.constraints.colour:
            identity_loss = F.l1_loss(outputs["identity_target"], target)
            losses["identity"] = self.options.identity * identity_loss
        if self.to_source is not None:
            inverse_losses = self.to_source.compute_adversarial_losses(fake_source, source)
            losses["inverse_generator"], losses["inverse_discriminator"] = inverse_losses
            cycle_source = self.to_source.generator(outputs["fake_target"])
            source_cycle_loss = F.l1_loss(cycle_source, source)
            target_cycle_loss = F.l1_loss(outputs["cycle_target"], target)
            losses["cycle"] = self.options.cycle * (source_cycle_loss + target_cycle_loss)
        return losses
