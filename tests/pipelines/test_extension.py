"""A detector family and a method that are defined outside daod, through its three plain dicts."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import daod
from daod.data import read_image
from daod.detector import (
    MODELS,
    BaseDetectorConfig,
    Detector,
    DetectorOutput,
    GroundTruth,
    PaddedDetections,
)
from daod.detector.backbones.base import Backbone
from daod.engine.trainer import Trainer
from daod.methods import METHODS, Method
from daod.pipelines.pipeline import Stage
from daod.pipelines.recipes import RECIPES
from daod.pipelines.training import TrainDetectorStage
from daod.utils.file_io import write_text
from daod.utils.settings import Settings
from tests import support
from tests.cli.test_dense import write_grid


class ConvBackbone(Backbone):
    strides = (4,)

    def __init__(self, channels):
        super().__init__()
        self.channels = channels
        self.layers = nn.Sequential(
            nn.Conv2d(3, channels, 5, 2, 2),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 5, 2, 2),
            nn.ReLU(),
        )

    def forward(self, images):
        return [self.layers(images)]


class OneStageConfig(BaseDetectorConfig, frozen=True, kw_only=True, tag="test_one_stage"):
    channels: int = 16

    def build_model(self, classes, weights):
        return OneStageDetector(config=self, classes=classes, backbone=ConvBackbone(self.channels))


class OneStageDetector(Detector):
    """Predicts a score per class and a box at each location, as CenterNet does."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.head = nn.Conv2d(self.backbone.channels, 4 + len(self.classes), 3, padding=1)

    def run_head(self, features):
        """Return the logits [B, K, H, W], the boxes [B, H * W, 4] and the locations [H * W, 2]."""
        outputs, [stride] = self.head(features.maps[0]).float(), features.strides
        rows, columns = (torch.arange(length) for length in outputs.shape[2:])
        locations = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * stride
        distances = F.softplus(outputs[:, :4].flatten(2).mT) * stride
        boxes = torch.cat([locations - distances[..., :2], locations + distances[..., 2:]], -1)
        return outputs[:, 4:], boxes, locations

    def compute_losses(self, features, targets):
        logits, boxes, locations = self.run_head(features.select_images(slice(len(targets.boxes))))
        centres = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2
        distances = (locations[:, None] - centres[:, None]).abs().amax(-1)
        distances, matches = distances.masked_fill(targets.labels[:, None] < 1, torch.inf).min(-1)
        is_positive = distances <= features.strides[0] / 2
        labels = targets.labels.gather(1, matches) * is_positive
        one_hot = F.one_hot(labels, len(self.classes) + 1)[..., 1:].float()
        box_errors = (boxes - targets.boxes.take_along_dim(matches[..., None], 1)).abs().mean(-1)
        class_loss = F.binary_cross_entropy_with_logits(
            logits.flatten(2).mT, one_hot, reduction="sum"
        )
        positive_count = is_positive.sum().clamp(min=1)
        box_loss = (box_errors * is_positive).sum()
        return DetectorOutput(
            {"class": class_loss / positive_count, "box": box_loss / positive_count}
        )

    def predict_padded(self, features, *, score_threshold, max_detections):
        logits, boxes, _ = self.run_head(features)
        is_peak = logits == F.max_pool2d(logits, 3, 1, 1)
        scores, labels = (logits.sigmoid() * is_peak).flatten(2).max(1)
        scores, indices = scores.topk(min(max_detections, scores.shape[1]))
        boxes, labels = boxes.take_along_dim(indices[..., None], 1), labels.gather(1, indices) + 1
        return PaddedDetections(boxes, scores, labels, (scores > score_threshold).sum(1))


class AlignmentOptions(Settings, frozen=True, kw_only=True):
    weight: float = 1.0


class MeanAlignment(Method):
    """The detection losses, and the distance between the domains' mean features."""

    Options = AlignmentOptions

    @staticmethod
    def get_phases(options):
        return {0: ("src", "tgt")}

    def forward(self, batch):
        features = self.detector.extract_features(batch.images, batch.image_sizes)
        source, target = batch.get_domain_slice("src"), batch.get_domain_slice("tgt")
        targets = GroundTruth(batch.boxes[source], batch.labels[source])
        means = features.maps[0].float().mean((2, 3))
        alignment = F.mse_loss(means[source].mean(0), means[target].mean(0))
        losses = self.detector.compute_losses(features, targets).losses
        return losses | {"alignment": self.options.weight * alignment}


class MeasureTargetStage(Stage):
    """Writes the mean colour of the first target image."""

    def is_complete(self, context):
        return (context.run.path / "mean.json").exists()

    def run_stage(self, context):
        pixels = np.asarray(read_image(context.datasets["tgt"][0].path))
        write_text(context.run.path / "mean.json", json.dumps((pixels / 255).mean((0, 1)).tolist()))


class TrainNormalizedStage(TrainDetectorStage):
    """Trains a detector that subtracts that colour from its input."""

    def load_method(self, context):
        method = super().load_method(context)
        mean = json.loads((context.run.path / "mean.json").read_text())
        method.detector.mean.view(3).copy_(torch.tensor(mean))
        return method


@pytest.fixture(autouse=True)
def _add_extensions(monkeypatch):
    monkeypatch.setitem(MODELS, "one-stage", OneStageConfig(backbone="conv"))
    monkeypatch.setitem(METHODS, "align", MeanAlignment)
    monkeypatch.setitem(RECIPES, "align", lambda _: [MeasureTargetStage(), TrainNormalizedStage()])


@pytest.fixture
def settings(tmp_path):
    return support.TINY | {
        "src": write_grid(tmp_path / "source", 4),
        "tgt": write_grid(tmp_path / "target", 4),
        "out": tmp_path / "run",
        "model": "one-stage",
        "method": "align",
        "precision": "fp32",
        "quiet": True,
    }


def test_new_detector_and_method_train_evaluate_and_predict(settings, tmp_path):
    overrides = {"adapt": {"weight": 0.5}, "detector": {"channels": 12}, "optimizer": {"lr": 0.01}}
    run = daod.train(**settings | overrides | {"steps": 150, "size": 128})

    detector = daod.load(run)
    assert isinstance(detector, OneStageDetector)
    assert detector.config.channels == 12
    assert detector.mean.flatten().tolist() == pytest.approx(
        json.loads((run / "mean.json").read_text())
    )
    assert "alignment" in (run / "metrics.jsonl").read_text()
    assert (run / "report.html").exists()
    assert daod.evaluate(run, quiet=True).ap50 > 50
    predicted = daod.predict(run, settings["tgt"], out=tmp_path / "out", threshold=0.2, quiet=True)
    assert predicted.boxes > 0


def test_resume_skips_complete_stage(settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            daod.train(**settings)
    monkeypatch.setattr(MeasureTargetStage, "run_stage", lambda *_: pytest.fail("ran twice"))
    assert daod.load(daod.train(**settings, resume=True, report=False))


def test_new_detector_trains_with_default_method(settings):
    run = daod.train(**settings | {"method": "teacher"}, report=False)
    assert isinstance(daod.load(run), OneStageDetector)
    assert (run / "labels.safetensors").exists()
