"""The stage that trains a student on the source and on the target's pseudo-labels."""

import itertools
import logging
from dataclasses import dataclass, replace
from typing import cast

import msgspec

from daod.data import Dataset, Kind, concatenate
from daod.detector import Detector
from daod.detector.initialization import build_initial_candidate, copy_initial_weights
from daod.detector.limits import get_max_object_count, raise_limits
from daod.detector.serialization import save_detector
from daod.engine.trainer import Trainer
from daod.inference.agreement import compute_agreement, compute_self_consistency
from daod.inference.pseudo_labels import count_objects_per_class, find_incomplete_classes
from daod.methods.base import LABELLED_TARGET_DOMAIN, TARGET_DOMAIN
from daod.methods.self_training import EMA_TEACHER, SelfTraining
from daod.pipelines import schedule
from daod.pipelines.checkpoint_selection import (
    BASELINE_STEP,
    INITIAL_STEP,
    Candidate,
    CheckpointSelection,
    CheckpointSelector,
    read_selection,
)
from daod.pipelines.config import TrainConfig
from daod.pipelines.model_selection import is_another_round_needed
from daod.pipelines.object_sizes import (
    compute_crop_size,
    compute_small_object_scale,
    round_to_pad_multiple,
)
from daod.pipelines.pipeline import RunContext
from daod.pipelines.pretrained import WeightsFiles
from daod.pipelines.pseudo_labelling import (
    read_pseudo_labels,
    read_tile_size,
    refresh_pseudo_labels,
    split_holdout,
    split_into_tiles,
)
from daod.pipelines.resumable_training import train_in_directory
from daod.pipelines.resuming import list_explicit_keys
from daod.pipelines.run_directory import load
from daod.pipelines.samplers import build_phase_samplers
from daod.pipelines.training import TrainDetectorStage
from daod.runtime import distributed
from daod.runtime.tensor_io import read_tensors

_ROUND_SEED_OFFSET = 1_000_003

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainStudentStage(TrainDetectorStage):
    """Trains a round's student, and writes its best checkpoint to student.safetensors.

    The first round starts from the baseline. A later one continues from the previous student, with
    refreshed pseudo-labels, and runs only while the student lags behind the teacher.
    """

    round_number: int

    def describe(self, context: RunContext) -> str:
        steps = _get_round_config(context.config, self.round_number).steps
        condition = " more, if it lags behind the teacher" if self.round_number > 1 else ""
        return f"Training the student, {context.config.model}, for {steps} steps{condition}"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        config, number = context.config, self.round_number
        round_config = _get_round_config(config, number)
        return schedule.estimate_round_cost(config, round_config, context.domains, number)

    def is_conditional(self) -> bool:
        return self.round_number > 1

    def is_complete(self, context: RunContext) -> bool:
        file = context.run.student_file
        if context.run.finished or not file.exists():
            return context.run.finished
        finished_rounds = read_tensors(file)[1]["rounds"]
        return finished_rounds >= self.round_number or not is_another_round_needed(file, context)

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        return super().check_inputs(context) if self.round_number == 1 else {}

    def run_stage(self, context: RunContext) -> None:
        run, number = context.run, self.round_number
        output, first_config = run.get_round_directory(number), context.config
        if number == 1:
            student = cast(SelfTraining, self.load_method(context))
            candidates = _initialize_student(student.detector, context)
        else:
            previous = load(run.student_file, context.device)
            refresh_pseudo_labels(previous, number, context)
            context = replace(context, config=_get_round_config(first_config, number))
            student = cast(SelfTraining, self.load_method(context, initial=previous))
            candidates = {BASELINE_STEP: previous}
        config, datasets = context.config, self.load_datasets(context)
        scored_images, has_ema_teacher = (
            datasets[TARGET_DOMAIN],
            config.adapt.teacher == EMA_TEACHER,
        )
        compute_score = compute_self_consistency if has_ema_teacher else compute_agreement
        if not has_ema_teacher:
            labelled, scored_images = _read_labelled_target(context, number)
            if config.tgt_labelled:
                true_labelled = _read_true_labels(context, number)
                datasets[LABELLED_TARGET_DOMAIN] = true_labelled
                parts = [labelled, true_labelled] if _has_objects(labelled) else [true_labelled]
                labelled = concatenate(parts)
            if config.is_source_free and not _has_objects(labelled):
                _keep_untrained_candidate(candidates, number, context)
                return
            config = _configure_student(student, labelled, context)
            datasets[TARGET_DOMAIN] = labelled
        logger.info("The target's input size is %d", student.detector.config.size)

        trainer = Trainer(module=student, config=config, precision=context.precision)
        selector = CheckpointSelector(
            detector=trainer.get_ema_module(student.detector),
            score_function=lambda model: compute_score(model, scored_images, context.precision),
            burn_in=student.burn_in_steps,
            steps=config.steps,
            run=output,
        )
        for step in list(candidates):
            selector.add_candidate(candidates.pop(step).to(context.device), step)

        def save_student() -> None:
            with distributed.disable_collectives():
                # Pseudo-labels would count a correction from the true labels as an error.
                selection, detector = selector.select_candidate(
                    by_score=config.adapt.select_checkpoint and not config.tgt_labelled
                )
            if number > 1:
                earlier = read_selection(run.student_file)
                selection = earlier.append_round(selection, earlier.candidates[-1].step)
            metadata = msgspec.to_builtins(selection)
            save_detector(detector, run.student_file, selection=metadata, rounds=number)

        train_in_directory(
            trainer,
            build_phase_samplers(config, datasets),
            output,
            save_model=lambda: distributed.run_on_main_process(save_student),
            after_step=selector.score_checkpoint,
        )


