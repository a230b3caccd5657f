"""The recipe of each method: a function that lists a run's stages.

To add a method, add its class to `METHODS` and its recipe to `RECIPES`.
"""

import msgspec

from daod.data import Dataset
from daod.detector import Detector, is_model_name
from daod.engine.loop import PhaseSamplers
from daod.methods.base import SOURCE_DOMAIN, TARGET_DOMAIN
from daod.methods.self_training import EMA_TEACHER
from daod.methods.translation import TRANSLATORS
from daod.pipelines import pseudo_labelling, schedule
from daod.pipelines.config import TrainConfig
from daod.pipelines.domains import open_shifts
from daod.pipelines.model_selection import SelectModelStage
from daod.pipelines.pipeline import NestedRunStage, Recipe, RunContext, Stage
from daod.pipelines.pretrained import WeightsFiles
from daod.pipelines.pseudo_labelling import PseudoLabelStage, TrainTeacherStage
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.scale_selection import estimate_teacher_size
from daod.pipelines.self_training import TrainStudentStage
from daod.pipelines.shifts import Shifts
from daod.pipelines.source_free import BuildSourceFreeTeacherStage
from daod.pipelines.teacher_assessment import AssessTeachersStage
from daod.pipelines.teacher_building import BuildTeacherStage
from daod.pipelines.teacher_names import list_detector_teachers
from daod.pipelines.training import TrainDetectorStage
from daod.utils.settings import Settings


class TranslateSourceStage(Stage):
    """Trains the image translators, and translates the source's images with each."""

    def describe(self, context: RunContext) -> str:
        return "Translating the source's images"

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost] | None:
        directory, names = _open_shifts(context).directory, _list_translators(context.config)
        return [] if all(RunDirectory(directory / name).finished for name in names) else None

    def is_complete(self, context: RunContext) -> bool:
        return False  # runs share these outputs, so they are verified and completed every time

    def check_inputs(self, context: RunContext) -> WeightsFiles:
        _open_shifts(context)  # validates the [shift] table
        return {}

    def run_stage(self, context: RunContext) -> None:
        names = _list_translators(context.config)
        _open_shifts(context).generate(names, device=context.device, precision=context.precision)


class TrainOnTranslatedStage(TrainDetectorStage):
    """Trains the detector with the translated copies of the source as further domains."""

    def load_datasets(self, context: RunContext) -> dict[str, Dataset]:
        shifts = _open_shifts(context)
        translated = {name: shifts.get_dataset(name) for name in _list_translators(context.config)}
        return super().load_datasets(context) | translated


class TrainAndResizeStage(TrainDetectorStage):
    """Trains the detector, and then selects its input size from the target's images."""

    def estimate_cost(self, context: RunContext) -> list[schedule.Cost]:
        resizing_costs = schedule.estimate_resizing_cost(context.config, context.domains)
        return super().estimate_cost(context) + resizing_costs

    def finalize_detector(
        self, detector: Detector, samplers: PhaseSamplers, context: RunContext
    ) -> None:
        size = estimate_teacher_size(
            detector,
            source=context.datasets[SOURCE_DOMAIN],
            source_size_limits=context.config.get_size_limits(SOURCE_DOMAIN),
            source_scale_range=samplers[0][0].augmentation.scale_range,
            target=context.datasets[TARGET_DOMAIN],
            crop=context.config.crop_size,
            precision=context.precision,
        )
        detector.config = detector.config.with_size(size)


def build_single_stage(config: TrainConfig) -> list[Stage]:
    return [TrainDetectorStage()]


def build_translation_stages(config: TrainConfig) -> list[Stage]:
    if not _list_translators(config):
        return [TrainDetectorStage()]
    return [TranslateSourceStage(), TrainOnTranslatedStage()]


def build_diversify_stages(config: TrainConfig) -> list[Stage]:
    return [TrainAndResizeStage() if config.adapt.resize else TrainDetectorStage()]


def build_self_training_stages(config: TrainConfig) -> list[Stage]:
    """List the stages that make the pseudo-labels, the student's rounds, and model selection."""
    stages = (
        [BuildSourceFreeTeacherStage(), PseudoLabelStage()]
        if config.is_source_free
        else _build_teacher_stages(config)
    )
    rounds = [TrainStudentStage(number) for number in range(1, config.adapt.rounds + 1)]
    return [*stages, *rounds, SelectModelStage()]


def _build_teacher_stages(config: TrainConfig) -> list[Stage]:
    """List the teachers, a source-only baseline, and pseudo-labelling."""
    options = config.adapt
    stages: list[Stage] = []
    if list_detector_teachers(options):
        stages.append(AssessTeachersStage())
    if is_model_name(options.teacher):
        teacher_config = pseudo_labelling.build_teacher_config(config)
        stages.append(TrainTeacherStage(config=teacher_config, recipe=build_diversify_stages))
    if options.baseline_steps:
        baseline_config = _build_baseline_config(config)
        stages.append(
            NestedRunStage(name="baseline", config=baseline_config, recipe=build_single_stage)
        )
    if options.teacher != EMA_TEACHER:
        stages += [BuildTeacherStage(), PseudoLabelStage()]
    return stages


def _build_baseline_config(config: TrainConfig) -> TrainConfig:
    """Return the config of `--method source` with the run's settings, flips only and no EMA."""
    steps = max(round(config.adapt.baseline_steps * config.steps), 1)
    return msgspec.structs.replace(
        config,
        method="source",
        adapt=Settings(),
        augment="flip",
        ema=0.0,
        steps=steps,
        tgt_labelled=(),
    )


def _list_translators(config: TrainConfig) -> list[str]:
    return [domain for domain in config.list_domains() if domain in TRANSLATORS]


def _open_shifts(context: RunContext) -> Shifts:
    return open_shifts(context.config, context.domains, parent_directory=context.run.path.parent)


RECIPES: dict[str, Recipe] = {
    "source": build_single_stage,
    "daf": build_single_stage,
    "divmatch": build_translation_stages,
    "dt": build_translation_stages,
    "diversify": build_diversify_stages,
    "teacher": build_self_training_stages,
}
