"""The stages that train a teacher and write its pseudo-labels, and the file that holds those."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import msgspec
import numpy as np
import torch

from daod.data import NO_MATCH, Dataset, match_class_names
from daod.detector import Detector, get_model_config
from daod.detector.ensemble.model import Ensemble
from daod.detector.tiling.grid import compute_tiles
from daod.evaluation import Detections
from daod.evaluation.scoring import match_classes
from daod.inference.agreement import MAX_IMAGE_COUNT, compute_agreement
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset, ensemble_detections
from daod.inference.teachers import (
    DetectorTeacher,
    EnsembleTeacher,
    FusedTeacher,
    StoredTeacher,
    Teacher,
    UnionTeacher,
)
from daod.inference.tiling import TiledTeacher, select_dataset_tile_size, write_tiles
from daod.inference.tta import get_tta_views
from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN, TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.config import TrainConfig, resolve_settings
from daod.pipelines.labelled_target import remove_labelled_images
from daod.pipelines.object_sizes import rescale_anchors, round_to_pad_multiple
from daod.pipelines.pipeline import NestedRunStage, RunContext, Stage
from daod.pipelines.presets import PRESETS
from daod.pipelines.resuming import list_explicit_keys
from daod.pipelines.run_directory import TEACHER_DIRECTORY, RunDirectory, load
from daod.pipelines.scale_selection import select_detector_size
from daod.pipelines.teacher_building import read_prediction_files
from daod.runtime import distributed
from daod.runtime.tensor_io import read_tensors, write_tensors
from daod.utils.errors import UserError

_MIN_IMAGE_COUNT = 16
_MIN_HOLDOUT_COUNT = 8
# The teacher's steps grow with the number of classes above this.
_BASE_CLASS_COUNT = 3
_CLASS_COUNT_EXPONENT = 0.75
_MAX_STEP_FACTOR = 4
_INHERITED_KEYS = (
    *("src", "tgt", "data_root", "classes", "map", "batch", "seed", "size", "max_size"),
    *("target_size", "accumulate", "checkpoint_every", "device", "precision"),
)

logger = logging.getLogger(__name__)


def build_teacher_config(config: TrainConfig) -> TrainConfig:
    """Return the config of the nested run that trains the teacher of a self-training run."""
    options = config.adapt
    overrides = {key: getattr(config, key) for key in _INHERITED_KEYS} | {
        "method": "diversify",
        "model": options.teacher,
        "preset": "fast" if config.preset == "fast" else "accurate",
        "steps": max(round(options.teacher_steps * config.steps), 1),
        "crop": round_to_pad_multiple(1.25 * config.crop_size),
        "adapt": {
            "imitate": options.style_probability,
            "mosaics": options.mosaics,
            "resize": options.resize,
        },
    }
    if options.teacher == config.model:
        overrides |= {"init": config.init, "optimizer": msgspec.to_builtins(config.optimizer)}
        overrides |= {"weights": config.weights, "detector": config.detector_overrides}
    else:
        optimizer = PRESETS["fast"]["optimizer"]
        overrides["optimizer"] = optimizer | {"lr": optimizer["lr"] * (config.batch / 2) ** 0.5}
        model = get_model_config(options.teacher)
        if anchor_sizes := model.get_anchor_sizes():  # widened to cover the student's anchors
            all_sizes = np.append(anchor_sizes, config.detector.get_anchor_sizes())
            rescaled_sizes = rescale_anchors(anchor_sizes, all_sizes.min(), all_sizes.max())
            overrides["detector"] = model.build_anchor_overrides(rescaled_sizes)
    if options.teacher_weights:
        overrides["weights"] = options.teacher_weights
    return resolve_settings(overrides, gpu=False)


@dataclass(frozen=True, kw_only=True)
class TrainTeacherStage(NestedRunStage):
    """Trains a teacher, for longer if there are many classes."""

    name: str = TEACHER_DIRECTORY
    description: str = "teacher"
    weights_option: str = (
        "--set adapt.labeller_weights=FILE, or use another teacher with --set adapt.labeller=MODEL"
    )

    def is_complete(self, context: RunContext) -> bool:
        return context.run.get_labels_file(1).exists() or super().is_complete(context)

    def get_config(self, context: RunContext) -> TrainConfig:
        if "adapt.labeller_steps" in list_explicit_keys(context.overrides):
            return self.config
        class_count = len(context.domains.classes)
        factor = max(class_count / _BASE_CLASS_COUNT, 1) ** _CLASS_COUNT_EXPONENT
        steps = round(self.config.steps * min(factor, _MAX_STEP_FACTOR))
        return msgspec.structs.replace(self.config, steps=steps)


def select_format_1_images(target: Dataset, config: TrainConfig) -> Dataset:
    """Return the images that daod 0.1.0 labelled, since its labels file does not list them."""
    sample_count = (1 - config.adapt.burn_in) * config.steps * config.batch
    aspect_ratio = float(np.median(target.sizes.max(1) / target.sizes.min(1)))
    return target.sample_evenly(max(round(sample_count / 6 / max(aspect_ratio / 2, 1)), 4))


def select_images_to_label(
    target: Dataset, teacher: Ensemble, config: TrainConfig, tile_size: int | None
) -> Dataset:
    """Return as many images as `teacher` labels in a fixed fraction of the student's arithmetic."""
    options = config.adapt
    steps = config.steps * (1 + (options.rounds - 1) * options.round_steps)
    trained_pixels = steps * 2 * config.batch * config.crop_size**2
    width, height = np.median(target.sizes, axis=0).astype(int).tolist()
    image_cost = teacher.config.compute_cost(width, height)
    tile_count = len(compute_tiles((width, height), tile_size)) if tile_size else 1
    count = max(schedule.LABELLING_COST_RATIO * trained_pixels / image_cost, _MIN_IMAGE_COUNT)
    return target.sample_evenly(math.ceil(count / tile_count))