def _get_round_config(config: TrainConfig, round_number: int) -> TrainConfig:
    """Return a round's config. A later round has its own batches, and no burn-in."""
    if round_number == 1:
        return config
    return msgspec.structs.replace(
        config,
        steps=max(round(config.adapt.round_steps * config.steps), 1),
        seed=config.seed + _ROUND_SEED_OFFSET * (round_number - 1),
        adapt=msgspec.structs.replace(config.adapt, burn_in=0.0),
    )


def _read_labelled_target(context: RunContext, round_number: int) -> tuple[Dataset, Dataset]:
    """Return a round's images to train on, and the held-out ones with the first pseudo-labels."""
    run, config, tile_size = context.run, context.config, read_tile_size(context.run)
    target, classes = context.datasets[TARGET_DOMAIN], context.domains.classes
    directory = run.get_round_directory(round_number).checkpoints

    def read_split(number: int, *, for_scoring: bool = False) -> tuple[Dataset, Dataset]:
        file = run.get_labels_file(number)
        labelled = read_pseudo_labels(file, target, config, classes, for_scoring=for_scoring)
        return split_holdout(labelled, config.adapt.holdout)

    return (
        split_into_tiles(read_split(round_number)[0], tile_size, directory / "tiles"),
        split_into_tiles(
            read_split(1, for_scoring=True)[1], tile_size, directory / "held-out-tiles"
        ),
    )


def _read_true_labels(context: RunContext, round_number: int) -> Dataset:
    """Return the images of --tgt-labelled, in tiles if the target is tiled."""
    directory = context.run.get_round_directory(round_number).checkpoints / "labelled-tiles"
    labelled = context.datasets[LABELLED_TARGET_DOMAIN]
    return split_into_tiles(labelled, read_tile_size(context.run), directory)


def _has_objects(dataset: Dataset) -> bool:
    return bool((dataset.kinds == Kind.OBJECT).any())


def _keep_untrained_candidate(
    candidates: dict[int, Detector], round_number: int, context: RunContext
) -> None:
    """Write the round's only candidate as its student, when there is nothing to train on."""
    logger.warning("The teacher found nothing in the target, so the model is left unchanged.")
    [(step, detector)], file = candidates.items(), context.run.student_file

    def save_student() -> None:
        selection = CheckpointSelection(step, 0, [Candidate(step, None)])
        metadata = msgspec.to_builtins(read_selection(file) if round_number > 1 else selection)
        save_detector(detector, file, selection=metadata, rounds=round_number)

    distributed.run_on_main_process(save_student)


def _initialize_student(detector: Detector, context: RunContext) -> dict[int, Detector]:
    """Copy the baseline's weights into `detector`, and return the candidates before training."""
    initial = context.load_initial_detector()
    initial_candidate = build_initial_candidate(detector, initial) if initial else None
    candidates = {}
    if context.config.adapt.baseline_steps:
        candidates[BASELINE_STEP] = load(context.run.baseline)
        copy_initial_weights(detector, candidates[BASELINE_STEP])
    if initial_candidate:
        candidates[INITIAL_STEP] = initial_candidate
    return candidates


def _configure_student(student: SelfTraining, target: Dataset, context: RunContext) -> TrainConfig:
    """Prepare `student` for the pseudo-labelled `target`, and return its training config."""
    classes, object_counts = context.domains.classes, count_objects_per_class(target)
    pairs = zip(classes, object_counts, strict=True)
    logger.info("Pseudo-labels: %s", ", ".join(f"{name} {count}" for name, count in pairs))
    is_incomplete = find_incomplete_classes(target, context.source_statistics)
    if context.config.is_source_free:  # an incomplete class would have positives but no negatives
        is_incomplete = object_counts == 0
    student.set_incomplete_classes(is_incomplete.tolist())
    if not object_counts.any():
        logger.warning("The teacher found nothing in the target, so only the source is trained on.")
    elif is_incomplete.any():
        logger.warning(
            "The teacher found few or no %s in the target. These classes are %s, so check them "
            "in the report for false negatives and false positives.",
            ", ".join(itertools.compress(classes, is_incomplete)),
            "not trained" if context.config.is_source_free else "trained on the source alone",
        )
    if read_tile_size(context.run):  # so that --tile auto compares an image with the tiles
        student.detector.source_statistics = context.source_statistics.with_target(target)
    config = _adjust_config_for_target(context, target)
    student.options, student.detector.config = config.adapt, config.detector
    if "detector.roi.detections" not in list_explicit_keys(context.overrides):
        raise_limits(student.detector, get_max_object_count(target))
    return config


def _adjust_config_for_target(context: RunContext, target: Dataset) -> TrainConfig:
    """Return the run's config with the target size and the crop that suit the pseudo-labels."""
    config = context.config
    if not _has_objects(target):  # every target image would be a negative
        options = msgspec.structs.replace(config.adapt, burn_in=1.0)
        return msgspec.structs.replace(config, adapt=options)
    if not config.adapt.resize:
        return config
    size, max_size = config.get_size_limits(TARGET_DOMAIN)
    scale = compute_small_object_scale(
        target, size, max_size, config.crop_size, source=context.source_statistics
    )
    if not scale:
        return config
    config = msgspec.structs.replace(config, target_size=round_to_pad_multiple(scale * size))
    crop = compute_crop_size(target, *config.get_size_limits(TARGET_DOMAIN), config.crop_size)
    return msgspec.structs.replace(config, crop=crop)
