"""A run's typed config, and its resolution from the presets and the user's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from daod.dataloading.geometric import AUGMENTATIONS
from daod.detector import BaseDetectorConfig, get_model_config
from daod.engine.config import MAX_SIDE, Side, TrainerConfig
from daod.methods import METHODS
from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN, STYLE_DOMAIN, TARGET_DOMAIN
from daod.methods.self_training import EMA_TEACHER
from daod.methods.translation import TranslatorOptions
from daod.pipelines.option_defaults import OPTION_RESOLVERS
from daod.pipelines.presets import EMA_WINDOW_FRACTIONS, MAX_ASPECT_RATIO, PRESETS, SIZE_RANGE
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.settings import check_keys, merge_settings, parse_settings

DEFAULT_METHOD = "teacher"
# The config key that holds the DATA strings of each domain.
DATA_KEYS = {SOURCE_DOMAIN: "src", TARGET_DOMAIN: "tgt", LABELLED_TARGET_DOMAIN: "tgt_labelled"}


class ShiftConfig(TrainerConfig, frozen=True, kw_only=True):
    """The [shift] table: the training of an image translator."""

    size: Side  # the shorter side of a resized training image
    crop: Side  # the side of the square crop
    network: TranslatorOptions = TranslatorOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop > self.size or self.crop % 32:
            raise ValueError("crop must be a multiple of 32, and no more than size")


class _CommonConfig(TrainerConfig, frozen=True, kw_only=True):
    """The settings whose types depend on neither the method nor the model."""

    src: tuple[str, ...] = ()
    tgt: tuple[str, ...] = ()
    tgt_labelled: tuple[str, ...] = ()
    val: str = ""
    data_root: str = ""
    classes: tuple[str, ...] = ()
    map: dict[str, str] = {}  # noqa: RUF012

    method: str
    model: str
    preset: str
    weights: str
    init: str = ""
    size: Side | None = None  # None until `TrainConfig.with_input_size` has set it
    max_size: Side | None = None
    target_size: Side | None = None  # of the target's images, in training and inference
    crop: Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)] = 0  # the side of a training crop
    shifts: str = ""

    device: str = "auto"
    precision: str = "auto"


class ConfigSchema(_CommonConfig, frozen=True, kw_only=True):
    """The keys of a config file. docs/cli.md describes each."""

    adapt: dict[str, Any] = {}  # noqa: RUF012
    detector: dict[str, Any] = {}  # noqa: RUF012
    shift: dict[str, Any] = {}  # noqa: RUF012


class TrainConfig(_CommonConfig, frozen=True, kw_only=True):
    """Everything that a run depends on, as `parse_config` returns it.

    Attributes:
        adapt: the [adapt] table, as an instance of the method's `Options`.
        detector: the model's config with `detector_overrides`, at the target's input size.
        detector_overrides: the [detector] table.
        shift: the [shift] table. It becomes a `ShiftConfig` once the dataset sizes are known.
    """

    adapt: Any
    detector: BaseDetectorConfig
    detector_overrides: dict[str, Any]
    shift: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size and self.max_size and self.target_size:
            size, max_size = self.get_size_limits(TARGET_DOMAIN)
            detector = msgspec.structs.replace(self.detector, size=size, max_size=max_size)
            msgspec.structs.force_setattr(self, "detector", detector)

    def get_phases(self) -> dict[int, tuple[str, ...]]:
        """Return the domains of a batch, by the first step of each phase."""
        phases = METHODS[self.method].get_phases(self.adapt)
        return {
            round(fraction * self.steps): tuple(
                name for name in domains if name != SOURCE_DOMAIN or not self.is_source_free
            )
            for fraction, domains in phases.items()
        }

    @property
    def is_source_free(self) -> bool:
        """Whether the run adapts its --init model without the source data."""
        return bool(self.init) and not self.src

    def list_domains(self) -> list[str]:
        """Return the domains of all phases, in the order that sets their seeds."""
        return list(dict.fromkeys(name for names in self.get_phases().values() for name in names))

    def needs_target(self) -> bool:
        return METHODS[self.method].needs_target(self.adapt)

    def get_data_root(self) -> Path | None:
        return Path(self.data_root) if self.data_root else None

    @property
    def crop_size(self) -> int:
        """The side of a training crop."""
        return self.crop or self.get_size_limits("src")[0]

    def get_size_limits(self, domain: str) -> tuple[int, int]:
        """Return the size and max_size of a domain's images, after `with_input_size`."""
        assert self.size and self.max_size and self.target_size  # noqa: PT018
        is_target = domain in (TARGET_DOMAIN, LABELLED_TARGET_DOMAIN, STYLE_DOMAIN)
        size = self.target_size if is_target else self.size
        return size, self.max_size * size // self.size

    def with_input_size(self, shorter_side: int) -> Self:
        """Return a copy whose unset sizes suit images with that median `shorter_side`."""
        size = self.size or min(max(shorter_side, SIZE_RANGE[0]), SIZE_RANGE[1])
        max_size = self.max_size or compute_default_max_size(size)
        if max_size < size:
            raise UserError(f"max_size {max_size} is below size {size}. Increase max_size.")
        return msgspec.structs.replace(
            self, size=size, max_size=max_size, target_size=self.target_size or size
        )

    def with_detector_overrides(self, overrides: dict[str, Any]) -> Self:
        """Return a copy with another [detector] table."""
        detector = _parse_detector_config(self.model, overrides)
        return msgspec.structs.replace(self, detector=detector, detector_overrides=overrides)

    def to_schema(self) -> ConfigSchema:
        """Return the config as a file holds it. This is the inverse of `parse_config`."""
        values = msgspec.structs.asdict(self)
        values["adapt"] = msgspec.to_builtins(self.adapt)
        values["detector"] = values.pop("detector_overrides")
        return ConfigSchema(**values)


