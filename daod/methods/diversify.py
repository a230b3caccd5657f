"""Source training with style transfer from target images, and with multi-scale mosaics."""

import math
from typing import Any, ClassVar

import torch
from msgspec import field
from torch import Tensor

from daod.dataloading.batch import Batch
from daod.dataloading.photometric import transfer_style
from daod.detector import Detector, Features, GroundTruth
from daod.engine.train_module import Losses
from daod.methods.base import SOURCE_DOMAIN, STYLE_DOMAIN, Phases
from daod.methods.source import SourceOnly
from daod.runtime import distributed
from daod.utils.settings import Fraction, PositiveInt, Settings

_MIN_STYLE_STRENGTH = 0.4
_MAX_CACHED_PIXELS = 240 * 256**2  # of the images whose trunk features are cached: about 300 MB


class DiversificationOptions(Settings, frozen=True, kw_only=True):
    style_probability: Fraction = field(default=0.75, name="imitate")  # of style transfer
    mosaics: bool = True  # rescale and tile the source images, to cover the target's object sizes
    resize: bool = True  # select the target's input size from the objects detected in it

    @property
    def uses_crops(self) -> bool:
        return self.mosaics or self.style_probability > 0

    def get_style_domains(self) -> tuple[str, ...]:
        return (STYLE_DOMAIN,) if self.style_probability else ()


class DiversifyOptions(DiversificationOptions, frozen=True, kw_only=True):
    # The number of steps on each batch, if the backbone has a frozen trunk.
    reuse_count: PositiveInt = field(default=1, name="reuse")


def apply_style_transfer(batch: Batch, probability: float) -> Batch:
    """Remove the style domain from `batch`, and transfer its style to the other images.

    Each image is changed with `probability`. A batch with no style domain is returned unchanged.
    """
    if STYLE_DOMAIN not in batch.domains:
        return batch
    style_images = batch.images[batch.get_domain_slice(STYLE_DOMAIN)]
    batch = batch.select_domains(*(name for name in batch.domains if name != STYLE_DOMAIN))
    random_values = distributed.sample_uniform((len(batch.images), 2), batch.images.device)
    is_applied = random_values[:, 0] < probability
    strength = _MIN_STYLE_STRENGTH + (1 - _MIN_STYLE_STRENGTH) * random_values[:, 1]
    style_images = torch.cat([style_images] * len(batch.domains))
    return batch._replace(images=transfer_style(batch.images, style_images, strength * is_applied))


class Diversify(SourceOnly):
    """With a frozen trunk, it caches a group of batches and trains on it `reuse_count` times."""

    Options = DiversifyOptions
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "fast": {"ema": 0.1, "adapt": {"reuse": 5}},
        "accurate": {"ema": 0.1},
        "paper": {"ema": 0.1},
    }
    options: DiversifyOptions

    def __init__(self, *, detector: Detector, options: DiversifyOptions) -> None:
        super().__init__(detector=detector, options=options)
        self._input_size = detector.config.size
        self._uses_cache = detector.backbone.has_frozen_trunk and options.reuse_count > 1
        self._trunk_cache: dict[int, Tensor] = {}  # by batch index

    @staticmethod
    def get_phases(options: DiversifyOptions) -> Phases:
        return {0: (SOURCE_DOMAIN, *options.get_style_domains())}

    @classmethod
    def needs_target(cls, options: DiversifyOptions) -> bool:
        return True

    @staticmethod
    def get_diversification(options: DiversifyOptions) -> DiversificationOptions:
        return options

    def _compute_group_size(self) -> int:
        """Return the number of batches in the cache at one time."""
        batch_count = math.ceil(self.context.steps / self.options.reuse_count)
        pixel_count = batch_count * self.context.batch_size * self._input_size**2
        group_count = math.ceil(pixel_count / _MAX_CACHED_PIXELS)
        return math.ceil(batch_count / group_count)

    def get_batch_index(self, step: int) -> int:
        if not self._uses_cache:
            return step
        group_size = self._compute_group_size()
        group_index = step // (group_size * self.options.reuse_count)
        return group_index * group_size + step % group_size

    def prepare_batch(self, batch: Batch, step: int) -> Batch:
        """Augment `batch`. With the cache, its `images` are replaced by their trunk features."""
        if not self._uses_cache:
            return self._augment_batch(batch, step)
        index = self.get_batch_index(step)
        if index not in self._trunk_cache:
            if index % self._compute_group_size() == 0 and index - 1 in self._trunk_cache:
                self._trunk_cache.clear()
            augmented = self._augment_batch(batch, step)
            images = self.detector.normalize_images(augmented.images, augmented.image_sizes)
            with self.context.autocast():
                self._trunk_cache[index] = self.detector.backbone.forward_trunk(images)
        return batch.select_domains(SOURCE_DOMAIN)._replace(images=self._trunk_cache[index])

    def _augment_batch(self, batch: Batch, step: int) -> Batch:
        batch = apply_style_transfer(batch, self.options.style_probability)
        return super().prepare_batch(batch, step)

    def forward(self, batch: Batch) -> Losses:
        if not self._uses_cache:
            return super().forward(batch)
        strides = self.detector.backbone.strides
        maps = self.detector.backbone.forward_neck(batch.images)
        padded_size = maps[0].shape[2] * strides[0], maps[0].shape[3] * strides[0]
        features = Features(maps, strides, batch.image_sizes, padded_size)
        return self.detector.compute_losses(features, GroundTruth(batch.boxes, batch.labels)).losses
