"""--init: starting from another detector's weights."""

import argparse
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch

from daod.data import match_class_names
from daod.detector import MODELS, BaseDetectorConfig, Detector, SourceStatistics
from daod.detector.backbones.weights import is_safetensors_file
from daod.detector.ensemble.model import Ensemble
from daod.detector.faster_rcnn.torchvision_conversion import from_torchvision
from daod.pipelines.run_directory import RunDirectory, load
from daod.utils.errors import UserError

_COCO_DIGEST = "258fb6c6"  # of torchvision's COCO weights, whose batch norm epsilon is 0


def load_initial_detector(init: str) -> Detector:
    """Load a daod run or model file, or torchvision's `fasterrcnn_resnet50_fpn` weights.

    For a run whose model is an ensemble, this is the student that the run has kept beside it.
    """
    path = Path(init)
    run = RunDirectory(path if path.is_dir() else path.parent)
    if path in (run.path, run.model_file) and run.finished and run.student_file.exists():
        return load(run.student_file)
    detector = _load_detector(init)
    if isinstance(detector, Ensemble):
        raise UserError(
            f"--init {init} is an ensemble, which cannot be trained. Pass it as --teacher."
        )
    return detector


def _load_detector(init: str) -> Detector:
    path = Path(init)
    if not path.exists():
        raise UserError(f"--init {init}: no such run or file. Check the path.")
    if path.is_dir():
        return load(path)
    state: Any
    try:
        if is_safetensors_file(path):
            state = safetensors.torch.load_file(path)
        else:  # torchvision's training script stores its arguments beside the weights
            with torch.serialization.safe_globals([argparse.Namespace]):
                state = torch.load(path, "cpu", weights_only=True)
        state = state.get("model", state)
        # Every daod detector has these buffers, and torchvision's has neither.
        return (
            load(path)
            if {"mean", "std"} <= state.keys()
            else _convert_torchvision_state(state, path)
        )
    except UserError:
        raise
    except Exception as error:  # the loaders share no error type
        raise UserError(
            f"--init {init} is neither a daod run nor the weights of torchvision's "
            f"fasterrcnn_resnet50_fpn ({type(error).__name__}). A pickled model is never loaded: "
            "save its state_dict(). Pass backbone weights as --weights."
        ) from error


def _convert_torchvision_state(state: dict[str, torch.Tensor], path: Path) -> Detector:
    """Build the detector of the torchvision `state` that was read from `path`."""
    from torchvision.models import detection
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    state = {name.removeprefix("module."): value for name, value in state.items()}
    logit_count = len(state["roi_heads.box_predictor.cls_score.bias"])
    sidecar_file = path.with_name(path.name + ".json")  # as `daod export` writes it
    sidecar = json.loads(sidecar_file.read_bytes()) if sidecar_file.exists() else {}
    arguments = sidecar.get("arguments", {})
    arguments |= {"weights": None, "weights_backbone": None, "num_classes": logit_count}
    if "anchors" in sidecar:
        arguments["rpn_anchor_generator"] = AnchorGenerator(**sidecar["anchors"])
    if "pooling" in sidecar:
        arguments["box_roi_pool"] = MultiScaleRoIAlign(**sidecar["pooling"])
    model = detection.fasterrcnn_resnet50_fpn(**arguments)
    model.load_state_dict(state)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    for module in model.modules():
        if digest.startswith(_COCO_DIGEST) and isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 0
    coco_classes = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    classes = coco_classes[1:] if logit_count == len(coco_classes) else [""] * (logit_count - 1)
    if sidecar:
        classes = sidecar["classes"][-(logit_count - 1) :]
    detector = from_torchvision(model, classes)
    if "min_size" in arguments:  # the export of a run, which was trained on antialiased images
        detector.config = msgspec.structs.replace(detector.config, antialias=True)
    return detector


def has_trained_size(config: BaseDetectorConfig) -> bool:
    """Return whether `config.size` comes from a run. A plain state dict stores no input size."""
    return config.antialias


def get_source_statistics(initial: Detector, classes: Sequence[str]) -> SourceStatistics:
    """Return the statistics that `initial` stores, for a subset of its `classes`.

    A file without statistics gets those of one image with no objects, which constrain nothing.
    """
    statistics = initial.source_statistics or SourceStatistics(
        classes=initial.classes,
        image_count=1,
        object_counts=(0,) * len(initial.classes),
        size_quantiles=((),) * len(initial.classes),
    )
    indices = match_class_names(classes, initial.classes)
    return msgspec.structs.replace(
        statistics,
        classes=tuple(classes),
        object_counts=tuple(statistics.object_counts[index] for index in indices),
        size_quantiles=tuple(statistics.size_quantiles[index] for index in indices),
    )


def read_class_mapping(init: str) -> dict[str, str]:
    """Return the --map of the run that --init names, or of the run whose file it names."""
    run = RunDirectory(init if Path(init).is_dir() else Path(init).parent)
    return run.read_settings().get("map", {}) if run.started else {}


def get_inherited_settings(initial: Detector) -> dict[str, Any]:
    """Return the model and the [detector] table that the weights of `initial` were trained with."""
    config = initial.config
    names = {(type(model), model.backbone): name for name, model in MODELS.items()}
    model = names.get((type(config), config.backbone), config.backbone)  # or else PREFIX:NAME
    detector = config.get_architecture_settings()
    for name in ("mean", "std"):
        # The model applies its buffers, which in a format 1 file can differ from its config.
        applied, configured = initial.get_buffer(name).flatten(), getattr(config, name)
        is_same = torch.equal(applied, torch.tensor(configured))
        detector[name] = configured if is_same else applied.tolist()
    return {"model": model, "detector": detector}
