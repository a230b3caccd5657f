"""The source-only baseline: supervised training on the source domain."""

from typing import Any

from daod.dataloading.batch import Batch
from daod.detector import GroundTruth
from daod.engine.train_module import Losses
from daod.methods.base import SOURCE_DOMAIN, Method, Phases


class SourceOnly(Method):
    @staticmethod
    def get_phases(options: Any) -> Phases:
        return {0: (SOURCE_DOMAIN,)}

    def forward(self, batch: Batch) -> Losses:
        features = self.detector.extract_features(batch.images, batch.image_sizes)
        return self.detector.compute_losses(features, GroundTruth(batch.boxes, batch.labels)).losses
