"""The stage that assembles the run's teachers into one ensemble, teacher.safetensors."""

import itertools
import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from daod.data import match_class_names
from daod.data.intensity_estimation import get_model_intensity
from daod.detector import Detector, is_model_name, is_pretrained_detector_name
from daod.detector.backbones.weights import resolve_weights
from daod.detector.ensemble.building import Member, build_ensemble
from daod.detector.ensemble.crop_classifier import CropClassifier, CropClassifierConfig
from daod.detector.ensemble.model import Ensemble
from daod.detector.limits import CONFIDENT_SCORE
from daod.detector.serialization import load_detector, save_detector
from daod.evaluation.scoring import match_classes
from daod.inference.class_correspondence import compute_merged_ap
from daod.inference.crop_training import (
    compute_class_confusion,
    detect_objects,
    fit_crop_classifier,
)
from daod.inference.prediction_files import Predictions, read_predictions
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.pipeline import RunContext, Stage
from daod.pipelines.pretrained import WeightsFiles, resolve_stored_weights
from daod.pipelines.resuming import list_explicit_keys
from daod.pipelines.run_directory import load
from daod.pipelines.scale_selection import estimate_pretrained_size
from daod.pipelines.teacher_assessment import (
    get_teacher_copy,
    predict_source,
    read_assessments,
    sample_source,
)
from daod.pipelines.teacher_names import list_file_teachers
from daod.runtime import distributed
from daod.utils.errors import UserError

_MIN_AP_RATIO = 0.5  # of a teacher's source AP in a class, to the best teacher's
_MIN_WEIGHTED_CLASS_FRACTION = 0.1  # a member with less of the total weight is not worth its time
_CONFUSION_IMAGE_COUNT = 16
_MAX_CROP_COUNT = 48  # per image
_MIN_CLASS_CONFUSION = 0.1  # below this, the crop classifier would change too little

logger = logging.getLogger(__name__)


def read_prediction_files(context: RunContext) -> list[Predictions]:
    target, classes = context.datasets[TARGET_DOMAIN], context.domains.classes
    specs = list_file_teachers(context.config.adapt)
    return [read_predictions(spec, target, classes, context.config.map) for spec in specs]


def compute_class_weights(source_aps: np.ndarray) -> np.ndarray:
    """Return the members' weights [M, K] from their source APs [M, K]. The best member's is 1."""
    ratios: np.ndarray = source_aps / source_aps.max(0).clip(1e-9)
    return np.where(ratios >= _MIN_AP_RATIO, ratios**2, 0)


def select_crop_count(class_scores: Sequence[torch.Tensor]) -> int:
    """Return the number of crops that covers the confident objects in most images.

    Args:
        class_scores: for each image, the scores [N, K + 1] of its top objects.
    """
    counts = [int((scores[:, 1:].sum(1) >= CONFIDENT_SCORE).sum()) for scores in class_scores]
    return max(math.ceil(np.quantile(counts, 0.75)), CropClassifierConfig(backbone="").crop_count)


class BuildTeacherStage(Stage):
    """Writes the ensemble, unless files of predictions are the only teachers."""

    def describe(self, context: RunContext) -> str:
        return "Combining the teachers"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        image_count = len(sample_source(context))
        return schedule.estimate_building_cost(context.config, context.domains, image_count)

    def is_complete(self, context: RunContext) -> bool:
        return context.run.teacher_file.exists() or context.run.get_labels_file(1).exists()

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        options = context.config.adapt
        read_prediction_files(context)
        if options.teacher and not is_model_name(options.teacher):
            match_classes(load(options.teacher).classes, context.datasets[SOURCE_DOMAIN])
        if not options.classifier or len(context.domains.classes) == 1:
            return {}
        resolve = partial(resolve_weights, options.classifier, "imagenet")
        try:
            return resolve_stored_weights(options.classifier, "imagenet", context.run, resolve)
        except UserError:
            if "adapt.classifier" in list_explicit_keys(context.overrides):
                raise
            logger.warning(
                "%s is not cached and could not be downloaded, so there is no crop classifier.",
                options.classifier,
            )
            return {}

    def run_stage(self, context: RunContext) -> None:
        members, classes = _select_members(context), context.domains.classes
        if not members:
            return
        for member in members:
            names = ", ".join(itertools.compress(classes, member.class_weights))
            logger.info("%s at size %d teaches %s", member.name, member.detector.config.size, names)
        ensemble = _finalize_ensemble(build_ensemble(members, classes), context)
        if classifier := _fit_classifier(ensemble, context):
            ensemble = _finalize_ensemble(build_ensemble(members, classes, classifier), context)
        distributed.run_on_main_process(lambda: save_detector(ensemble, context.run.teacher_file))


def _finalize_ensemble(ensemble: Ensemble, context: RunContext) -> Ensemble:
    datasets = context.datasets
    ensemble.intensity = get_model_intensity(datasets[SOURCE_DOMAIN], datasets[TARGET_DOMAIN])
    ensemble.source_statistics = context.source_statistics
    return ensemble


