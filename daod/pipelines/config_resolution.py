"""Resolving the user's settings into a config with no defaults or relative paths left."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from daod.data.discovery.benchmarks import add_paper_target_split, resolve_data_root
from daod.detector import BaseDetectorConfig, is_pretrained_detector_name
from daod.detector.huggingface.config import make_directory_absolute
from daod.detector.limits import compute_limit_overrides, get_max_object_count
from daod.engine.config import MAX_SIDE
from daod.pipelines.config import TrainConfig, resolve_settings
from daod.pipelines.config_file import read_config_overrides
from daod.pipelines.domains import Domains, open_domains
from daod.pipelines.initialization import (
    get_inherited_settings,
    has_trained_size,
    load_initial_detector,
    read_class_mapping,
)
from daod.pipelines.moved_inputs import restore_moved_paths
from daod.pipelines.object_sizes import (
    compute_crop_size,
    compute_min_input_size,
    compute_small_object_size,
    extend_anchors_to_small_objects,
)
from daod.pipelines.presets import (
    ACCURATE_EPOCHS,
    ACCURATE_MIN_STEPS,
    ACCURATE_MIN_STEPS_PER_CLASS,
    PRESETS,
)
from daod.pipelines.run_directory import RunDirectory
from daod.runtime import distributed
from daod.runtime.device import resolve_device, resolve_precision
from daod.utils.errors import UserError
from daod.utils.settings import PathLike, merge_settings


class ResolvedSettings(NamedTuple):
    config: TrainConfig
    device: torch.device
    precision: str
    overrides: dict[str, Any]  # the user's explicit settings, as nested tables
    initial_config: BaseDetectorConfig | None  # of the --init model
    is_resumed: bool = False
    initial_classes: tuple[str, ...] = ()


def resolve_config(
    settings: Mapping[str, Any],
    file: PathLike | None,
    output_directory: PathLike | None = None,
    *,
    has_time_budget: bool = False,
) -> ResolvedSettings:
    """Resolve `settings` on top of a TOML `file`, without opening the datasets.

    Args:
        output_directory: the run directory, which may contain a started run.
        has_time_budget: whether the caller derives `steps`, so that the file's value is ignored.
    """
    options = {
        key: _to_toml_value(value) for key, value in settings.items() if value not in (None, ())
    }
    if has_time_budget and "steps" in options:
        raise UserError("--time-budget sets the steps, so it excludes --steps. Pass only one.")
    budget_options = {"steps": None} if has_time_budget else {}
    file_settings = read_config_overrides(file, options | budget_options) if file else {}
    if has_time_budget:
        file_settings.pop("steps", None)
    if _replaces_pretrained_detector(options.get("model"), file_settings.get("model")):
        file_settings.pop("detector", None)  # the other model's architecture and normalization
    overrides = merge_settings(file_settings, options)
    device = resolve_device(str(overrides.get("device", "auto")))
    run = RunDirectory(output_directory) if output_directory else None
    stored = {}
    if run and run.started:
        stored = run.read_settings()
        overrides = restore_moved_paths(overrides, run)
    initial_detector = None
    if init := str(overrides.get("init") or ""):
        initial_detector = load_initial_detector(run.get_init_path(init) if run else init)
    # A resumed run's default preset is that of the machine on which it started.
    gpu = stored.get("preset") == "accurate" if stored else device.type == "cuda"
    inherited = get_inherited_settings(initial_detector) if initial_detector else {}
    if init and not overrides.get("src"):  # its classes are named after that mapping
        inherited["map"] = stored.get("map", {}) if stored else read_class_mapping(init)
    if is_pretrained_detector_name(overrides.get("model")):
        overrides["model"] = make_directory_absolute(overrides["model"], stored.get("model"))
        if overrides["model"] == stored.get("model"):  # so that resuming needs no model files
            architecture = stored.get("detector", {}).get("architecture", "")
            inherited = merge_settings(inherited, {"detector": {"architecture": architecture}})
    config = resolve_settings(merge_settings(inherited, overrides), gpu=gpu)
    if has_time_budget and "steps" in stored:
        config = msgspec.structs.replace(config, steps=stored["steps"])
    check_batch_size(config)
    config = _select_target_splits(config, stored.get("tgt", ()))
    precision = resolve_precision(config.precision, device)
    initial_config = initial_detector.config if initial_detector else None
    initial_classes = initial_detector.classes if initial_detector else ()
    return ResolvedSettings(
        config, device, precision, overrides, initial_config, bool(stored), initial_classes
    )


def _replaces_pretrained_detector(model: object, file_model: object) -> bool:
    """Return whether the option `model` names another model than the hf:ID of a config file."""
    if not isinstance(model, str) or not is_pretrained_detector_name(file_model):
        return False
    return file_model not in (model, make_directory_absolute(model, file_model))


def check_batch_size(config: TrainConfig) -> None:
    """Raise `UserError` unless `config.batch` is divisible by the world size."""
    world_size = distributed.get_launched_world_size()
    if config.batch % world_size:
        raise UserError(
            f"--batch {config.batch} is not divisible by the {world_size} ranks. It counts the "
            f"images per domain over all ranks, so pass a multiple of {world_size}."
        )


def _to_toml_value(value: Any) -> Any:
    """Convert the paths and devices in `value` to strings, as a config file stores them."""
    if isinstance(value, Mapping):
        return {key: _to_toml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_toml_value(item) for item in value]
    return str(value) if isinstance(value, os.PathLike | torch.device) else value


def _select_target_splits(config: TrainConfig, stored_specs: Sequence[str]) -> TrainConfig:
    """Add a benchmark's test split to `tgt` for the `paper` preset, or if `stored_specs` has it."""
    data_root = config.get_data_root()
    specs = []
    for index, spec in enumerate(config.tgt):
        was_stored = index < len(stored_specs) and stored_specs[index].endswith(":train+test")
        has_test_images = config.preset == "paper" or was_stored
        specs.append(add_paper_target_split(spec, data_root) if has_test_images else spec)
    return msgspec.structs.replace(config, tgt=tuple(specs))


