"""Reading a model's files from a local directory or the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from daod.detector.huggingface.architectures import Architecture, get_architecture
from daod.detector.huggingface.network import parse_network_config
from daod.utils.errors import UserError

WEIGHTS_FILENAME = "model.safetensors"

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DETR_SIZE = {"shortest_edge": 800, "longest_edge": 1333}
_RT_DETR_SIZE = {"height": 640, "width": 640}


def locate_file(model_id: str, filename: str, revision: str = "") -> Path | None:
    """Return the local path of a model's file, or None if the model has no such file.

    The hub is contacted only for a file that is not cached.
    """
    directory = Path(model_id).expanduser()
    if model_id and directory.is_dir():
        return directory / filename if (directory / filename).is_file() else None

    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        path = huggingface_hub.try_to_load_from_cache(model_id, filename, revision=revision or None)
        if path is None:
            path = huggingface_hub.hf_hub_download(model_id, filename, revision=revision or None)
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub client and its HTTP library share no error type
        raise UserError(
            f"hf:{model_id} is not a local directory, and its {filename} is not cached and could "
            f"not be downloaded from the Hugging Face hub ({type(error).__name__}). Check the "
            "name, or download the model and pass hf:DIRECTORY."
        ) from error
    return Path(path) if isinstance(path, str) else None  # the cache also records missing files


def locate_weights(model_id: str, revision: str = "") -> Path:
    """Return the local path of a model's weights."""
    path = locate_file(model_id, WEIGHTS_FILENAME, revision)
    if path is None:
        raise UserError(
            f"hf:{model_id} has no {WEIGHTS_FILENAME}, and pickled or sharded weights are never "
            "loaded. Write the model with transformers' save_pretrained, and pass hf:DIRECTORY."
        )
    return path


def read_model_settings(model_id: str) -> dict[str, Any]:
    """Return the fields of `TransformersDetectorConfig` that the model's files determine."""
    network_values = _read_json(model_id, "config.json")
    if network_values is None:
        raise UserError(
            f"hf:{model_id} has no config.json, so it is not a transformers model. Pass a hub "
            "name, or a directory that save_pretrained wrote."
        )
    architecture = get_architecture(network_values.get("model_type"), model_id)
    network_config = parse_network_config(network_values, model_id)
    processor_values = _read_json(model_id, "preprocessor_config.json") or {}
    try:
        settings = _parse_preprocessing(processor_values, architecture)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"hf:{model_id} has an invalid size or normalization in preprocessor_config.json "
            f"({error!r}). Write that file with the image processor's save_pretrained."
        ) from error
    # Unlike the file, this names every default and the backbone, so parsing it needs no network.
    complete_values = json.loads(network_config.to_json_string(use_diff=False))
    return settings | {"architecture": json.dumps(complete_values, separators=(",", ":"))}


def _read_json(model_id: str, filename: str) -> dict[str, Any] | None:
    path = locate_file(model_id, filename)
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a JSON object: {error}. Replace the file.") from error


def _parse_preprocessing(values: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Convert an image processor's `values`. Missing ones have that processor's defaults."""
    is_rt_detr = architecture.class_loss == "varifocal"
    mean, std = (0.0,) * 3, (1.0,) * 3
    if values.get("do_normalize", not is_rt_detr):
        mean, std = values.get("image_mean", _IMAGENET_MEAN), values.get("image_std", _IMAGENET_STD)
    # daod's pixels are in 0..1, which is the result of the usual factor of 1 / 255.
    scale = 255 * (values.get("rescale_factor", 1 / 255) if values.get("do_rescale", True) else 1)
    settings = {"mean": [x / scale for x in mean], "std": [x / scale for x in std]}

    size = values.get("size") or (_RT_DETR_SIZE if is_rt_detr else _DETR_SIZE)
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": values.get("max_size")}
    if size.get("shortest_edge"):
        shorter_side = int(size["shortest_edge"])
        longer_side = int(size.get("longest_edge") or _get_default_max_size(shorter_side))
        return settings | {"size": shorter_side, "max_size": longer_side}
    if size.get("max_height"):
        shorter_side, longer_side = sorted([int(size["max_height"]), int(size["max_width"])])
        return settings | {"size": shorter_side, "max_size": longer_side}
    width, height = int(size["width"]), int(size["height"])
    shorter_side = min(width, height)
    return settings | {
        "size": shorter_side,
        "max_size": max(width, height, _get_default_max_size(shorter_side)),
        "fixed_aspect_ratio": width / height,
    }


def _get_default_max_size(size: int) -> int:
    return size * _DETR_SIZE["longest_edge"] // _DETR_SIZE["shortest_edge"]
