"""The config of a transformers detector."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from daod.detector.backbones.weights import WeightsSource
from daod.detector.config import (
    DEFAULT_DETECTION_LIMIT,
    DEFAULT_SCORE_THRESHOLD,
    BaseDetectorConfig,
)
from daod.detector.huggingface.network import parse_network_config
from daod.detector.huggingface.repository import locate_weights, read_model_settings
from daod.utils.errors import UserError
from daod.utils.geometry import Size
from daod.utils.settings import Fraction, PositiveFloat, PositiveInt, merge_settings

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

HF_PREFIX = "hf:"

# DETR's optimizer and gradient clipping. The class layers train at `lr`, and the rest at 2e-5.
_FINE_TUNING_OPTIMIZER = {
    "kind": "adamw",
    "lr": 4e-4,
    "pretrained_lr": 0.05,
    "weight_decay": 1e-4,
    "clip": 0.1,
    "warmup": 0.05,
}
_RANDOM_WEIGHTS_LEARNING_RATE = 1e-4
_YOLOS_SIZE_MULTIPLE = 16


class TransformersDetectorConfig(BaseDetectorConfig, frozen=True, kw_only=True, tag="transformers"):
    """A transformers detector. `backbone` is its model name, hf:ID.

    Attributes:
        architecture: the transformers config as JSON, or empty until the model's files are read.
            A run stores it, and so never needs those files again.
        class_map: renames the pretrained classes before they are matched with the detector's.
        processor_resize: whether images are resized exactly as the model's image processor does,
            and not padded. Runs use daod's resizing, as in their training.
        fixed_aspect_ratio: the width / height to which that processor stretches images, if it does.
    """

    architecture: str = ""
    class_map: dict[str, str] = {}  # noqa: RUF012
    processor_resize: bool = False
    fixed_aspect_ratio: PositiveFloat | None = None
    score_threshold: Fraction = DEFAULT_SCORE_THRESHOLD
    detection_limit: PositiveInt = DEFAULT_DETECTION_LIMIT

    @property
    def model_id(self) -> str:
        """The hub name or the directory."""
        return self.backbone.removeprefix(HF_PREFIX)

    def build_model(self, classes: Sequence[str], weights: str) -> "Detector":
        """Build the detector. "imagenet" selects the weights of hf:ID, heads included."""
        from daod.detector.huggingface.building import build_transformers_detector

        return build_transformers_detector(self.with_model_files(), classes, weights)

    def with_model_files(self) -> Self:
        """Return a copy with the model's architecture, size and normalization, if it lacks them."""
        return (
            self if self.architecture else self.with_overrides(read_model_settings(self.model_id))
        )

    def parse_architecture(self) -> Any:
        """Return `architecture` as a transformers config."""
        try:
            values = dict(json.loads(self.architecture))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"detector.architecture is not a JSON object: {error}. Remove the setting."
            ) from error
        values.pop("backbone", None)  # transformers would look this name up on the hub
        return parse_network_config(values, self.model_id)

    def has_pretrained_weights(self) -> bool:
        return True

    def resolve_weights(
        self, weights: str, *, revision: str = "", option: str = "--weights FILE"
    ) -> tuple[WeightsSource, Path]:
        if weights != "imagenet":
            return super().resolve_weights(weights, revision=revision, option=option)
        file = locate_weights(self.model_id, revision)
        source = WeightsSource(backbone=self.backbone, weights=weights)
        if not Path(self.model_id).expanduser().is_dir():  # snapshots/COMMIT/FILENAME in the cache
            source = msgspec.structs.replace(
                source, repository=self.model_id, revision=file.parent.name
            )
        return source, file

    def get_training_defaults(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return a fine-tuning optimizer, and the model's own input size and normalization."""
        defaults: dict[str, Any] = {"optimizer": _FINE_TUNING_OPTIMIZER}
        if overrides.get("weights") == "random":
            defaults["optimizer"] = _FINE_TUNING_OPTIMIZER | {"lr": _RANDOM_WEIGHTS_LEARNING_RATE}
        detector = overrides.get("detector")
        if isinstance(detector, Mapping) and detector.get("architecture"):  # a run's settings
            return defaults | {"size": self.size, "max_size": self.max_size}
        settings = read_model_settings(self.model_id)
        settings.pop("fixed_aspect_ratio", None)
        sizes = {key: settings.pop(key) for key in ("size", "max_size")}
        settings["class_map"] = overrides.get("map", {})
        return merge_settings(defaults, sizes, {"detector": settings})

    def get_architecture_settings(self) -> dict[str, Any]:
        settings = super().get_architecture_settings()
        del settings["processor_resize"], settings["fixed_aspect_ratio"]
        return settings

    def get_score_threshold(self) -> float:
        return self.score_threshold

    def get_detection_limit(self) -> int:
        return self.detection_limit

    def build_limit_overrides(self, detection_limit: int) -> dict[str, Any]:
        return {"detection_limit": detection_limit}

    def compute_input_size(self, width: int, height: int) -> Size:
        if not self.processor_resize:
            return super().compute_input_size(width, height)
        if ratio := self.fixed_aspect_ratio:
            return round(self.size * max(ratio, 1)), round(self.size / min(ratio, 1))

        from transformers.image_transforms import get_size_with_aspect_ratio

        height, width = get_size_with_aspect_ratio((height, width), self.size, self.max_size)
        is_yolos = json.loads(self.architecture)["model_type"] == "yolos"
        multiple = _YOLOS_SIZE_MULTIPLE if is_yolos else 1
        return max(width // multiple, 1) * multiple, max(height // multiple, 1) * multiple


def is_pretrained_detector_name(name: object) -> bool:
    """Return whether `name` has the form hf:ID."""
    return isinstance(name, str) and name.startswith(HF_PREFIX)


def make_directory_absolute(name: str, stored_name: object = None) -> str:
    """Return the model `name` hf:ID, with an absolute ID if that is a directory.

    Args:
        stored_name: the model of the run that is resumed, whose directory may be gone.
    """
    directory = Path(name.removeprefix(HF_PREFIX)).expanduser()
    absolute_name = f"{HF_PREFIX}{directory.resolve()}"
    is_directory = name != HF_PREFIX and directory.is_dir()
    return absolute_name if is_directory or absolute_name == stored_name else name


def get_transformers_config(model_id: str) -> TransformersDetectorConfig:
    """Return the config of hf:`model_id`, without reading the model's files."""
    if not model_id:
        raise UserError("hf: needs a hub name or a directory, as in hf:facebook/detr-resnet-50.")
    return TransformersDetectorConfig(backbone=HF_PREFIX + model_id)