def split_holdout(labelled: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """Return the images to train on, and the others. With too few images, both are all of them."""
    count = min(int(fraction * len(labelled)), MAX_IMAGE_COUNT)
    if count < _MIN_HOLDOUT_COUNT:
        return labelled, labelled
    indices = np.arange(count) * len(labelled) // count
    return labelled.select(np.delete(np.arange(len(labelled)), indices)), labelled.select(indices)


class PseudoLabelStage(Stage):
    """Writes the first round's pseudo-labels, with the teacher's label-free score."""

    def describe(self, context: RunContext) -> str:
        return "Pseudo-labelling the target"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        return schedule.estimate_labelling_cost(context.config, context.domains)

    def is_complete(self, context: RunContext) -> bool:
        return context.run.get_labels_file(1).exists()

    def run_stage(self, context: RunContext) -> None:
        run, config, images = context.run, context.config, context.datasets[TARGET_DOMAIN]
        files = read_prediction_files(context)
        teachers: list[Teacher] = [StoredTeacher(images=images, predictions=x) for x in files]
        class_masks = [predictions.is_declared for predictions in files]
        if files:
            is_listed = np.any([[x is not None for x in file.detections] for file in files], 0)
            images = images.select(np.flatnonzero(is_listed))
        images = remove_labelled_images(images, context.datasets.get(LABELLED_TARGET_DOMAIN))
        detector, tile_size = None, None
        if distributed.run_on_main_process(run.teacher_file.exists):
            detector = cast(Ensemble, load(run.teacher_file, context.device))
            tile_size = select_dataset_tile_size(detector, images, context.precision)
            images = select_images_to_label(images, detector, config, tile_size)
            teacher = DetectorTeacher(detector=detector, precision=context.precision)
            teachers.append(_apply_tiling(teacher, tile_size))
            class_masks.append(detector.class_weights[:, 1:].any(0).cpu().numpy())
        logger.info("Labelling %d target images", len(images))
        fused_teacher = FusedTeacher(teachers=teachers, class_masks=class_masks)
        detections = _add_own_detectors(fused_teacher, tile_size, context).predict_dataset(images)

        teacher_score = None
        # An ensemble that leaves some classes to a file of predictions is not a candidate.
        has_all_classes = detector is not None and (class_masks[-1] >= np.any(class_masks, 0)).all()
        if (
            detector
            and has_all_classes
            and (config.adapt.select_teacher or config.adapt.rounds > 1)
        ):
            labelled = build_pseudo_labelled_dataset(
                images, detections, context.domains.classes, for_scoring=True
            )
            _, holdout = split_holdout(labelled, config.adapt.holdout)
            holdout = split_into_tiles(holdout, tile_size, run.checkpoints / "held-out-tiles")
            teacher_score = compute_agreement(detector, holdout, context.precision)
        metadata = {"teacher_score": teacher_score, "tile_size": tile_size}
        distributed.run_on_main_process(
            lambda: write_pseudo_labels(run.get_labels_file(1), images, detections, **metadata)
        )


def refresh_pseudo_labels(student: Detector, round_number: int, context: RunContext) -> None:
    """Write a later round's pseudo-labels: the first round's, fused with those of `student`."""
    target, file = context.datasets[TARGET_DOMAIN], context.run.get_labels_file(round_number)
    if distributed.run_on_main_process(file.exists):
        return
    images, detections = read_detections(context.run.get_labels_file(1), target, context.config)
    student_teacher = DetectorTeacher(
        detector=student, views=get_tta_views(student), precision=context.precision
    )
    refreshed = _apply_tiling(student_teacher, read_tile_size(context.run)).predict_dataset(images)
    detections = ensemble_detections(detections, refreshed, images, context.source_statistics)
    distributed.run_on_main_process(lambda: write_pseudo_labels(file, images, detections))


def split_into_tiles(labelled: Dataset, tile_size: int | None, directory: Path) -> Dataset:
    """Return the tiles of `labelled` as files in `directory`, or `labelled` for no `tile_size`."""
    if not tile_size:
        return labelled
    return distributed.run_on_main_process(lambda: write_tiles(labelled, tile_size, directory))


def _apply_tiling(teacher: Teacher, tile_size: int | None) -> Teacher:
    return TiledTeacher(teacher=teacher, tile_size=tile_size) if tile_size else teacher


def _add_own_detectors(teacher: Teacher, tile_size: int | None, context: RunContext) -> Teacher:
    """Combine `teacher` with the run's baseline and its --init model, where it has them."""
    if context.config.is_source_free:  # the --init model is a member of `teacher`
        return teacher
    options, source = context.config.adapt, context.datasets[SOURCE_DOMAIN]

    def wrap_detector(detector: Detector) -> Teacher:
        detector_teacher = DetectorTeacher(
            detector=detector,
            class_indices=match_classes(detector.classes, source),
            views=get_tta_views(detector),
            precision=context.precision,
        )
        return _apply_tiling(detector_teacher, tile_size)

    if options.baseline_steps:
        baseline = load(context.run.baseline, context.device)

        def build_baseline_teacher(pseudo_labelled: Dataset) -> Teacher:
            if options.resize and not tile_size:  # to where it agrees best with `teacher`
                size = select_detector_size(baseline, pseudo_labelled, context.precision)
                baseline.config = baseline.config.with_size(size)
            return wrap_detector(baseline)

        teacher = EnsembleTeacher(
            primary=teacher,
            build_secondary=build_baseline_teacher,
            source=baseline.source_statistics or context.source_statistics,  # None in format 1
        )
    initial = context.load_initial_detector()
    if initial and set(match_class_names(source.classes, initial.classes)) != {NO_MATCH}:
        # All of its detections are kept, so that the student does not unlearn them.
        teacher = UnionTeacher(teachers=(teacher, wrap_detector(initial.to(context.device).eval())))
    return teacher


def write_pseudo_labels(
    file: Path, images: Dataset, detections: Sequence[Detections], **metadata: float | None
) -> None:
    """Write the `detections` of each of `images`, with the ids of those images."""
    columns = zip(Detections._fields, zip(*detections, strict=True), strict=True)
    tensors = {name: torch.from_numpy(np.concatenate(column)) for name, column in columns}
    counts = [len(image_detections.scores) for image_detections in detections]
    write_tensors(file, tensors, {"counts": counts, "image_ids": list(images.ids), **metadata})


def read_pseudo_labels(
    file: Path,
    target: Dataset,
    config: TrainConfig,
    classes: Sequence[str],
    *,
    for_scoring: bool = False,
) -> Dataset:
    """Return the images of `target` that `file` has pseudo-labels for, with those labels."""
    images, detections = read_detections(file, target, config)
    return build_pseudo_labelled_dataset(images, detections, classes, for_scoring=for_scoring)


def read_teacher_score(run: RunDirectory) -> float | None:
    """Return the teacher's label-free score, if the run has computed it."""
    file = run.get_labels_file(1)
    return read_tensors(file)[1].get("teacher_score") if file.exists() else None


def read_tile_size(run: RunDirectory) -> int | None:
    """Return the size of the tiles in which the target was labelled, if it was tiled."""
    return read_tensors(run.get_labels_file(1))[1].get("tile_size")


def read_detections(
    file: Path, target: Dataset, config: TrainConfig
) -> tuple[Dataset, list[Detections]]:
    """Return the images of `target` that `file` lists, and their detections."""
    tensors, metadata = read_tensors(file)
    if "image_ids" in metadata:
        indices = {image_id: index for index, image_id in enumerate(target.ids)}
        if missing := [image_id for image_id in metadata["image_ids"] if image_id not in indices]:
            raise UserError(
                f"{file} has pseudo-labels for image {missing[0]!r}, which --tgt lacks. Restore "
                "the target, or choose a new --out."
            )
        images = target.select([indices[image_id] for image_id in metadata["image_ids"]])
    else:  # format 1 stores no ids
        images = select_format_1_images(target, config)
    columns = [tensors[name].split(metadata["counts"]) for name in Detections._fields]
    detections = [
        Detections(*(tensor.numpy() for tensor in row)) for row in zip(*columns, strict=True)
    ]
    return images, detections
