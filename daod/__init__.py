"""Domain-adaptive object detection.

The public names load on first use, so that importing `daod` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from daod.utils.errors import UserError

if TYPE_CHECKING:
    from daod import ops
    from daod.api.analyze import analyze
    from daod.api.calibrate import calibrate
    from daod.api.doctor import doctor
    from daod.api.evaluate import evaluate
    from daod.api.export import export
    from daod.api.inspect import inspect
    from daod.api.predict import predict
    from daod.api.report import report
    from daod.api.reproduce import reproduce
    from daod.api.select import select
    from daod.api.shift import shift
    from daod.api.train import train
    from daod.demo.run import run_demo
    from daod.detector.faster_rcnn.torchvision_conversion import from_torchvision, to_torchvision
    from daod.methods.domain_losses import DomainLosses
    from daod.pipelines.run_directory import load

__version__ = "0.1.0"
__all__ = [
    "DomainLosses",
    "UserError",
    "analyze",
    "calibrate",
    "doctor",
    "evaluate",
    "export",
    "from_torchvision",
    "inspect",
    "load",
    "ops",
    "predict",
    "report",
    "reproduce",
    "run_demo",
    "select",
    "shift",
    "to_torchvision",
    "train",
]

_MODULE_BY_NAME = {
    "DomainLosses": "daod.methods.domain_losses",
    "analyze": "daod.api.analyze",
    "calibrate": "daod.api.calibrate",
    "doctor": "daod.api.doctor",
    "evaluate": "daod.api.evaluate",
    "export": "daod.api.export",
    "from_torchvision": "daod.detector.faster_rcnn.torchvision_conversion",
    "inspect": "daod.api.inspect",
    "load": "daod.pipelines.run_directory",
    "predict": "daod.api.predict",
    "report": "daod.api.report",
    "reproduce": "daod.api.reproduce",
    "run_demo": "daod.demo.run",
    "select": "daod.api.select",
    "shift": "daod.api.shift",
    "to_torchvision": "daod.detector.faster_rcnn.torchvision_conversion",
    "train": "daod.api.train",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("daod.ops")
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'daod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
