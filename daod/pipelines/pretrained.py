"""The pretrained weights of all of a run's stages, resolved once before any of them trains.

An unfinished run stores a copy of each file, so its stages, its other ranks and `--resume` do not
depend on the network, the Hugging Face cache or the original file.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from daod.detector.backbones.building import create_classifier
from daod.detector.backbones.weights import WeightsSource
from daod.pipelines.config import TrainConfig
from daod.pipelines.run_directory import RunDirectory
from daod.utils.file_io import write_atomically

WeightsFiles = Mapping[WeightsSource, Path]

_MAX_NAME_LENGTH = 100  # of a backbone in a filename, since its name can be a long path


def resolve_backbone_weights(config: TrainConfig, run: RunDirectory, option: str) -> WeightsFiles:
    """Locate the pretrained weights of `config`'s backbone, if it needs any.

    Args:
        config: the config of a run, or of one that is nested in it.
        run: the top-level run, whose copies and recorded revisions take precedence.
        option: the option that sets a local weights file, for error messages.
    """
    if config.init or config.weights == "random":
        return {}
    resolve = partial(config.detector.resolve_weights, config.weights, option=option)
    return resolve_stored_weights(config.detector.backbone, config.weights, run, resolve)


def resolve_stored_weights(
    backbone: str,
    weights: str,
    run: RunDirectory,
    resolve: Callable[..., tuple[WeightsSource, Path]],
) -> WeightsFiles:
    """Return the run's copy of `weights`, or else `resolve(revision=the recorded revision)`."""
    revision = ""
    for weights_source in run.read_manifest().pretrained if run.started else ():
        if (weights_source.backbone, weights_source.weights) == (backbone, weights):
            if (copy := _get_copy_path(weights_source, run)).is_file():
                return {weights_source: copy}
            revision = weights_source.revision
    weights_source, file = resolve(revision=revision)
    return {weights_source: file}


def check_backbone_weights(files: WeightsFiles) -> None:
    """Raise `UserError` if a local file in `files` does not match its backbone's architecture."""
    for weights_source, file in files.items():
        if not weights_source.repository:
            create_classifier(weights_source.backbone, str(file))


def copy_pretrained(files: WeightsFiles, run: RunDirectory) -> None:
    """Copy `files` into `run`, which deletes them with its checkpoints when it finishes."""
    for weights_source, file in files.items():
        if (copy := _get_copy_path(weights_source, run)) != file:
            with write_atomically(copy) as temporary_path:
                shutil.copyfile(file, temporary_path)


def get_pretrained_copies(files: WeightsFiles, run: RunDirectory) -> WeightsFiles:
    """Return the copies that `copy_pretrained` makes of `files`."""
    return {weights_source: _get_copy_path(weights_source, run) for weights_source in files}


def find_weights_file(config: TrainConfig, files: WeightsFiles) -> Path | None:
    """Return the file in `files` for `config`'s backbone, or None if it needs none."""
    return next(
        (file for weights_source, file in files.items() if _matches_config(weights_source, config)),
        None,
    )


def find_weights_copy(weights: str, run: RunDirectory) -> Path | None:
    """Return the started `run`'s copy of the file `weights`, if any."""
    weights_sources = [
        weights_source
        for weights_source in run.read_manifest().pretrained
        if weights_source.weights == weights
    ]
    copies = [_get_copy_path(weights_source, run) for weights_source in weights_sources]
    return next((copy for copy in copies if copy.is_file()), None)


def _matches_config(weights_source: WeightsSource, config: TrainConfig) -> bool:
    is_same_backbone = weights_source.backbone == config.detector.backbone
    return is_same_backbone and weights_source.weights == config.weights


def _get_copy_path(weights_source: WeightsSource, run: RunDirectory) -> Path:
    digest = hashlib.sha256(os.fsencode(weights_source.weights)).hexdigest()[:8]
    name = re.sub(r"[^\w.-]", "-", weights_source.backbone, flags=re.ASCII)[-_MAX_NAME_LENGTH:]
    return run.checkpoints / f"pretrained-{name}-{digest}"
