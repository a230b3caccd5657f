"""Domain Adaptive Faster R-CNN (Chen, Li, Sakaridis, Dai and Van Gool, CVPR 2018)."""

from typing import Any, ClassVar

from daod.dataloading.batch import Batch
from daod.detector import Detector, GroundTruth
from daod.engine.train_module import Losses
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN, Method, Phases
from daod.methods.discriminators import fork_features
from daod.methods.domain_losses import DAFOptions, DomainLossesMixin, Instances


class DomainAdaptiveFasterRCNN(Method, DomainLossesMixin):
    """Adversarial alignment of the feature maps, and of any instance features."""

    Options = DAFOptions
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "fast": {
            "adapt": {"reversal": 0.5, "image_width": 128, "instance_width": 256},
            "optimizer": {"adaptation_lr": 4.0},
        },
        "accurate": {"augment": "strong"},
        "paper": {"adapt": {"image": 1.0, "normalize": "pyramids"}},
    }
    options: DAFOptions

    def __init__(self, *, detector: Detector, options: DAFOptions) -> None:
        super().__init__(detector=detector, options=options)
        backbone = detector.backbone
        self.add_discriminators(
            options, backbone.channels, backbone.strides, detector.instance_channels
        )

    @staticmethod
    def get_phases(options: DAFOptions) -> Phases:
        return {0: (SOURCE_DOMAIN, TARGET_DOMAIN)}

    def forward(self, batch: Batch) -> Losses:
        features = self.detector.extract_features(batch.images, batch.image_sizes)
        reversed_features = features
        if self.image is not None:
            features, reversed_features = fork_features(features, self.reversal)

        targets = GroundTruth(batch.boxes, batch.labels, unlabelled_count=batch.images_per_domain)
        if self.instance is None:
            targets = targets.select_labelled()
        losses, instance_features, instance_mask = self.detector.compute_losses(features, targets)

        instances = None
        if instance_features is not None and instance_mask is not None:
            instances = Instances(instance_features, instance_mask)
        domains = batch.compute_domain_indices()
        return losses | self.compute_domain_losses(reversed_features, instances, domains)
