"""Assembling an ensemble from trained detectors."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from daod.detector.ensemble.crop_classifier import CropClassifier
from daod.detector.ensemble.model import Ensemble, EnsembleConfig, MemberConfig
from daod.detector.ensemble.views import ViewConfig
from daod.detector.protocol import Detector


class Member(NamedTuple):
    """A detector at its input size, with the fields of `MemberConfig`."""

    name: str
    detector: Detector
    class_indices: Sequence[Sequence[int]]
    class_weights: Sequence[float]
    uses_tta: bool = True  # whether to add a flipped view at the backbone's `tta_scale`

    def build_config(self) -> MemberConfig:
        size = self.detector.config.size
        flipped_view = ViewConfig(size=round(size * self.detector.backbone.tta_scale), flip=True)
        uses_tta = self.uses_tta and not isinstance(self.detector, Ensemble)  # which has its own
        return MemberConfig(
            name=self.name,
            detector=msgspec.to_builtins(self.detector.config),
            classes=self.detector.classes,
            views=(ViewConfig(size=size), *([flipped_view] if uses_tta else [])),
            class_indices=tuple(
                tuple(map(int, indices)) if weight else ()
                for indices, weight in zip(self.class_indices, self.class_weights, strict=True)
            ),
            class_weights=tuple(map(float, self.class_weights)),
        )


def build_ensemble(
    members: Sequence[Member], classes: Sequence[str], classifier: CropClassifier | None = None
) -> Ensemble:
    """Return an ensemble in eval mode that shares the weights of `members`.

    Its input size is that of the largest view, so that no view is upscaled.
    """
    configs = [member.build_config() for member in members]
    size = max(view.size for config in configs for view in config.views)
    config = EnsembleConfig(
        size=size,
        max_size=max(member.detector.config.with_size(size).max_size for member in members),
        base_size=size,
        members=tuple(configs),
        classifier=classifier.config if classifier else None,
        detections=max(member.detector.get_detection_limit() for member in members),
    )
    detectors = [member.detector for member in members]
    ensemble = Ensemble(config=config, classes=classes, members=detectors, classifier=classifier)
    return ensemble.to(detectors[0].device).eval()