def finalize_config(resolved: ResolvedSettings) -> tuple[TrainConfig, Domains]:
    """Open the datasets, derive the settings that depend on them, and make paths absolute."""
    config, overrides, initial = resolved.config, resolved.overrides, resolved.initial_config
    domains = open_domains(config, resolved.initial_classes)
    if "size" not in overrides and initial and has_trained_size(initial):
        sized_config = _inherit_size(config, overrides, initial, domains)
    else:
        sized_config = config.with_input_size(domains.shorter_side)
        if "size" not in overrides and config.preset != "paper":
            sized_config = _adjust_config_for_small_objects(config, sized_config, domains)
    if config.preset != "paper":
        object_count = get_max_object_count(domains.size_reference)
        limits = compute_limit_overrides(sized_config.detector, object_count)
        detector = merge_settings(
            sized_config.detector_overrides, limits, overrides.get("detector", {})
        )
        sized_config = sized_config.with_detector_overrides(detector)
    has_derived_steps = (config.method, config.preset) == ("teacher", "accurate")
    if has_derived_steps and "steps" not in overrides and not resolved.is_resumed:
        image_count = max(len(dataset) for dataset in domains.datasets.values())
        steps = compute_accurate_steps(image_count, len(domains.classes))
        sized_config = msgspec.structs.replace(sized_config, steps=steps)
    is_weights_keyword = config.weights in ("imagenet", "random")
    data_root = resolve_data_root(config.get_data_root())
    final_config = msgspec.structs.replace(
        sized_config,
        **domains.specs,
        val=domains.val_spec,
        data_root=str(data_root),
        shifts=config.shifts and str(Path(config.shifts).resolve()),
        init=config.init and _make_init_absolute(Path(config.init)),
        weights=config.weights if is_weights_keyword else str(Path(config.weights).resolve()),
    )
    return final_config, domains