def _select_members(context: RunContext) -> list[Member]:
    """Weight the teachers in each class. The baseline teaches the classes that none detects."""
    options = context.config.adapt
    members = _load_outside_members(context)
    if options.teacher:
        path = context.run.teacher if is_model_name(options.teacher) else options.teacher
        member = _build_named_member(options.teacher, load(path, context.device), context)
        members.insert(0, _measure_member(member, context) if members else member)
    if members:
        weights = compute_class_weights(np.array([member.class_weights for member in members]))
        is_needed = (weights.mean(1) >= _MIN_WEIGHTED_CLASS_FRACTION) | (weights == 1).any(1)
        members = [
            _resize_member(member._replace(class_weights=row.tolist()), context)
            for member, row in itertools.compress(zip(members, weights, strict=True), is_needed)
        ]
    coverage = [member.class_weights for member in members]
    coverage += [predictions.is_declared.tolist() for predictions in read_prediction_files(context)]
    is_missing = ~np.reshape(coverage, (-1, len(context.domains.classes))).any(0)
    if is_missing.any() and options.baseline_steps:
        baseline = load(context.run.baseline, context.device)
        member = _build_named_member("the baseline", baseline, context)
        members.append(member._replace(class_weights=is_missing.astype(float).tolist()))
    return members


def _load_outside_members(context: RunContext) -> list[Member]:
    """Return the accepted outside teachers, with their source APs as the weights."""
    return [
        Member(
            name=assessment.teacher,
            detector=load_detector(get_teacher_copy(context.run, index), context.device),
            class_indices=[item.indices for item in assessment.classes],
            class_weights=[
                item.is_accepted * item.source_ap50 / 100 for item in assessment.classes
            ],
        )
        for index, assessment in enumerate(read_assessments(context.run))
        if assessment.is_accepted
    ]


def _build_named_member(name: str, detector: Detector, context: RunContext) -> Member:
    """Return a member whose classes match the run's by name."""
    matches = match_class_names(context.domains.classes, detector.classes)
    class_indices = [(index,) if index >= 0 else () for index in matches]
    return Member(name, detector, class_indices, [float(bool(x)) for x in class_indices])


def _measure_member(member: Member, context: RunContext) -> Member:
    """Return `member` with its source APs as the weights. It keeps each class above 0."""
    source_size, _ = context.config.get_size_limits(SOURCE_DOMAIN)
    detections = predict_source(member.detector, source_size / member.detector.config.size, context)
    records = list(sample_source(context))
    aps = [
        max(compute_merged_ap(detections, records, indices, label), 1e-3) if indices else 0.0
        for label, indices in enumerate(member.class_indices)
    ]
    logger.info("%s: AP50 %.1f on the source", member.name, 100 * np.mean(aps))
    return member._replace(class_weights=aps)


def _resize_member(member: Member, context: RunContext) -> Member:
    """Select the input size of a pretrained detector, which has not seen the target."""
    detector = member.detector
    options = context.config.adapt
    if (
        options.resize
        and is_pretrained_detector_name(member.name)
        and member.name != options.teacher
    ):
        target = context.datasets[TARGET_DOMAIN]
        size = estimate_pretrained_size(detector, target, context.precision)
        detector.set_config(detector.config.with_size(size))
    return member


def _fit_classifier(ensemble: Ensemble, context: RunContext) -> CropClassifier | None:
    """Return a fitted crop classifier, if the members confuse the classes in the target."""
    backbone = context.config.adapt.classifier
    files = [file for source, file in context.weights_files.items() if source.backbone == backbone]
    if not files:
        return None
    images = context.datasets[TARGET_DOMAIN].sample_evenly(_CONFUSION_IMAGE_COUNT)
    objects = detect_objects(ensemble, images, _MAX_CROP_COUNT, context.precision)
    crop_count = select_crop_count([class_scores for _, class_scores in objects])
    if crop_count >= _MAX_CROP_COUNT:
        logger.info("The target has too many objects per image for a crop classifier")
        return None
    confusion = compute_class_confusion(torch.cat([scores[:crop_count] for _, scores in objects]))
    logger.info(
        "%.0f%% of the teachers' scores in the target are on a second class", 100 * confusion
    )
    if confusion < _MIN_CLASS_CONFUSION:
        return None
    logger.info("Fitting a crop classifier on %s", backbone)
    config = CropClassifierConfig(backbone=backbone, crop_count=crop_count)
    classifier = CropClassifier(
        config=config, class_count=len(ensemble.classes), weights=str(files[0])
    ).to(context.device)
    fit_crop_classifier(
        classifier,
        ensemble,
        context.datasets[SOURCE_DOMAIN],
        seed=context.config.seed,
        precision=context.precision,
    )
    return classifier
