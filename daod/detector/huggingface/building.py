"""Building a transformers detector, with the user's classes or its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from daod.data.dataset import deduplicate_classes, rename_classes
from daod.detector.huggingface.class_outputs import list_pretrained_classes
from daod.detector.huggingface.config import (
    HF_PREFIX,
    TransformersDetectorConfig,
    get_transformers_config,
    is_pretrained_detector_name,
)
from daod.detector.huggingface.model import TransformersDetector
from daod.detector.huggingface.network import get_label_names, load_network
from daod.detector.initialization import copy_initial_weights
from daod.runtime.device import resolve_device
from daod.utils.errors import UserError


def build_transformers_detector(
    config: TransformersDetectorConfig, classes: Sequence[str], weights: str
) -> TransformersDetector:
    """Build a detector for `classes`. `weights` is "random", "imagenet" or a file path."""
    detector = TransformersDetector(config=config, classes=classes)
    if weights != "random":
        _, file = config.resolve_weights(weights)
        copy_initial_weights(detector, _load_with_pretrained_classes(config, file))
        detector.mark_backbone_pretrained()
    return detector


def load_pretrained_detector(
    name: str, device: str | torch.device = "cpu", mapping: Mapping[str, str] | None = None
) -> TransformersDetector:
    """Load the model `name`, which is "hf:ID", in eval mode with its own classes and resizing.

    Args:
        mapping: renames its classes. Those that get the same name are merged.
    """
    if not is_pretrained_detector_name(name):
        raise UserError(f"{name!r} is not the name of a pretrained detector. Pass hf:ID.")
    config = get_transformers_config(name.removeprefix(HF_PREFIX)).with_model_files()
    _, file = config.resolve_weights("imagenet")
    detector = _load_with_pretrained_classes(
        config.with_overrides({"processor_resize": True}), file
    )
    if mapping:
        classes = deduplicate_classes(rename_classes(detector.classes, mapping))
        merged_config = detector.config.with_overrides({"class_map": dict(mapping)})
        detector = build_transformers_detector(merged_config, classes, "imagenet")
    detector.to(memory_format=torch.channels_last)
    return detector.to(resolve_device(device)).eval()


def _load_with_pretrained_classes(
    config: TransformersDetectorConfig, file: Path
) -> TransformersDetector:
    network_config = config.parse_architecture()
    with torch.random.fork_rng(devices=[]):
        network = load_network(network_config, file, config.model_id)
    classes = list_pretrained_classes(get_label_names(network_config))
    if not classes:
        raise UserError(f"hf:{config.model_id} names no class. Set id2label in its config.json.")
    return TransformersDetector(config=config, classes=classes, network=network)
