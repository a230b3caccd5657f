"""The `Detector` interface and its families, which are independent of domain adaptation."""

from daod.detector.building import MODELS, build_detector, get_model_config, is_model_name
from daod.detector.config import BaseDetectorConfig
from daod.detector.faster_rcnn.model import DetectorConfig, FasterRCNN
from daod.detector.huggingface.building import load_pretrained_detector
from daod.detector.huggingface.config import is_pretrained_detector_name
from daod.detector.huggingface.model import TransformersDetector
from daod.detector.protocol import Detector
from daod.detector.source_statistics import SourceStatistics
from daod.detector.structures import (
    DetectorOutput,
    Features,
    GroundTruth,
    PaddedDetections,
    Proposals,
)

__all__ = [
    "MODELS",
    "BaseDetectorConfig",
    "Detector",
    "DetectorConfig",
    "DetectorOutput",
    "FasterRCNN",
    "Features",
    "GroundTruth",
    "PaddedDetections",
    "Proposals",
    "SourceStatistics",
    "TransformersDetector",
    "build_detector",
    "get_model_config",
    "is_model_name",
    "is_pretrained_detector_name",
    "load_pretrained_detector",
]
