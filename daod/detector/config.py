"""The settings that all detector families share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from daod.detector.backbones.weights import WeightsSource, resolve_weights
from daod.utils.geometry import Size, compute_resized_size
from daod.utils.settings import PositiveFloat, PositiveInt, Settings, merge_settings, parse_settings

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

FAMILY_KEY = "family"
DEFAULT_DETECTION_LIMIT = 100
DEFAULT_SCORE_THRESHOLD = 0.05


class BaseDetectorConfig(Settings, frozen=True, kw_only=True, tag_field=FAMILY_KEY):
    """The base of a tagged union with one subclass per detector family.

    A subclass sets msgspec's `tag`, adds its fields and implements `build_model`. The defaults of
    the other methods suit an anchor-free detector with no limits in its config.
    """

    backbone: str
    size: PositiveInt = 800  # the shorter side of a resized image
    max_size: PositiveInt = 1333  # the limit on its longer side
    antialias: bool = True
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    def build_model(self, classes: Sequence[str], weights: str) -> "Detector":
        """Build the detector. The backbone's `weights` are "imagenet", "random" or a file path."""
        raise NotImplementedError

    def has_pretrained_weights(self) -> bool:
        """Return whether ImageNet weights exist for the backbone."""
        return False

    def resolve_weights(
        self, weights: str, *, revision: str = "", option: str = "--weights FILE"
    ) -> tuple[WeightsSource, Path]:
        """Return the origin and the local file of `weights`, as `weights.resolve_weights` does."""
        return resolve_weights(self.backbone, weights, revision=revision, option=option)

    def get_training_defaults(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that replace the preset's, given the user's `overrides`."""
        return {}

    def get_anchor_sizes(self) -> tuple[tuple[float, ...], ...]:
        """Return each level's anchor sizes, or () for an anchor-free detector."""
        return ()

    def build_anchor_overrides(self, sizes: Sequence[Sequence[float]]) -> dict[str, Any]:
        """Return the `[detector]` table that sets each level's anchor `sizes`."""
        return {}

    def get_score_threshold(self) -> float:
        return DEFAULT_SCORE_THRESHOLD

    def get_detection_limit(self) -> int:
        """Return the maximum number of detections per image."""
        return DEFAULT_DETECTION_LIMIT

    def build_limit_overrides(self, detection_limit: int) -> dict[str, Any]:
        """Return the `[detector]` table that allows `detection_limit` detections per image."""
        return {}

    def get_architecture_settings(self) -> dict[str, Any]:
        """Return the fields that the family adds to this class, as a `[detector]` table."""
        shared_keys = {FAMILY_KEY, *BaseDetectorConfig.__struct_encode_fields__}
        settings = msgspec.to_builtins(self)
        return {key: value for key, value in settings.items() if key not in shared_keys}

    def with_overrides(self, overrides: dict[str, Any]) -> Self:
        """Return a copy with the nested `[detector]` table `overrides` applied."""
        settings = merge_settings(msgspec.to_builtins(self), overrides)
        return parse_settings(type(self), settings, "detector.")

    def with_size(self, size: int) -> Self:
        """Return a copy with the shorter side `size`, and `max_size` scaled in proportion."""
        return msgspec.structs.replace(self, size=size, max_size=self.max_size * size // self.size)

    def compute_input_size(self, width: int, height: int) -> Size:
        """Return the (width, height) to which an image of `width` x `height` is resized."""
        return compute_resized_size(width, height, self.size, self.max_size)
