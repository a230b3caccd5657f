"""The last stage of self-training: selecting the run's model among the students and the teacher."""

import logging
import statistics
import time
from pathlib import Path

from daod.data import Dataset
from daod.detector import Detector
from daod.detector.ensemble.building import Member, build_ensemble
from daod.detector.serialization import load_detector, save_detector
from daod.inference.tta import View, predict_with_tta
from daod.methods.base import TARGET_DOMAIN
from daod.pipelines import schedule
from daod.pipelines.checkpoint_selection import (
    COMBINED_STEP,
    TEACHER_STEP,
    Candidate,
    CheckpointSelection,
    describe_candidate,
    read_selection,
    write_selection,
)
from daod.pipelines.pipeline import RunContext, Stage
from daod.pipelines.pseudo_labelling import read_teacher_score
from daod.runtime import distributed

_TEACHER_MARGIN = 2.0  # a student that scores at most this much lower has matched the teacher
# Fractions of the teacher's score. A student below the first would not catch up in a further round,
# and one below the second would only add errors to the teacher.
_MIN_PROMISING_RATIO = 0.9
_MIN_COMBINED_RATIO = 0.8
_STUDENT_WEIGHT = 0.5  # beside the teacher, whose weight is 1
_LATENCY_IMAGE_COUNT = 3

logger = logging.getLogger(__name__)


def is_another_round_needed(student_file: Path, context: RunContext) -> bool:
    """Return whether the student lags behind the teacher, and may yet be the run's model."""
    student_score = read_selection(student_file).get_chosen_score()
    teacher_score = read_teacher_score(context.run)
    if student_score is None or teacher_score is None:
        return student_score is not None
    if context.config.adapt.select_teacher and student_score < _MIN_PROMISING_RATIO * teacher_score:
        return False
    return student_score < teacher_score - _TEACHER_MARGIN


def select_step(selection: CheckpointSelection, teacher_score: float | None) -> int:
    """Return the student's step, `TEACHER_STEP`, or `COMBINED_STEP` for an ensemble of the two.

    The scores are biased towards the teacher, whose pseudo-labels they are measured against. A
    student that is close to it may therefore be better or worse, and the ensemble is kept.
    """
    student_score = selection.get_chosen_score() or 0
    if teacher_score is None or student_score >= teacher_score - _TEACHER_MARGIN:
        return selection.chosen
    return COMBINED_STEP if student_score >= _MIN_COMBINED_RATIO * teacher_score else TEACHER_STEP


class SelectModelStage(Stage):
    """Writes choice.json and model.safetensors."""

    def describe(self, context: RunContext) -> str:
        return "Selecting the model"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        return schedule.estimate_selection_cost(context.config, context.domains)

    def is_complete(self, context: RunContext) -> bool:
        return context.run.finished

    def run_stage(self, context: RunContext) -> None:
        def select_model() -> None:
            with distributed.disable_collectives():
                _select_model(context)

        distributed.run_on_main_process(select_model)


def _select_model(context: RunContext) -> None:
    run, options = context.run, context.config.adapt
    selection, teacher_score = read_selection(run.student_file), read_teacher_score(run)
    student = load_detector(run.student_file, context.device)
    student_score = selection.get_chosen_score()
    candidates = {selection.chosen: (student, student_score)}
    if options.select_teacher and teacher_score is not None:
        teacher = load_detector(run.teacher_file, context.device)
        candidates[TEACHER_STEP] = teacher, teacher_score
        selection.candidates.insert(0, Candidate(TEACHER_STEP, teacher_score))
        selection.chosen = select_step(selection, teacher_score)
        if selection.chosen == TEACHER_STEP and context.config.tgt_labelled:
            selection.chosen = COMBINED_STEP  # only the student has trained on the true labels
        if selection.chosen == COMBINED_STEP:
            candidates[COMBINED_STEP] = _combine_detectors(teacher, student), None
        for step, (detector, score) in candidates.items():
            latency = _measure_latency(detector, context.datasets[TARGET_DOMAIN], context.precision)
            agreement = "" if score is None else f", pseudo-label agreement {score:.1f}"
            logger.info("  %s: %.0f ms per image%s", describe_candidate(step), latency, agreement)
    detector, _ = candidates[selection.chosen]
    logger.info(
        "Keeping %s, at size %d", describe_candidate(selection.chosen), detector.config.size
    )
    write_selection(run.choice_file, selection)
    if detector is student:
        run.student_file.replace(run.model_file)
        return
    detector.source_statistics = student.source_statistics
    save_detector(detector, run.model_file)
    if selection.chosen == TEACHER_STEP:
        run.teacher_file.unlink()


def _combine_detectors(teacher: Detector, student: Detector) -> Detector:
    classes = student.classes
    class_indices = [(index,) for index in range(len(classes))]
    members = [
        Member(name, detector, class_indices, [weight] * len(classes), uses_tta=False)
        for name, detector, weight in (
            ("teacher", teacher, 1),
            ("student", student, _STUDENT_WEIGHT),
        )
    ]
    ensemble = build_ensemble(members, classes)
    ensemble.intensity = student.intensity
    return ensemble


def _measure_latency(detector: Detector, target: Dataset, precision: str) -> float:
    """Return the median time in milliseconds from an image's file to its detections."""
    durations = []
    for _ in range(_LATENCY_IMAGE_COUNT):
        start = time.perf_counter()
        predict_with_tta(detector, target[:1], [View()], precision)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)
