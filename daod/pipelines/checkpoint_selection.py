"""Selecting a run's weights among a few checkpoints, without the target's labels."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

import msgspec

from daod.detector import Detector
from daod.detector.serialization import load_detector, save_detector
from daod.pipelines.run_directory import RunDirectory
from daod.runtime import distributed
from daod.runtime.tensor_io import read_tensors
from daod.utils.errors import UserError
from daod.utils.file_io import write_text

# A later checkpoint is kept unless an earlier one scores this much more. On a few held-out images,
# one object of a rare class is worth about 2 points.
SCORE_MARGIN = 5.0
# The steps under which choice.json lists the candidates that are not a student's checkpoint.
COMBINED_STEP, TEACHER_STEP, INITIAL_STEP, BASELINE_STEP = -3, -2, -1, 0
CANDIDATE_NAMES = {
    COMBINED_STEP: "ensemble of the teacher and the student",
    TEACHER_STEP: "teacher",
    INITIAL_STEP: "initial model",
    BASELINE_STEP: "baseline",
}

logger = logging.getLogger(__name__)


class Candidate(msgspec.Struct):
    step: int
    score: float | None


class CheckpointSelection(msgspec.Struct):
    """The content of choice.json: the selected step, and each candidate's label-free score."""

    chosen: int
    burn_in: int
    candidates: Annotated[list[Candidate], msgspec.Meta(min_length=1)]

    @property
    def fallback(self) -> str | None:
        """What the run kept instead of self-trained weights, if anything."""
        if self.chosen in (INITIAL_STEP, BASELINE_STEP):
            return CANDIDATE_NAMES[self.chosen]
        return "burn-in" if self.chosen == self.burn_in < self.candidates[-1].step else None

    @property
    def chosen_name(self) -> str | None:
        """What the run kept, unless that is a self-trained checkpoint."""
        return CANDIDATE_NAMES.get(self.chosen, self.fallback)

    def get_chosen_score(self) -> float | None:
        return next(item.score for item in self.candidates if item.step == self.chosen)

    def append_round(self, later: Self, step_offset: int) -> Self:
        """Return the selection after a `later` round that started from the chosen weights."""
        candidates = [
            Candidate(step_offset + item.step, item.score) for item in later.candidates if item.step
        ]
        chosen = step_offset + later.chosen if later.chosen else self.chosen
        return type(self)(chosen, self.burn_in, self.candidates + candidates)


def describe_candidate(step: int) -> str:
    return f"the {CANDIDATE_NAMES.get(step, f'student of step {step}')}"


def read_selection(student_file: Path) -> CheckpointSelection:
    """Return the selection that is stored with a student's weights."""
    return msgspec.convert(read_tensors(student_file)[1]["selection"], CheckpointSelection)


def write_selection(file: Path, selection: CheckpointSelection) -> None:
    write_text(file, json.dumps(msgspec.to_builtins(selection), indent=2) + "\n")


class CheckpointSelector:
    """Scores candidate weights, and selects among them.

    The candidates are the --init model, the baseline, and the weights after any burn-in, halfway
    from there, and at the end. Each is stored with its score, so a resumed run selects the same
    one as an uninterrupted run.
    """

    def __init__(
        self,
        *,
        detector: Detector,
        score_function: Callable[[Detector], float | None],
        burn_in: int,
        steps: int,
        run: RunDirectory,
    ) -> None:
        """`detector` must share its weights with the model in training, or with its EMA."""
        self.detector, self.score_function, self.run = detector, score_function, run
        self.burn_in = burn_in
        self.steps = sorted({burn_in, (burn_in + steps) // 2, steps} - {0})

    def add_candidate(self, detector: Detector, step: int) -> None:
        """Add a `detector` that precedes training, under a `step` of `CANDIDATE_NAMES`."""
        self.steps = sorted({step, *self.steps})
        self._score_and_save(detector, step)

    def score_checkpoint(self, step_count: int) -> dict[str, float]:
        """Score the weights if they are a candidate after `step_count` steps. Returns metrics."""
        if step_count not in self.steps:
            return {}
        score = self._score_and_save(self.detector, step_count)
        return {} if score is None else {"label_free": score}

    def select_candidate(self, *, by_score: bool) -> tuple[CheckpointSelection, Detector]:
        """Select the best candidate if `by_score`, else the last, and return its detector."""
        scores = {}
        for step in self.steps:
            file = self.get_candidate_file(step)
            try:
                scores[step] = read_tensors(file)[1]["score"]
            except UserError as error:
                file.unlink(missing_ok=True)
                if step < self.steps[-1]:
                    logger.warning("%s It is no longer a candidate.", error)
                else:  # the last weights are still in memory
                    with distributed.disable_collectives():
                        scores[step] = self._score_and_save(self.detector, step)
        min_score = max(score or 0 for score in scores.values()) - SCORE_MARGIN
        selected_step = max(
            step for step, score in scores.items() if not by_score or (score or 0) >= min_score
        )
        candidates = [Candidate(step, score) for step, score in scores.items()]
        selection = CheckpointSelection(selected_step, self.burn_in, candidates)
        return selection, load_detector(self.get_candidate_file(selected_step))

    def get_candidate_file(self, step: int) -> Path:
        if 0 < step == self.burn_in < self.steps[-1]:
            return self.run.burn_in_file
        return self.run.checkpoints / f"candidate-{step}.safetensors"

    def _score_and_save(self, detector: Detector, step: int) -> float | None:
        score = self.score_function(detector)
        distributed.run_on_main_process(
            lambda: save_detector(detector, self.get_candidate_file(step), score=score)
        )
        return score
