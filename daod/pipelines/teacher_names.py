"""The values of --teacher: a model to train, a trained detector, or a file of predictions.

A resolved value shows its kind, so that a run resumes after the path has been removed: the path of
a trained detector ends in .safetensors.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from daod.detector import is_model_name, is_pretrained_detector_name
from daod.detector.huggingface.config import HF_PREFIX, make_directory_absolute
from daod.inference.prediction_files import resolve_predictions_spec
from daod.methods.self_training import SelfTrainingOptions
from daod.utils.errors import UserError
from daod.utils.settings import Settings

AUTO_TEACHER = "auto"
PRETRAINED_TEACHER = "hf:facebook/detr-resnet-50"
_MODEL_SUFFIX = ".safetensors"
_MODEL_FILENAME = f"model{_MODEL_SUFFIX}"


def is_trainable_teacher(name: str) -> bool:
    return is_model_name(name) and not is_pretrained_detector_name(name)


def is_detector_teacher(name: str) -> bool:
    return is_pretrained_detector_name(name) or name.endswith(_MODEL_SUFFIX)


def resolve_teacher_name(name: str) -> str:
    """Return the value of --teacher in a form that is independent of the working directory."""
    if is_pretrained_detector_name(name):
        return make_directory_absolute(name)
    if is_model_name(name):
        return name
    if name.endswith(_MODEL_SUFFIX):
        return str(Path(name).absolute())
    if (Path(name) / "run.json").is_file():
        return str(Path(name).resolve() / _MODEL_FILENAME)
    try:
        return resolve_predictions_spec(name)
    except UserError as error:
        raise UserError(
            f"--teacher {name} is not auto, a model such as dinov2, hf:ID, a run or a file of "
            f"predictions: {error}"
        ) from error


def restore_teacher_names(requested: Any, stored: Sequence[str]) -> Any:
    """Return `requested` with the `stored` name of each detector whose directory is gone.

    The run has a copy of that detector.
    """
    if not isinstance(requested, list | tuple):
        return requested
    by_directory = {name.removesuffix(f"{os.sep}{_MODEL_FILENAME}"): name for name in stored}

    def restore_name(name: str) -> str:
        prefix = HF_PREFIX if is_pretrained_detector_name(name) else ""
        return by_directory.get(f"{prefix}{Path(name.removeprefix(prefix)).resolve()}", name)

    return [restore_name(name) if isinstance(name, str) else name for name in requested]


def list_detector_teachers(options: SelfTrainingOptions) -> list[str]:
    return [name for name in options.teachers if is_detector_teacher(name)]


def list_file_teachers(options: Settings) -> list[str]:
    """Return the files of predictions in the [adapt] table of any method."""
    return [
        name
        for name in getattr(options, "teachers", ())
        if not (is_detector_teacher(name) or is_trainable_teacher(name))
    ]
