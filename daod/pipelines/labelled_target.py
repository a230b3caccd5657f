"""--tgt-labelled: a few labelled target images, which the student trains on as a domain."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from daod.data import (
    NO_MATCH,
    Dataset,
    Kind,
    concatenate,
    find_shared_images,
    match_class_names,
)
from daod.pipelines.config import TrainConfig
from daod.utils.errors import UserError

SOURCES_FILENAME = "sources.json"  # in the output of `daod select`: each copy's original path

logger = logging.getLogger(__name__)


def merge_labelled_target(
    parts: Sequence[Dataset], classes: Sequence[str], config: TrainConfig
) -> Dataset:
    """Return the datasets of --tgt-labelled as one, with --map applied and the run's `classes`."""
    for part in parts:
        if not part.labelled:
            raise UserError(
                f"--tgt-labelled {part.name} has no labels. Pass unlabelled images as --tgt."
                + "".join(f"\n  {note}" for note in part.notes)
            )
    renamed = concatenate(parts).with_classes(None, config.map)
    selected = renamed.with_classes(classes)
    if not (selected.kinds == Kind.OBJECT).any():
        raise UserError(
            f"--tgt-labelled {renamed.name} has no objects of the run's classes "
            f"({', '.join(classes)}). Rename its classes ({', '.join(renamed.classes)}) with "
            "--map old=new."
        )
    pairs = zip(renamed.classes, match_class_names(renamed.classes, classes), strict=True)
    unknown_names = [name for name, index in pairs if index == NO_MATCH]
    if unknown_names and not config.classes:
        logger.warning(
            "The run has no class %s, so these objects of --tgt-labelled are background. To train "
            "on them, rename them with --map.",
            ", ".join(unknown_names),
        )
    return selected


def remove_labelled_images(images: Dataset, labelled: Dataset | None) -> Dataset:
    """Return the target's `images` that are not in `labelled`, as a file or as a copy."""
    if labelled is None:
        return images
    labelled_paths = {*find_shared_images(images, labelled), *_read_original_paths(labelled)}
    indices = [index for index, path in enumerate(images.paths) if Path(path) not in labelled_paths]
    if not indices:
        raise UserError(
            f"Every image of --tgt {images.name} is in --tgt-labelled, so none is left to "
            "pseudo-label. Add unlabelled images, or pass the labels as --src with --method source."
        )
    return images.select(indices)


def _read_original_paths(labelled: Dataset) -> list[Path]:
    """Return the originals of the copies that `daod select` wrote, which it may have converted."""
    paths = set(map(Path, labelled.paths))
    originals = []
    for directory in {path.parent.parent for path in paths}:
        with suppress(OSError, ValueError, TypeError, AttributeError):  # not such a directory
            sources = json.loads((directory / SOURCES_FILENAME).read_bytes())
            originals += [Path(path) for name, path in sources.items() if directory / name in paths]
    return originals
