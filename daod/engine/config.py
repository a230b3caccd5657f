"""The settings that the trainer needs for any module."""

from typing import Annotated

import msgspec

from daod.dataloading.geometric import AUGMENTATIONS
from daod.engine.optimizer import OptimizerConfig
from daod.utils.errors import build_unknown_name_error
from daod.utils.settings import NonNegativeFloat, PositiveInt, Settings

MAX_SIDE = 16384
Side = Annotated[int, msgspec.Meta(ge=32, le=MAX_SIDE)]


class TrainerConfig(Settings, frozen=True, kw_only=True):
    steps: PositiveInt
    batch: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    augment: str = "flip"
    ema: NonNegativeFloat = 0.0
    ema_grows: bool = True
    accumulate: bool = False
    checkpoint_every: Annotated[int, msgspec.Meta(ge=0)] = 0
    optimizer: OptimizerConfig

    def __post_init__(self) -> None:
        if self.augment not in AUGMENTATIONS:
            raise build_unknown_name_error("augment", self.augment, AUGMENTATIONS)
