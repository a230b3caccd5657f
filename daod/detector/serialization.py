"""The model file: a detector's weights, config, classes and source statistics."""

from pathlib import Path
from typing import Any

import msgspec
import torch

import daod
from daod.data.intensity import IntensityMapping
from daod.detector.building import build_uninitialized_detector, parse_detector_config
from daod.detector.protocol import Detector
from daod.detector.source_statistics import SourceStatistics
from daod.detector.thresholds import read_thresholds
from daod.runtime.device import resolve_device
from daod.runtime.tensor_io import read_tensors, write_tensors
from daod.utils.errors import UserError
from daod.utils.settings import parse_settings

# Of model files and run directories. Raise it for any new key that an older daod would reject.
FORMAT_VERSION = 2


def check_format(version: int, path: Path) -> None:
    """Raise a `UserError` if `path` has a newer format `version` than this daod reads."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} is in run format {version}, and daod {daod.__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade daod."
        )


def save_detector(detector: Detector, file: Path, **extra_metadata: Any) -> None:
    """Write the model file that `load_detector` reads."""
    settings = msgspec.to_builtins(detector.config)
    if detector.intensity:  # in the config, so that a version that cannot apply it rejects the file
        settings["intensity"] = msgspec.to_builtins(detector.intensity)
    metadata = {"format": FORMAT_VERSION, "classes": detector.classes, "detector": settings}
    if detector.source_statistics is not None:
        metadata["source_statistics"] = msgspec.to_builtins(detector.source_statistics)
    write_tensors(file, detector.state_dict(), metadata | extra_metadata)


def load_detector(file: Path, device: str | torch.device = "cpu") -> Detector:
    """Load a model file, and return its detector in eval mode."""
    state_dict, metadata = read_tensors(file)
    try:
        check_format(metadata["format"], file)
        settings = dict(metadata["detector"])
        mappings = settings.pop("intensity", ())
        config = parse_detector_config(settings)
        detector = build_uninitialized_detector(config, metadata["classes"])
        detector.intensity = tuple(parse_settings(IntensityMapping, values) for values in mappings)
        if statistics := metadata.get("source_statistics"):
            detector.source_statistics = msgspec.convert(statistics, SourceStatistics)
        detector.load_state_dict(state_dict)
    except (LookupError, TypeError, ValueError, RuntimeError, msgspec.ValidationError) as error:
        raise UserError(f"{file} is not the model.safetensors of a run: {error}.") from error
    detector.calibrated_thresholds = read_thresholds(file)
    return detector.to(resolve_device(device)).eval()
