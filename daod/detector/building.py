"""The named models, and building a detector of any family from its config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from daod.detector.config import FAMILY_KEY, BaseDetectorConfig
from daod.detector.ensemble.model import EnsembleConfig
from daod.detector.faster_rcnn.presets import FASTER_RCNN_MODELS
from daod.detector.faster_rcnn.timm_model import TimmDetectorConfig, get_timm_config
from daod.detector.huggingface.config import (
    HF_PREFIX,
    TransformersDetectorConfig,
    get_transformers_config,
)
from daod.detector.protocol import Detector
from daod.utils.errors import build_unknown_name_error
from daod.utils.settings import parse_settings

# The values of --model. One entry adds a detector family to training, loading and prediction.
MODELS: dict[str, BaseDetectorConfig] = {**FASTER_RCNN_MODELS}
# The prefixes of --model PREFIX:NAME, each with the function that returns the config of NAME.
MODEL_PREFIXES: dict[str, Callable[[str], BaseDetectorConfig]] = {
    HF_PREFIX: get_transformers_config,
    "timm:": get_timm_config,
}
# The config classes that a model file can have, besides those of `MODELS`.
OTHER_FAMILIES: list[type[BaseDetectorConfig]] = [
    TimmDetectorConfig,
    TransformersDetectorConfig,
    EnsembleConfig,
]

_UNTAGGED_FAMILY = "faster_rcnn"  # the first model files have no family tag


def is_model_name(name: object) -> bool:
    """Return whether `name` is a key of `MODELS`, or starts with one of `MODEL_PREFIXES`."""
    return isinstance(name, str) and (name in MODELS or name.startswith(tuple(MODEL_PREFIXES)))


def get_model_config(name: str) -> BaseDetectorConfig:
    """Return the config of `--model name`, or raise `UserError` if there is no such model."""
    if not is_model_name(name):
        choices = [*MODELS, *(f"{prefix}NAME" for prefix in MODEL_PREFIXES)]
        raise build_unknown_name_error("model", str(name), choices)
    if name in MODELS:
        return MODELS[name]
    prefix, separator, suffix = name.partition(":")
    return MODEL_PREFIXES[prefix + separator](suffix)


def parse_detector_config(settings: Mapping[str, Any]) -> BaseDetectorConfig:
    """Parse `settings` into the config class of the family that their tag names."""
    config_classes = [type(config) for config in MODELS.values()] + OTHER_FAMILIES
    families = {str(cls.__struct_config__.tag): cls for cls in config_classes}
    family = settings.get(FAMILY_KEY, _UNTAGGED_FAMILY)
    if family not in families:
        raise build_unknown_name_error("detector family", str(family), families)
    return parse_settings(families[family], settings)


def build_detector(
    config: BaseDetectorConfig, classes: Sequence[str], weights: str = "random"
) -> Detector:
    """Build a detector. The backbone's `weights` are "imagenet", "random" or a file path."""
    return config.build_model(classes, weights).to(memory_format=torch.channels_last)


def build_uninitialized_detector(config: BaseDetectorConfig, classes: Sequence[str]) -> Detector:
    """Build a detector to load weights into. The random generator's state is preserved."""
    with torch.random.fork_rng(devices=[]), _SkipInitialization():
        return build_detector(config, classes)


class _SkipInitialization(TorchFunctionMode):
    """Skips `torch.nn.init`. Unlike the meta device, it keeps non-persistent buffers valid."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", "") == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
