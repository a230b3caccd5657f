"""Self-training: on the source and, after any burn-in, on the target with a teacher's labels."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch
from msgspec import field
from torch import Tensor

from daod.dataloading.batch import Batch
from daod.dataloading.photometric import erase_random_rectangles, mask_random_blocks
from daod.detector import Detector, FasterRCNN, GroundTruth
from daod.engine.train_module import Losses
from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN, TARGET_DOMAIN, Method, Phases
from daod.methods.distillation import compute_distillation_losses
from daod.methods.diversify import DiversificationOptions, apply_style_transfer
from daod.utils.errors import UserError
from daod.utils.settings import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt

EMA_TEACHER = "average"  # the value of adapt.labeller for the student's own EMA, as in ALDI

_WEAK_TARGET_DOMAIN = "weak_tgt"  # the EMA teacher's view: no photometric augmentation


class SelfTrainingOptions(DiversificationOptions, frozen=True, kw_only=True):
    burn_in: Fraction = 0.0  # the fraction of the steps that trains on the source only
    teachers: tuple[str, ...] = ()  # the values of --teacher
    # A model name to train, a finished run, EMA_TEACHER, or "" if `teachers` names no model.
    teacher: str = field(default="auto", name="labeller")
    teacher_weights: str = field(default="", name="labeller_weights")  # of its backbone
    # The steps of the teacher and of the source-only baseline, as multiples of the student's.
    teacher_steps: PositiveFloat = field(default=1.12, name="labeller_steps")
    baseline_steps: NonNegativeFloat = 1.0
    # The final fraction of the steps, which scales objects only to about the target's sizes.
    narrow_scale_fraction: Fraction = field(default=0.4, name="true_size")
    erase: bool = False  # random erasing on source images, and block masking on target images
    # Whether to keep the checkpoint with the best label-free score, in place of the last one.
    select_checkpoint: bool = field(default=True, name="choose")
    # Whether the teacher, alone or with the student, can be the run's model.
    select_teacher: bool = field(default=False, name="choose_teacher")
    classifier: str = ""  # the crop classifier's backbone, or "" for none
    holdout: Fraction = 0.0  # of the pseudo-labelled images, which only score the candidates
    # The maximum number of rounds. A further one runs while the student lags behind the teacher.
    rounds: PositiveInt = 1
    round_steps: PositiveFloat = 3.0  # of each further round, as a multiple of the first's


class SelfTraining(Method):
    """Trains on fixed pseudo-labels, or distils the student's EMA on the target images."""

    Options = SelfTrainingOptions
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "fast": {"augment": "strong", "adapt": {"holdout": 0.15}},
        "accurate": {
            "augment": "strong",
            "adapt": {"labeller_steps": 0.25, "baseline_steps": 0.5, "holdout": 0.15},
        },
        "paper": {
            "model": "r50-fpn",
            "steps": 25_000,
            "batch": 24,
            "size": 1024,
            "max_size": 2048,
            "augment": "strong",
            "ema": 0.1,  # of 25,000 steps: a decay of 0.9996
            "ema_grows": False,
            "accumulate": True,
            "optimizer": {"lr": 0.06, "weight_decay": 1e-4, "warmup": 0.004, "drop_at": 1.0},
            "adapt": {
                "burn_in": 0.4,
                "labeller": EMA_TEACHER,
                "baseline_steps": 0.0,
                "imitate": 0.0,
                "mosaics": False,
                "resize": False,
                "erase": True,
                "choose": False,
            },
        },
    }
    options: SelfTrainingOptions

    def __init__(self, *, detector: Detector, options: SelfTrainingOptions) -> None:
        super().__init__(detector=detector, options=options)
        if options.teacher == EMA_TEACHER and not isinstance(detector, FasterRCNN):
            raise UserError(
                f"adapt.labeller={EMA_TEACHER} needs a Faster R-CNN, but the model is a "
                f"{type(detector).__name__}. Use another adapt.labeller."
            )
        self._is_incomplete: Tensor | None = None  # [K]

    def set_incomplete_classes(self, is_incomplete: Sequence[bool]) -> None:
        """Mark the classes whose pseudo-labels may miss most objects in the target."""
        self._is_incomplete = None
        if any(is_incomplete):
            self._is_incomplete = torch.tensor(is_incomplete, device=self.detector.device)

    @staticmethod
    def get_phases(options: SelfTrainingOptions) -> Phases:
        style_domains = options.get_style_domains()
        return {
            0: (SOURCE_DOMAIN, *style_domains),
            options.burn_in: (SOURCE_DOMAIN, TARGET_DOMAIN, *style_domains),
        }

    @staticmethod
    def get_diversification(options: SelfTrainingOptions) -> DiversificationOptions:
        return options

    @staticmethod
    def get_narrow_scale_fraction(options: SelfTrainingOptions) -> float:
        return options.narrow_scale_fraction

    @property
    def burn_in_steps(self) -> int:
        return round(self.options.burn_in * self.context.steps)

    def prepare_batch(self, batch: Batch, step: int) -> Batch:
        """Augment the student's images. For an EMA teacher, append the weakly augmented target."""
        strong_batch = self._transfer_style(batch)
        strong_batch = super().prepare_batch(strong_batch, step)
        if self.options.erase:
            strong_batch = _erase_and_mask(strong_batch)
        if self.options.teacher != EMA_TEACHER or TARGET_DOMAIN not in batch.domains:
            return strong_batch
        if step == self.burn_in_steps:
            self.detector.load_state_dict(self.context.get_ema_module(self.detector).state_dict())
        weak_batch = batch.select_domains(TARGET_DOMAIN)._replace(domains=(_WEAK_TARGET_DOMAIN,))
        return strong_batch.concatenate(weak_batch)

    def _transfer_style(self, batch: Batch) -> Batch:
        """Apply style transfer to every domain but the labelled target."""
        if LABELLED_TARGET_DOMAIN not in batch.domains:
            return apply_style_transfer(batch, self.options.style_probability)
        transferred = self._transfer_style(batch.select_domains(*batch.domains[:-1]))
        return transferred.concatenate(batch.select_domains(LABELLED_TARGET_DOMAIN))

    def forward(self, batch: Batch) -> Losses:
        if _WEAK_TARGET_DOMAIN in batch.domains:
            return self._compute_losses_with_ema_teacher(batch)
        incomplete = None
        if self._is_incomplete is not None and TARGET_DOMAIN in batch.domains:
            is_target = batch.compute_domain_indices() == batch.domains.index(TARGET_DOMAIN)
            incomplete = is_target[:, None] & self._is_incomplete
        features = self.detector.extract_features(batch.images, batch.image_sizes)
        targets = GroundTruth(batch.boxes, batch.labels, incomplete)
        return self.detector.compute_losses(features, targets).losses

    def _compute_losses_with_ema_teacher(self, batch: Batch) -> Losses:
        student = cast(FasterRCNN, self.detector)
        teacher = self.context.get_ema_module(student)
        weak_batch = batch.select_domains(_WEAK_TARGET_DOMAIN)
        with torch.no_grad():
            teacher_features = teacher.extract_features(weak_batch.images, weak_batch.image_sizes)
        strong_batch = batch.select_domains(SOURCE_DOMAIN, TARGET_DOMAIN)
        features = student.extract_features(strong_batch.images, strong_batch.image_sizes)
        source = batch.select_domains(SOURCE_DOMAIN)
        losses = student.compute_losses(features, GroundTruth(source.boxes, source.labels)).losses
        target_features = features.select_images(strong_batch.get_domain_slice(TARGET_DOMAIN))
        return losses | compute_distillation_losses(
            student, target_features, teacher, teacher_features
        )


def _erase_and_mask(batch: Batch) -> Batch:
    """Apply random erasing to the images with true labels, and block masking to the others."""
    images = [
        mask_random_blocks(part.images)
        if part.domains == (TARGET_DOMAIN,)
        else erase_random_rectangles(part.images, part.image_sizes)
        for part in map(batch.select_domains, batch.domains)
    ]
    return batch._replace(images=torch.cat(images))
