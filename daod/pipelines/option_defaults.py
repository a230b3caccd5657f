"""The defaults of a method's [adapt] table that follow from a run's other settings."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from daod.detector import MODELS, is_model_name
from daod.methods.self_training import EMA_TEACHER
from daod.pipelines.teacher_names import (
    AUTO_TEACHER,
    PRETRAINED_TEACHER,
    is_trainable_teacher,
    resolve_teacher_name,
)
from daod.utils.errors import UserError, build_unknown_name_error

_CLASSIFIERS = {  # by whether the preset is `fast`
    True: "timm:vit_base_patch14_dinov2.lvd142m",
    False: "timm:vit_large_patch14_dinov2.lvd142m",
}

# Maps all of a run's values, and those that the user set, to the [adapt] table.
OptionResolver = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]


def resolve_diversify_options(
    values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Select the target's input size automatically, unless the user has set a size."""
    has_explicit_size = "size" in overrides or "target_size" in overrides
    return {"resize": not has_explicit_size, **values.get("adapt", {})}


def resolve_self_training_options(
    values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Also select the teachers and the rounds, and make the paths absolute."""
    adapt = resolve_diversify_options(values, overrides)
    # A local weights file, or none at all, asks for a run that downloads no further model.
    may_download = values["weights"] == "imagenet" and not adapt.get("labeller_weights")
    if values.get("init") and not values.get("src"):
        adapt |= _resolve_source_free_options(overrides.get("adapt", {}), adapt)
    adapt |= _resolve_teachers(adapt, values, may_download=may_download)
    if adapt["labeller"] == EMA_TEACHER:
        _check_ema_teacher(adapt, values)
        return adapt
    if adapt.get("labeller_weights") and isinstance(adapt["labeller_weights"], str):
        adapt["labeller_weights"] = str(Path(adapt["labeller_weights"]).resolve())
    is_fast = values["preset"] == "fast"
    defaults = {
        "classifier": _CLASSIFIERS[is_fast] if may_download else "",
        "choose_teacher": "model" not in overrides and adapt.get("choose", True),
        "rounds": 2 if is_fast and "steps" not in overrides else 1,
    }
    return defaults | adapt


def _resolve_source_free_options(
    requested: Mapping[str, Any], adapt: Mapping[str, Any]
) -> dict[str, Any]:
    """Turn off what needs source images. Raise `UserError` if the user `requested` any of it."""
    disabled = {"labeller": "", "baseline_steps": 0.0, "burn_in": 0.0, "classifier": ""}
    teacher, teachers = adapt.get("labeller", AUTO_TEACHER), adapt.get("teachers") or []
    teachers = [teachers] if isinstance(teachers, str) else teachers
    conflicts = [
        f"adapt.{key}={requested[key]}"
        for key in disabled
        if requested.get(key) and requested[key] != AUTO_TEACHER
    ]
    if teacher == EMA_TEACHER and "labeller" not in requested:
        conflicts.append("--preset paper")
    if isinstance(teachers, list | tuple):
        conflicts += [f"--teacher {name}" for name in teachers if is_trainable_teacher(str(name))]
    if conflicts:
        raise UserError(f"{conflicts[0]} needs the source data. Remove it, or pass --src.")
    return disabled | {"teachers": teachers or ([AUTO_TEACHER] if teacher else [])}


def _resolve_teachers(
    adapt: Mapping[str, Any], values: Mapping[str, Any], *, may_download: bool
) -> dict[str, Any]:
    """Return `teachers`, and `labeller`, which is the one teacher that the run may train."""
    teacher = adapt.get("labeller", AUTO_TEACHER)
    requested = adapt.get("teachers") or ([AUTO_TEACHER] if teacher == AUTO_TEACHER else [])
    requested = [requested] if isinstance(requested, str) else requested
    if not (isinstance(requested, list | tuple) and all(isinstance(x, str) for x in requested)):
        raise UserError(f"adapt.teachers is {requested!r}, but must be a list of strings.")
    teachers = [resolve_teacher_name(name) for name in requested if name != AUTO_TEACHER]
    if AUTO_TEACHER in requested:
        is_pretrained = values["weights"] != "random" or adapt.get("labeller_weights")
        if teacher == AUTO_TEACHER and not any(map(is_trainable_teacher, teachers)):
            teacher = "dinov2" if is_pretrained else values["model"]
            teachers = [teacher, *teachers] if is_trainable_teacher(teacher) else teachers
        teachers += [PRETRAINED_TEACHER] if may_download else []
    teachers = list(dict.fromkeys(teachers))

    models = [name for name in teachers if is_trainable_teacher(name)]
    if teacher not in (AUTO_TEACHER, "", *models):
        models.insert(0, _resolve_model_or_run(teacher))
    if len(models) > 1:
        raise UserError(
            f"--teacher and adapt.labeller name {' and '.join(models)}, but a run trains one "
            "teacher. Train the other with --method diversify, and pass that run as --teacher."
        )
    return {"teachers": teachers, "labeller": models[0] if models else ""}


def _resolve_model_or_run(teacher: Any) -> str:
    if teacher == EMA_TEACHER or is_model_name(teacher):
        return teacher
    if isinstance(teacher, str) and (os.sep in teacher or Path(teacher).exists()):
        return str(Path(teacher).resolve())
    names = [*MODELS, EMA_TEACHER, "a run's path"]
    raise build_unknown_name_error("adapt.labeller", str(teacher), names)


def _check_ema_teacher(adapt: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    if not values["ema"]:
        raise UserError("adapt.labeller=average is the EMA model, but ema is 0. Set ema=0.1.")
    if adapt.get("baseline_steps") == 0 and not values.get("init") and not adapt.get("burn_in"):
        raise UserError(
            "With adapt.labeller=average and no baseline, the teacher would start untrained. "
            "Set adapt.burn_in=0.4, or give --init."
        )
    if adapt["teachers"]:
        raise UserError(
            "adapt.labeller=average, which --preset paper sets, is the only teacher of its run. "
            "Remove --teacher, or choose another preset."
        )
    if adapt.get("rounds", 1) != 1:
        raise UserError(
            f"adapt.rounds is {adapt['rounds']}, but adapt.labeller=average makes new "
            "pseudo-labels in every step. Remove adapt.rounds, or choose another teacher."
        )


OPTION_RESOLVERS: dict[str, OptionResolver] = {
    "diversify": resolve_diversify_options,
    "teacher": resolve_self_training_options,
}