def compute_accurate_steps(image_count: int, class_count: int) -> int:
    """Return the default steps of self-training under `accurate`, for the larger domain's size."""
    preset = PRESETS["accurate"]
    min_steps = ACCURATE_MIN_STEPS + ACCURATE_MIN_STEPS_PER_CLASS * class_count
    return min(max(ACCURATE_EPOCHS * image_count // preset["batch"], min_steps), preset["steps"])


def finalize_config_for_run(
    resolved: ResolvedSettings, source_fingerprint: str | None
) -> tuple[TrainConfig, Domains]:
    """Call `finalize_config`, keeping duplicate and low-score source boxes if the run had them.

    Args:
        source_fingerprint: the fingerprint that a started run has stored, or None for a new run.
    """
    config, domains = finalize_config(resolved)
    if (
        source_fingerprint is None
        or config.is_source_free
        or source_fingerprint == domains.datasets["src"].compute_fingerprint()
    ):
        return config, domains
    specs = tuple(f"{spec},duplicates=keep,min_score=0" for spec in resolved.config.src)
    with suppress(UserError):  # the resume check then reports that the data differs
        unfiltered_config = msgspec.structs.replace(resolved.config, src=specs)
        unfiltered = finalize_config(resolved._replace(config=unfiltered_config))
        if unfiltered[1].datasets["src"].compute_fingerprint() == source_fingerprint:
            return unfiltered
    return config, domains


def _make_init_absolute(path: Path) -> str:
    """Keep the name of a file's symbolic link, since its class names are in NAME.json."""
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def _inherit_size(
    config: TrainConfig, overrides: Mapping[str, Any], initial: BaseDetectorConfig, domains: Domains
) -> TrainConfig:
    """Return `config` with the input size of the --init model, and a matching crop size.

    Both domains use that model's inference size. If the model was trained on the same source
    dataset, the source keeps its training size. Keys in `overrides` are not changed.
    """
    source, init_path = domains.size_reference, Path(config.init)
    sizes = {"size": initial.size, "max_size": initial.max_size, "target_size": initial.size}
    run = RunDirectory(init_path if init_path.is_dir() else init_path.parent)
    if run.started and init_path in (run.path, run.model_file):
        stored = run.read_config()
        crop, crop_size = stored.crop, stored.crop_size
        is_same_source = stored.src == domains.specs["src"]
        if (
            is_same_source
            or run.read_manifest().fingerprints.get("src") == source.compute_fingerprint()
        ):
            sizes["size"], sizes["max_size"] = stored.get_size_limits("src")
    else:
        crop, crop_size = 0, config.with_input_size(domains.shorter_side).crop_size
    sizes["max_size"] = min(sizes["max_size"], MAX_SIDE)
    if crop_size < sizes["size"] and (crop or config.preset != "paper"):
        crop = compute_crop_size(source, sizes["size"], sizes["max_size"], crop_size)
    inherited = {
        key: value for key, value in (sizes | {"crop": crop}).items() if key not in overrides
    }
    return msgspec.structs.replace(config, **inherited).with_input_size(domains.shorter_side)


def _adjust_config_for_small_objects(
    unsized_config: TrainConfig, config: TrainConfig, domains: Domains
) -> TrainConfig:
    """Upscale the images and shrink the anchors for small objects. Crops bound the step time."""
    source, size_limits = domains.size_reference, config.get_size_limits("src")
    size = compute_min_input_size(source, *size_limits)
    if size != size_limits[0] and not unsized_config.max_size:
        enlarged_config = msgspec.structs.replace(unsized_config, size=size).with_input_size(size)
        crop = unsized_config.crop or compute_crop_size(
            source, *enlarged_config.get_size_limits("src"), config.crop_size
        )
        config = msgspec.structs.replace(enlarged_config, crop=crop)
    anchors = config.detector.get_anchor_sizes()
    small_size = compute_small_object_size(source, *config.get_size_limits("src"))
    if anchors and (sizes := extend_anchors_to_small_objects(anchors, small_size)):
        detector = merge_settings(
            config.detector.build_anchor_overrides(sizes), config.detector_overrides
        )
        config = config.with_detector_overrides(detector)
    return config
