"""Building a method, and the stage that trains a detector with it."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from daod.data import Dataset
from daod.detector import Detector, build_detector
from daod.detector.initialization import copy_initial_weights, find_shared_classes
from daod.detector.serialization import save_detector
from daod.engine.loop import PhaseSamplers
from daod.engine.trainer import Trainer
from daod.methods import METHODS, Method
from daod.methods.base import STYLE_DOMAIN, TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.config import TrainConfig
from daod.pipelines.pipeline import RunContext, Stage
from daod.pipelines.pretrained import WeightsFiles, find_weights_file, resolve_backbone_weights
from daod.pipelines.resumable_training import train_in_directory
from daod.pipelines.samplers import build_phase_samplers
from daod.runtime import distributed

logger = logging.getLogger(__name__)


def build_method(
    config: TrainConfig,
    classes: tuple[str, ...],
    initial: Detector | None = None,
    weights_file: Path | None = None,
) -> Method:
    """Build the method and its detector.

    Args:
        config: the run's settings.
        classes: the class names.
        initial: the detector to copy the weights from.
        weights_file: without `initial`, the local file of `config.weights` if it is resolved.
    """
    torch.manual_seed(config.seed)
    weights = "random" if initial else str(weights_file or config.weights)
    detector = build_detector(config.detector, classes, weights)
    if initial:
        copy_initial_weights(detector, initial)
        for name in config.detector_overrides.keys() & {"mean", "std"}:  # which were just copied
            detector.get_buffer(name).view(3).copy_(torch.tensor(getattr(detector.config, name)))
        if config.weights != "random":
            detector.mark_backbone_pretrained()
    return METHODS[config.method](detector=detector, options=config.adapt)


def add_style_domain(datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Return `datasets` with the target's images also as the style images."""
    if TARGET_DOMAIN not in datasets:
        return dict(datasets)
    return {**datasets, STYLE_DOMAIN: datasets[TARGET_DOMAIN]}


class TrainDetectorStage(Stage):
    """Trains the run's detector with the run's method, and writes the model file.

    A subclass can override `load_method`, `load_datasets` and `finalize_detector`.
    """

    def describe(self, context: RunContext) -> str:
        return f"Training {context.config.model} for {context.config.steps} steps"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        return schedule.estimate_training_cost(context.config, context.domains)

    def is_complete(self, context: RunContext) -> bool:
        return context.run.finished

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        config = context.config
        initial = None if context.parent else context.load_initial_detector()
        files = resolve_backbone_weights(config, context.root_run, "--weights FILE")
        if not context.parent:  # rejects incompatible weights or --init models
            weights_file = find_weights_file(config, files)
            detector = build_method(config, context.domains.classes, initial, weights_file).detector
            if initial:
                names = ", ".join(find_shared_classes(detector, initial))
                logger.info(
                    "Class heads copied from --init: %s", names or "none, as no class name matches"
                )
        return files

    def run_stage(self, context: RunContext) -> None:
        method = self.load_method(context)
        samplers = build_phase_samplers(context.config, self.load_datasets(context))
        trainer = Trainer(module=method, config=context.config, precision=context.precision)

        def save_model() -> None:
            self.finalize_detector(method.detector, samplers, context)
            distributed.run_on_main_process(
                lambda: save_detector(method.detector, context.run.model_file)
            )

        train_in_directory(trainer, samplers, context.run, save_model=save_model)

    def load_method(self, context: RunContext, initial: Detector | None = None) -> Method:
        """Build the method on the training device, from `initial`, --init or pretrained weights."""
        config, datasets = context.config, context.domains.datasets
        weights_file = find_weights_file(config, context.weights_files)
        initial = initial or context.load_initial_detector()
        method = build_method(config, context.domains.classes, initial, weights_file)
        method.detector.intensity = context.intensity
        method.detector.source_statistics = context.source_statistics.with_target(
            datasets.get(TARGET_DOMAIN)
        )
        return method.to(context.device)

    def load_datasets(self, context: RunContext) -> dict[str, Dataset]:
        """Return the dataset of each of the method's domains."""
        return add_style_domain(context.datasets)

    def finalize_detector(
        self, detector: Detector, samplers: PhaseSamplers, context: RunContext
    ) -> None:
        """Adjust the trained `detector` in place before it is saved. Every rank calls this."""
