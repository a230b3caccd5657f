"""The stored records of finished runs, and the models in them that a report compares."""

import filecmp
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from daod.data import NO_MATCH, match_class_names
from daod.detector.ensemble.model import Ensemble
from daod.evaluation import Scores
from daod.methods.base import SOURCE_DOMAIN
from daod.methods.self_training import EMA_TEACHER
from daod.pipelines.checkpoint_selection import CheckpointSelection
from daod.pipelines.config import TrainConfig
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.utils.errors import UserError
from daod.utils.settings import PathLike

Role = Literal["source only", "burn-in", "initial model", "adapted"]
Curves = dict[str, list[tuple[float, float]]]  # (step, value) points by metric name


@dataclass(frozen=True, eq=False, kw_only=True)
class RunRecord:
    """The contents of a run directory, except for the weights."""

    name: str
    directory: RunDirectory
    config: TrainConfig
    classes: tuple[str, ...]
    scores: Scores | None  # on --val, at the end of training
    selection: CheckpointSelection | None
    curves: Curves

    @property
    def selection_metric(self) -> str:
        """The name of the metric that checkpoint selection maximizes."""
        has_ema_teacher = getattr(self.config.adapt, "teacher", None) == EMA_TEACHER
        return "self-consistency" if has_ema_teacher else "pseudo-label agreement"


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """A model in the report.

    Attributes:
        run: the run that contains `file`.
        classes, size, max_size: as stored in `file`.
        initial: the `--init` model, if it shares a class with this one.
        is_initial_missing: whether the run had an `--init` model whose copy cannot be loaded.
    """

    name: str
    role: Role
    file: Path
    run: RunRecord
    classes: tuple[str, ...] = ()
    size: int = 0
    max_size: int = 0
    is_ensemble: bool = False
    initial: "ComparedModel | None" = None
    is_initial_missing: bool = False

    @property
    def is_final(self) -> bool:
        """Whether this is the final model of its run, which the run's record describes."""
        return self.role in ("source only", "adapted")


def read_runs(paths: Sequence[PathLike], warnings: list[str]) -> list[RunRecord]:
    """Read each distinct run. Its name is its directory's, with parents if that is ambiguous."""
    directories = {Path(path).resolve(): RunDirectory(path) for path in paths}
    names = [path.name for path in directories]
    runs = []
    for path, directory in directories.items():
        classes = directory.read_manifest().classes
        if not directory.finished:
            load(directory.path)  # raises the standard error for an unfinished run
        directory = relocate_run(directory)
        name = path.name
        if names.count(name) > 1:
            name = os.path.relpath(path, os.path.commonpath(list(directories)))
        run = RunRecord(
            name=name,
            directory=directory,
            config=directory.read_config(),
            classes=classes,
            scores=_read_optional_json(directory.scores_file, Scores, warnings),
            selection=_read_optional_json(directory.choice_file, CheckpointSelection, warnings),
            curves=_read_curves(directory.metrics_file),
        )
        runs.append(run)
    return runs


def collect_models(runs: Sequence[RunRecord], warnings: list[str]) -> list[ComparedModel]:
    """Return the initial models, then the other unadapted models, then the adapted ones.

    If no run is source-only, the fallback is the first baseline inside a run. If there is no
    baseline and no initial model either, it is the first burn-in model.
    """
    unadapted: list[ComparedModel] = []
    adapted: list[ComparedModel] = []
    initial_models: list[ComparedModel] = []
    baselines, burn_ins = [], []
    for run in sorted(runs, key=_is_adapted):
        role: Role = "adapted" if _is_adapted(run) else "source only"
        model = _read_model(run.name, role, run.directory.model_file, run)
        suffix = f" of {run.name}" if len(runs) > 1 else ""
        if run.config.init:
            known_models = unadapted + initial_models
            model = _attach_initial_model(model, suffix, known_models, warnings)
            if model.initial and model.initial not in known_models:
                initial_models.append(model.initial)
        (adapted if role == "adapted" else unadapted).append(model)
        try:
            if (file := RunDirectory(run.directory.baseline).model_file).is_file():
                [baseline_run] = read_runs([file.parent], warnings)
                baselines.append(
                    _read_model(f"baseline{suffix}", "source only", file, baseline_run)
                )
            if (file := run.directory.burn_in_file).is_file():
                burn_ins.append(_read_model(f"burn-in{suffix}", "burn-in", file, run))
        except UserError as error:
            warnings.append(f"An earlier stage of {run.name} is skipped. {error}")
    fallbacks = baselines if initial_models else baselines + burn_ins
    return initial_models + (unadapted or fallbacks[:1]) + adapted


def _is_adapted(run: RunRecord) -> bool:
    """Return whether `run` used the target, directly or through images translated beforehand."""
    return run.config.needs_target() or run.config.list_domains() != [SOURCE_DOMAIN]


def _read_model(name: str, role: Role, file: Path, run: RunRecord) -> ComparedModel:
    detector = load(file)
    config = detector.config
    sizes, is_ensemble = (config.size, config.max_size), isinstance(detector, Ensemble)
    return ComparedModel(name, role, file, run, detector.classes, *sizes, is_ensemble)


def _attach_initial_model(
    model: ComparedModel,
    name_suffix: str,
    known_models: Sequence[ComparedModel],
    warnings: list[str],
) -> ComparedModel:
    """Return `model` with its initial model, which is one of `known_models` if the files match."""
    file = model.run.directory.init_file
    try:
        initial = _read_model(f"initial model{name_suffix}", "initial model", file, model.run)
    except UserError as error:
        warnings.append(f"The initial model of {model.name} is skipped. {error}")
        return replace(model, is_initial_missing=True)
    if set(match_class_names(model.classes, initial.classes)) == {NO_MATCH}:
        return model
    duplicates = (other for other in known_models if filecmp.cmp(other.file, file, shallow=False))
    return replace(model, initial=next(duplicates, initial))


def _read_optional_json[T](file: Path, schema: type[T], warnings: list[str]) -> T | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=schema)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        warnings.append(f"{file} is corrupt and is skipped: {error}.")
        return None


def _read_curves(metrics_file: Path) -> Curves:
    curves: Curves = {}
    with suppress(OSError), metrics_file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # skips a corrupt line
                metrics = msgspec.json.decode(line, type=dict)
                step = float(metrics.pop("step"))
                for name, value in metrics.items():
                    if isinstance(value, int | float):
                        curves.setdefault(name, []).append((step, value))
    return curves
