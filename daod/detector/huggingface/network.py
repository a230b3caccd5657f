"""Building transformers' `...ForObjectDetection` module, which this package calls the network."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from daod.detector.huggingface.architectures import get_architecture
from daod.utils.errors import UserError

# The suffixes of the config keys with which transformers would download or import code.
_CODE_KEYS = ("auto_map", "custom_pipelines", "quantization_config", "_implementation", "_kernels")


def parse_network_config(values: Mapping[str, Any], model_id: str) -> Any:
    """Return the transformers config of `values`, without any keys that refer to code."""
    get_architecture(values.get("model_type"), model_id)

    import transformers

    try:
        with _silence_transformers():
            config = transformers.AutoConfig.for_model(**_drop_code_keys(values))
    except Exception as error:  # the config classes share no error type
        raise UserError(
            f"transformers {transformers.__version__} rejects the config.json of hf:{model_id}: "
            f"{error}. Fix the file, or upgrade transformers."
        ) from error
    timm_name = getattr(getattr(config, "backbone_config", None), "backbone", None) or ""
    if ":" in timm_name:
        raise UserError(
            f"The backbone of hf:{model_id} is {timm_name!r}, which refers to another repository. "
            "Set it to the name of a timm architecture in config.json."
        )
    if hasattr(config, "backbone_config"):
        vars(config).pop("backbone", None)  # transformers would look this name up on the hub
    if hasattr(config, "anchor_image_size"):
        config.anchor_image_size = None  # precomputed anchors fit only one input size
    return config


def get_label_names(network_config: Any) -> list[str]:
    """Return the name of each class output."""
    names = network_config.id2label
    return [str(names.get(index, "")) for index in range(network_config.num_labels)]


def copy_with_label_names(network_config: Any, names: Sequence[str]) -> Any:
    """Return a copy of `network_config` with one class output for each of `names`."""
    network_config = copy.deepcopy(network_config)
    network_config.id2label = dict(enumerate(names))
    network_config.label2id = {name: index for index, name in enumerate(names)}
    return network_config


def build_network(network_config: Any) -> nn.Module:
    """Build the network with random fp32 weights."""
    from transformers import AutoModelForObjectDetection

    with _silence_transformers():
        return AutoModelForObjectDetection.from_config(
            network_config, dtype=torch.float32, trust_remote_code=False
        )


def load_network(network_config: Any, file: Path, model_id: str) -> nn.Module:
    """Build the network with the weights in the safetensors `file`, in fp32."""
    from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

    network_class = MODEL_FOR_OBJECT_DETECTION_MAPPING[type(network_config)]
    try:
        state_dict = safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{file} is not a safetensors file ({error}). Pass the model.safetensors of "
            f"hf:{model_id}. Pickled weights are never loaded."
        ) from error
    with _silence_transformers():  # from_pretrained also renames the keys of older versions
        network, report = network_class.from_pretrained(
            None,
            config=network_config,
            state_dict=state_dict,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    invalid_names = sorted(
        [*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]
    )
    if invalid_names := [name for name in invalid_names if "num_batches_tracked" not in name]:
        raise UserError(
            f"{file} does not hold the detector hf:{model_id}: {len(invalid_names)} tensors, such "
            f"as {invalid_names[0]}, are missing or have another shape. Use the weights of a "
            f"{network_class.__name__} with this config.json."
        )
    return network


def _drop_code_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _drop_code_keys(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not key.removesuffix("_internal").endswith(_CODE_KEYS)
    }


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Disable transformers' progress bars and warnings."""
    from transformers.utils import logging

    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