def compute_default_max_size(size: int) -> int:
    return min(MAX_ASPECT_RATIO * size, MAX_SIDE)


def parse_config(values: Mapping[str, Any]) -> TrainConfig:
    """Validate complete `values`, and parse their tables for the method and the model."""
    schema = parse_settings(ConfigSchema, values)
    method = METHODS[_check_name("method", schema.method, METHODS)]
    check_keys(ShiftConfig, schema.shift, "shift.")
    if "folders" in schema.adapt and "folders" not in method.Options.__struct_encode_fields__:
        raise UserError("--shifted needs --method divmatch.")
    sections: dict[str, Any] = {
        "adapt": parse_settings(method.Options, schema.adapt, "adapt."),
        "detector": _parse_detector_config(schema.model, schema.detector),
        "detector_overrides": schema.detector,
    }
    return TrainConfig(**msgspec.structs.asdict(schema) | sections)


def _parse_detector_config(model: str, overrides: Mapping[str, Any]) -> BaseDetectorConfig:
    if size_keys := {"size", "max_size"} & set(overrides):
        raise UserError(f"Set {size_keys.pop()} at the top level, not in [detector].")
    if "antialias" in overrides:  # only `from_torchvision` turns it off
        raise UserError("A run's images are always antialiased. Remove detector.antialias.")
    return get_model_config(model).with_overrides(dict(overrides))


def resolve_settings(overrides: Mapping[str, Any], *, gpu: bool) -> TrainConfig:
    """Complete and validate the user's `overrides`.

    They take precedence over the model's defaults, those over the method's preset, and that over
    the shared preset.

    Args:
        gpu: whether the default preset is "accurate" rather than "fast".
    """
    check_keys(ConfigSchema, overrides)
    overrides = {
        key: [value] if key in DATA_KEYS.values() and isinstance(value, str) else value
        for key, value in overrides.items()
    }
    method = _check_name("method", overrides.get("method", DEFAULT_METHOD), METHODS)
    preset = _check_name("preset", overrides.get("preset", "accurate" if gpu else "fast"), PRESETS)
    defaults = merge_settings(PRESETS[preset], METHODS[method].presets.get(preset, {}))
    model = get_model_config(overrides.get("model", defaults["model"]))
    defaults = merge_settings(defaults, model.get_training_defaults(overrides))
    if "size" in overrides:
        defaults.pop("max_size", None)
    names = {"method": method, "preset": preset, "augment": "flip"}
    values = merge_settings(names, defaults, overrides)
    values.setdefault(
        "ema", EMA_WINDOW_FRACTIONS[_check_name("augment", values["augment"], AUGMENTATIONS)]
    )
    values.setdefault("weights", "imagenet" if model.has_pretrained_weights() else "random")
    resolve_options = OPTION_RESOLVERS.get(method)
    if resolve_options and isinstance(values.get("adapt", {}), Mapping):
        values["adapt"] = resolve_options(values, overrides)
    config = parse_config(values)

    if "lr" not in overrides.get("optimizer", {}):
        config = _scale_learning_rate(config, defaults)
    _check_data_options(config)
    return config


def _check_data_options(config: TrainConfig) -> None:
    """Raise `UserError` if the method lacks a dataset, or is given one that it cannot train on."""
    has_pseudo_labels = config.method == DEFAULT_METHOD and config.adapt.teacher != EMA_TEACHER
    if not config.src and not (config.is_source_free and has_pseudo_labels):
        raise UserError(
            "--src is missing. Pass the labelled source dataset. To adapt a run without it, pass "
            f"--init RUN with --method {DEFAULT_METHOD}."
        )
    if config.needs_target() and not config.tgt:
        raise UserError(
            f"--method {config.method} needs --tgt, the unlabelled images. To train without them, "
            f"pass {'' if config.src else '--src and '}--method source."
        )
    if config.tgt_labelled and not has_pseudo_labels:
        raise UserError(
            f"--tgt-labelled needs --method {DEFAULT_METHOD}, without adapt.labeller={EMA_TEACHER} "
            "or --preset paper. Use that method, or pass the labelled images as another --src."
        )


def _scale_learning_rate(config: TrainConfig, preset: Mapping[str, Any]) -> TrainConfig:
    """Scale the preset's learning rate with the batch size: linearly for SGD, else by its root."""
    optimizer, preset_kind = config.optimizer, preset["optimizer"]["kind"]
    if optimizer.kind != preset_kind:
        raise UserError(
            f'optimizer.kind is "{optimizer.kind}", but the preset\'s optimizer.lr '
            f'({optimizer.lr:g}) is for "{preset_kind}". Set optimizer.lr.'
        )
    factor = (config.batch / preset["batch"]) ** (1 if optimizer.kind == "sgd" else 0.5)
    optimizer = msgspec.structs.replace(optimizer, lr=optimizer.lr * factor)
    return msgspec.structs.replace(config, optimizer=optimizer)


def _check_name(setting: str, name: object, choices: Mapping[str, Any]) -> str:
    if not isinstance(name, str) or name not in choices:
        raise build_unknown_name_error(setting, str(name), choices)
    return name
