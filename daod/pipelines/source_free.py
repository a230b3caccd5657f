"""The teacher of a run without --src: its --init model, fused with any outside detectors."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from daod.data import Dataset, match_class_names
from daod.data.dataset import rename_classes
from daod.detector import Detector, is_pretrained_detector_name
from daod.detector.ensemble.building import Member, build_ensemble
from daod.detector.serialization import save_detector
from daod.inference.class_correspondence import ClassMatch, learn_class_correspondence
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset
from daod.inference.tta import View, get_tta_views, predict_with_tta
from daod.methods.base import TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.pipeline import RunContext
from daod.pipelines.pretrained import WeightsFiles
from daod.pipelines.scale_selection import estimate_pretrained_size, select_detector_size
from daod.pipelines.teacher_assessment import MIN_SOURCE_AP, is_optional_teacher, load_teacher
from daod.pipelines.teacher_building import BuildTeacherStage
from daod.pipelines.teacher_names import list_detector_teachers
from daod.runtime import distributed

_REFERENCE_IMAGE_COUNT = 32
_PYRAMID_VIEWS = tuple(View(scale, flip=True) for scale in (0.5, 0.8, 1.25, 2.0))
# In a class that another teacher has too. At equal weights, an object that the initial model
# misses would score at most 0.5 and never become a pseudo-label.
_SHARED_CLASS_WEIGHT = 0.5

logger = logging.getLogger(__name__)


class BuildSourceFreeTeacherStage(BuildTeacherStage):
    """Writes the ensemble, with the initial model's pseudo-labels in place of the source."""

    def describe(self, context: RunContext) -> str:
        return "Building the teacher from the initial model"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        image_count = min(len(context.datasets[TARGET_DOMAIN]), _REFERENCE_IMAGE_COUNT)
        return schedule.estimate_source_free_cost(context.config, context.domains, image_count)

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        for name in list_detector_teachers(context.config.adapt):
            load_teacher(name, context)
        return super().check_inputs(context)

    def run_stage(self, context: RunContext) -> None:
        def save_teacher() -> None:
            with distributed.disable_collectives():
                save_detector(_build_teacher(context), context.run.teacher_file)

        distributed.run_on_main_process(save_teacher)


def _build_teacher(context: RunContext) -> Detector:
    classes, options = context.domains.classes, context.config.adapt
    images = context.datasets[TARGET_DOMAIN].sample_evenly(_REFERENCE_IMAGE_COUNT)
    initial = context.load_initial_detector()
    assert initial is not None
    initial = initial.to(context.device).eval()
    initial.intensity = context.intensity
    size, _ = context.config.get_size_limits(TARGET_DOMAIN)
    initial.set_config(initial.config.with_size(size))
    if options.resize:  # to where it agrees best with its own detections over an image pyramid
        detections = predict_with_tta(initial, images, _PYRAMID_VIEWS, context.precision)
        consensus = build_pseudo_labelled_dataset(images, detections, initial.classes)
        size = select_detector_size(initial, consensus, context.precision)
        initial.set_config(initial.config.with_size(size))

    members = []
    if names := list_detector_teachers(options):
        reference = _label_reference_images(initial, images, context)
        members = [member for name in names if (member := _build_member(name, reference, context))]
    is_shared = np.reshape([member.class_weights for member in members], (-1, len(classes))).any(0)
    class_indices = [(index,) for index in match_class_names(classes, initial.classes)]
    weights = np.where(is_shared, _SHARED_CLASS_WEIGHT, 1.0).tolist()
    members.insert(0, Member("the initial model", initial, class_indices, weights))
    for member in members:
        taught = ", ".join(itertools.compress(classes, member.class_weights))
        logger.info("%s at size %d teaches %s", member.name, member.detector.config.size, taught)
    ensemble = build_ensemble(members, classes)
    ensemble.intensity, ensemble.source_statistics = context.intensity, context.source_statistics
    return ensemble


def _label_reference_images(initial: Detector, images: Dataset, context: RunContext) -> Dataset:
    """Return `images` with the pseudo-labels of `initial`, in the run's classes."""
    detections = predict_with_tta(initial, images, get_tta_views(initial), context.precision)
    labelled = build_pseudo_labelled_dataset(images, detections, initial.classes)
    return labelled.with_classes(context.domains.classes)


def _build_member(name: str, reference: Dataset, context: RunContext) -> Member | None:
    """Return an outside teacher, or None if it is unavailable or has none of the run's classes.

    The classes of a teacher that the user named match by name. Its other classes, and all of the
    default teacher's, match where it agrees with the pseudo-labels of `reference`.
    """
    detector = load_teacher(name, context)
    if detector is None:
        logger.warning("%s is not cached and could not be downloaded, so it does not teach.", name)
        return None
    detector = detector.to(context.device)
    detector.intensity = context.intensity
    if is_pretrained_detector_name(name):
        size = estimate_pretrained_size(detector, reference, context.precision)
        detector.set_config(detector.config.with_size(size))
    class_indices: list[tuple[int, ...]] = [()] * len(reference.classes)
    if not is_optional_teacher(name, context):
        renamed = rename_classes(detector.classes, context.config.map)
        labels = np.array(match_class_names(renamed, reference.classes))
        class_indices = [
            tuple(np.flatnonzero(labels == label).tolist()) for label in range(len(class_indices))
        ]
    if not all(class_indices):
        detections = predict_with_tta(detector, reference, [View()], context.precision)
        matches = learn_class_correspondence(detections, reference)
        class_indices = add_learned_classes(class_indices, matches)
    if not any(class_indices):
        logger.warning("%s agrees with the initial model in no class, so it does not teach.", name)
        return None
    for class_name, indices in zip(reference.classes, class_indices, strict=True):
        origin = ", ".join(detector.classes[index] for index in indices) or "no class"
        logger.info("%s: %s from %s", name, class_name, origin)
    return Member(name, detector, class_indices, [float(bool(x)) for x in class_indices])


def add_learned_classes(
    class_indices: Sequence[tuple[int, ...]], matches: Sequence[ClassMatch]
) -> list[tuple[int, ...]]:
    """Fill the empty items of `class_indices` from `matches`, in order of decreasing AP.

    Each class of the teacher serves one class of the run, since a run without source images has no
    crop classifier to distinguish several.
    """
    result = list(class_indices)
    for label in sorted(range(len(matches)), key=lambda label: -matches[label].ap):
        match, used_indices = matches[label], set(itertools.chain(*result))
        is_accepted = match.ap >= MIN_SOURCE_AP and used_indices.isdisjoint(match.indices[:1])
        if is_accepted and not result[label]:
            result[label] = tuple(index for index in match.indices if index not in used_indices)
    return result
