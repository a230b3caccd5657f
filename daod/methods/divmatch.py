"""Diversify and Match (Kim, Jeong, Kim, Choi and Kim, CVPR 2019): equations 4 to 8."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, get_args

import msgspec
import torch
from msgspec import field

from daod.dataloading.batch import Batch
from daod.detector import Detector, GroundTruth
from daod.engine.train_module import Losses
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN, Method, Phases
from daod.methods.discriminators import (
    ImageDiscriminator,
    Normalize,
    fork_features,
    should_normalize,
)
from daod.methods.translation import TranslatorName
from daod.utils.settings import NonNegativeFloat, PositiveInt, Settings


class DivMatchOptions(Settings, frozen=True, kw_only=True):
    translators: tuple[TranslatorName, ...] = field(
        default=get_args(TranslatorName), name="shifters"
    )
    # Of source images that the user has translated, one domain each.
    directories: tuple[str, ...] = field(default=(), name="folders")
    match: NonNegativeFloat = 0.1  # the weight of equation 6. At 0 there is no discriminator.
    reversal: NonNegativeFloat = 0.1  # the gradient reversal coefficient
    normalize: Normalize = "always"  # when to normalize the discriminator's input
    width: PositiveInt = 512  # of the discriminator

    def __post_init__(self) -> None:
        directories = tuple(str(Path(path).expanduser().resolve()) for path in self.directories)
        msgspec.structs.force_setattr(self, "directories", directories)
        names = [*self.translators, *directories]
        if len(set(names)) < len(names):
            raise ValueError(f"shifters and folders must be unique, but one of {names} is repeated")


class DiversifyAndMatch(Method):
    """Domain 0 is the source, 1 to n its translated copies, and n + 1 the target."""

    Options = DivMatchOptions
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "fast": {
            "steps": 300,  # each step has four labelled domains
            "adapt": {"reversal": 0.5, "width": 128},
            "optimizer": {"adaptation_lr": 4.0},
        },
        "accurate": {"accumulate": True},
        "paper": {
            "steps": 80_000,
            "optimizer": {"drop_at": 5 / 8, "adaptation_lr": 10.0},
            "adapt": {"normalize": "pyramids"},
        },
    }
    options: DivMatchOptions
    reversal: torch.Tensor

    def __init__(self, *, detector: Detector, options: DivMatchOptions) -> None:
        super().__init__(detector=detector, options=options)
        self.domains = self.get_phases(options)[0]
        self.discriminator = None
        if options.match:
            self.discriminator = ImageDiscriminator(
                channels=detector.backbone.channels,
                width=options.width,
                output_count=len(self.domains),
                normalize=should_normalize(options.normalize, detector.backbone.strides),
                bias=False,
            )
        self.register_buffer("reversal", torch.tensor(options.reversal), persistent=False)

    @staticmethod
    def get_phases(options: DivMatchOptions) -> Phases:
        unlabelled_domains = (TARGET_DOMAIN,) if options.match else ()
        return {0: (SOURCE_DOMAIN, *options.translators, *options.directories, *unlabelled_domains)}

    @classmethod
    def needs_target(cls, options: DivMatchOptions) -> bool:
        return bool(options.match or options.translators)

    def split_forward(self, batch: Batch) -> list[Callable[[], Losses]]:
        """Use one image per micro-batch, since every loss is a sum over the domains."""
        return [
            partial(self, micro_batch)
            for name in batch.domains
            for micro_batch in batch.select_domains(name).split_images()
        ]

    def forward(self, batch: Batch) -> Losses:
        """Sum each loss over the domains of `batch`, as their count times the mean."""
        features = self.detector.extract_features(batch.images, batch.image_sizes)
        if self.discriminator is not None:
            features, reversed_features = fork_features(features, self.reversal)

        losses = {}
        labelled_domains = [name for name in batch.domains if name != TARGET_DOMAIN]
        if labelled_domains:
            labelled = batch.select_domains(*labelled_domains)
            targets = GroundTruth(labelled.boxes, labelled.labels)
            mean_losses = self.detector.compute_losses(features, targets).losses
            losses = {name: len(labelled_domains) * loss for name, loss in mean_losses.items()}
        # Last, so that its backward pass runs first and frees its maps before the box head's peak.
        if self.discriminator is not None:
            domain_labels = batch.compute_domain_indices() + self.domains.index(batch.domains[0])
            mean_loss, _ = self.discriminator(reversed_features, domain_labels)
            losses["match"] = self.options.match * len(batch.domains) * mean_loss
        return losses
