"""Export to a state dict for torchvision's `fasterrcnn_resnet50_fpn`."""

import io
import json

import torch

from daod.detector import Detector, FasterRCNN
from daod.detector.faster_rcnn.torchvision_conversion import (
    get_torchvision_arguments,
    to_torchvision,
)
from daod.exporters.metadata import get_optional_metadata
from daod.utils.errors import UserError


def serialize_for_torchvision(
    detector: Detector, score_threshold: float | None = None
) -> tuple[bytes, bytes]:
    """Serialize `detector` for torchvision.

    Args:
        score_threshold: replaces the calibrated thresholds and the config's.

    Returns:
        The state dict, and a JSON file with the class names and the constructor arguments.

    Raises:
        UserError: if torchvision has no equivalent of `detector`.
    """
    if not isinstance(detector, FasterRCNN):
        raise UserError(
            "Export to torchvision supports only Faster R-CNN, but the detector is a "
            f"{type(detector).__name__}. Export to ONNX, or train with --model r50-fpn."
        )
    buffer = io.BytesIO()
    torch.save(to_torchvision(detector).state_dict(), buffer)
    arguments = get_torchvision_arguments(detector)
    arguments |= get_optional_metadata(detector, score_threshold)
    if "score_thresholds" in arguments:  # torchvision has one threshold for all classes
        arguments["arguments"]["box_score_thresh"] = min(arguments["score_thresholds"])
    return buffer.getvalue(), (json.dumps(arguments, indent=2) + "\n").encode()
