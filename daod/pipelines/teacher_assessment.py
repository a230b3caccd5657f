"""The stage that measures, on the labelled source, which classes each outside teacher detects."""

import logging
from pathlib import Path

import msgspec

from daod.data import Dataset
from daod.data.intensity_estimation import get_model_intensity
from daod.detector import Detector, is_pretrained_detector_name
from daod.detector.serialization import load_detector, save_detector
from daod.evaluation import Detections
from daod.inference.class_correspondence import learn_class_correspondence, sample_class_balanced
from daod.inference.tta import View, predict_with_tta
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.pipeline import RunContext, Stage
from daod.pipelines.pretrained import WeightsFiles
from daod.pipelines.resuming import flatten_settings
from daod.pipelines.run_directory import RunDirectory, load
from daod.pipelines.scale_selection import compute_pretrained_scale
from daod.pipelines.teacher_names import AUTO_TEACHER, list_detector_teachers
from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.file_io import write_text

MIN_SOURCE_AP = 0.3  # below this AP50, a teacher does not label a class
_IMAGES_PER_CLASS = 6
_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 32, 480

logger = logging.getLogger(__name__)


class ClassAssessment(msgspec.Struct, frozen=True):
    name: str
    teacher_classes: tuple[str, ...]
    indices: tuple[int, ...]  # of `teacher_classes` among the teacher's
    source_ap50: float  # in 0..100

    @property
    def is_accepted(self) -> bool:
        return self.source_ap50 >= 100 * MIN_SOURCE_AP


class TeacherAssessment(msgspec.Struct, frozen=True):
    """An entry of teachers.json. `classes` is empty for a teacher that could not be loaded."""

    teacher: str
    classes: tuple[ClassAssessment, ...]

    @property
    def is_accepted(self) -> bool:
        return any(assessment.is_accepted for assessment in self.classes)


def read_assessments(run: RunDirectory) -> list[TeacherAssessment]:
    if not run.assessments_file.exists():
        return []
    try:
        return msgspec.json.decode(run.assessments_file.read_bytes(), type=list[TeacherAssessment])
    except msgspec.DecodeError as error:
        raise UserError(f"{run.assessments_file} is corrupt: {error}. Delete it.") from error


def get_teacher_copy(run: RunDirectory, index: int) -> Path:
    """Return the path of an unfinished run's copy of the teacher at `index` of teachers.json."""
    return run.checkpoints / f"teacher-{index}.safetensors"


def sample_source(context: RunContext) -> Dataset:
    """Return the source images on which teachers are compared."""
    count = _IMAGES_PER_CLASS * len(context.domains.classes)
    count = min(max(count, _MIN_IMAGE_COUNT), _MAX_IMAGE_COUNT)
    return sample_class_balanced(context.datasets[SOURCE_DOMAIN], count)


def predict_source(detector: Detector, scale: float, context: RunContext) -> list[Detections]:
    """Return the detections in `sample_source`, at `scale` times the detector's input size."""
    return predict_with_tta(detector, sample_source(context), [View(scale)], context.precision)


class AssessTeachersStage(Stage):
    """Copies the outside detectors into the run, and writes teachers.json."""

    def describe(self, context: RunContext) -> str:
        return "Assessing the teachers on the source"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        return schedule.estimate_assessment_cost(context.config, len(sample_source(context)))

    def is_complete(self, context: RunContext) -> bool:
        return context.run.assessments_file.exists()

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        for name in list_detector_teachers(context.config.adapt):
            load_teacher(name, context)
        return {}

    def run_stage(self, context: RunContext) -> None:
        names = list_detector_teachers(context.config.adapt)
        assessments = [_assess_teacher(name, index, context) for index, name in enumerate(names)]
        content = msgspec.json.format(msgspec.json.encode(assessments)).decode() + "\n"
        distributed.run_on_main_process(lambda: write_text(context.run.assessments_file, content))


def load_teacher(name: str, context: RunContext) -> Detector | None:
    """Load a teacher on the CPU. One that the user did not name is None if it is unavailable."""
    try:
        return load(name)
    except UserError:
        if is_optional_teacher(name, context):
            return None
        raise


def is_optional_teacher(name: str, context: RunContext) -> bool:
    """Return whether `--teacher auto` added the pretrained detector `name`."""
    requested = flatten_settings(context.overrides).get("adapt.teachers", [AUTO_TEACHER])
    return AUTO_TEACHER in requested and name not in requested and is_pretrained_detector_name(name)


def _assess_teacher(name: str, index: int, context: RunContext) -> TeacherAssessment:
    file, datasets = get_teacher_copy(context.run, index), context.datasets

    def copy_teacher() -> bool:
        if detector := load_teacher(name, context):
            detector.intensity = get_model_intensity(
                datasets[SOURCE_DOMAIN], datasets[TARGET_DOMAIN]
            )
            save_detector(detector, file)
        return detector is not None

    if not distributed.run_on_main_process(copy_teacher):
        logger.warning("%s is not cached and could not be downloaded, so it does not teach.", name)
        return TeacherAssessment(name, ())
    detector, sample = load_detector(file, context.device), sample_source(context)
    scale = 1.0
    if is_pretrained_detector_name(name):
        scale = compute_pretrained_scale(sample, detector)
    matches = learn_class_correspondence(predict_source(detector, scale, context), sample)
    classes = [
        ClassAssessment(
            name=class_name,
            teacher_classes=tuple(detector.classes[index] for index in match.indices),
            indices=match.indices,
            source_ap50=round(100 * match.ap, 1),
        )
        for class_name, match in zip(sample.classes, matches, strict=True)
    ]
    logger.info("%s, AP50 on %d source images:", name, len(sample))
    for item in classes:
        origin = f" from {', '.join(item.teacher_classes)}" if item.is_accepted else ", rejected"
        logger.info("  %s: %.1f%s", item.name, item.source_ap50, origin)
    return TeacherAssessment(name, tuple(classes))
