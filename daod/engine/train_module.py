"""The interface between the trainer and the module that it trains."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from daod.dataloading.batch import Batch
from daod.dataloading.photometric import (
    apply_photometric_augmentation,
    sample_photometric_parameters,
)

Losses = dict[str, Tensor]
Role = Literal["pretrained", "new", "adaptation"]


class TrainingContext(NamedTuple):
    """The trainer's settings and services that a `TrainModule` can use."""

    steps: int
    batch_size: int  # images per domain, over all ranks
    local_batch_size: int  # images per domain on this rank
    photometric: bool  # whether to apply photometric augmentation
    autocast: Callable[[], AbstractContextManager[None]]
    get_ema_module: Callable[[Any], Any]  # maps a submodule to a copy that tracks its EMA weights


class TrainModule(nn.Module):
    """A module that maps a batch to named losses."""

    context: TrainingContext  # set by the trainer
    # Whether `forward` can be a CUDA graph: its control flow depends only on the batch's shapes.
    is_capturable: bool = False
    has_unused_parameters: bool = False  # whether a parameter may get no gradient in a step

    def get_batch_index(self, step: int) -> int:
        """Return the index of the batch that `step` trains on."""
        return step

    def prepare_batch(self, batch: Batch, step: int) -> Batch:
        """Augment a batch that is already on the training device."""
        if not self.context.photometric:
            return batch
        parameters = sample_photometric_parameters(len(batch.images), batch.images.device)
        return apply_photometric_augmentation(batch, parameters)

    def forward(self, batch: Batch) -> Losses:
        """Compute the weighted loss terms, whose sum the step minimises."""
        raise NotImplementedError

    def get_parameter_role(self, parameter: str) -> Role:
        """Return the role of the named parameter, which selects its learning rate."""
        return "new"

    def split_forward(self, batch: Batch) -> list[Callable[[], Losses]]:
        """Return a loss function per micro-batch. Their sum is `forward` * images per domain."""
        return [partial(self, micro_batch) for micro_batch in batch.split_images()]
