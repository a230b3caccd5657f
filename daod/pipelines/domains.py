"""Opening a run's datasets. The labels of --tgt are never read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from daod.data import (
    Dataset,
    Kind,
    concatenate,
    find_shared_images,
    match_class_names,
    open_dataset,
)
from daod.data.classes import NO_MATCH, check_classes
from daod.data.dataset import deduplicate_classes, rename_classes
from daod.methods.base import LABELLED_TARGET_DOMAIN
from daod.pipelines.config import TrainConfig
from daod.pipelines.labelled_target import merge_labelled_target, remove_labelled_images
from daod.pipelines.shifts import Shifts
from daod.pipelines.teacher_names import list_file_teachers
from daod.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Domains:
    """The datasets of a run.

    Attributes:
        datasets: those of "src", "tgt" and "tgt-labelled" that are given.
        classes: of the source, or else of the --init model.
        specs: the DATA strings by config key, independent of the working directory.
        scored_on: the DATA strings that `daod eval` opens by default.
    """

    datasets: dict[str, Dataset]
    classes: tuple[str, ...]
    val: Dataset | None
    specs: dict[str, tuple[str, ...]]
    val_spec: str
    scored_on: tuple[str, ...]

    @property
    def size_reference(self) -> Dataset:
        """The dataset that sizes and limits are fitted to: the source, or else the target."""
        return self.datasets.get("src") or self.datasets["tgt"]

    @property
    def shorter_side(self) -> int:
        """The median shorter side of the domain with the larger images."""
        return max(int(np.median(dataset.sizes.min(1))) for dataset in self.datasets.values())


def open_domains(config: TrainConfig, initial_classes: Sequence[str] = ()) -> Domains:
    """Open the datasets of `config`. `initial_classes` are those of its --init model."""
    data_root = config.get_data_root()
    sources = [open_dataset(spec, role="train", data_root=data_root) for spec in config.src]
    targets = [
        open_dataset(spec, role="train", data_root=data_root, labels=False) for spec in config.tgt
    ]
    for source in sources:
        if not source.labelled:
            raise UserError(
                f"--src {source.name} has no labels. Pass unlabelled images as --tgt instead."
                + "".join(f"\n  {note}" for note in source.notes)
            )
    datasets = {"src": _select_classes(concatenate(sources), config)} if sources else {}
    classes = datasets["src"].classes if sources else _inherit_classes(initial_classes, config)
    if targets:
        datasets["tgt"] = concatenate(targets)
    labelled_targets = [
        open_dataset(spec, role="train", data_root=data_root) for spec in config.tgt_labelled
    ]
    if labelled_targets:
        labelled_target = merge_labelled_target(labelled_targets, classes, config)
        remove_labelled_images(datasets["tgt"], labelled_target)  # raises if no image is left
        datasets[LABELLED_TARGET_DOMAIN] = labelled_target

    val = None
    if config.val:
        val = open_dataset(config.val, role="val", data_root=data_root)
        for domain, dataset in datasets.items():
            if domain != "tgt" and (shared_paths := find_shared_images(dataset, val)):
                logger.warning(
                    "Data leakage: %d --val images are also in --%s, such as %s, so the "
                    "validation AP is inflated.",
                    *(len(shared_paths), domain, shared_paths[0]),
                )
    val_spec = _get_spec_with_split(val) if val else ""
    evaluation_specs = tuple(dataset.spec for dataset in targets or sources)
    return Domains(
        datasets=datasets,
        classes=classes,
        val=val,
        specs={
            "src": tuple(map(_get_spec_with_split, sources)),
            "tgt": tuple(map(_get_spec_with_split, targets)),
            "tgt_labelled": tuple(map(_get_spec_with_split, labelled_targets)),
        },
        val_spec=val_spec,
        scored_on=(val_spec,) if val and not targets else evaluation_specs,
    )


def open_shifts(config: TrainConfig, domains: Domains, *, parent_directory: Path) -> Shifts:
    """Return the translated copies of the source, by default under `parent_directory`."""
    return Shifts(
        source=domains.datasets["src"],
        target=domains.datasets["tgt"],
        preset=config.preset,
        settings={"seed": config.seed, "checkpoint_every": config.checkpoint_every} | config.shift,
        directory=Path(config.shifts) if config.shifts else None,
        parent_directory=parent_directory,
    )


def _select_classes(source: Dataset, config: TrainConfig) -> Dataset:
    old_names = list(config.map)
    renamed_indices = set(match_class_names(source.classes, old_names))
    missing_names = [name for index, name in enumerate(old_names) if index not in renamed_indices]
    if missing_names and not list_file_teachers(config.adapt):  # --map renames their classes too
        logger.warning(
            "--map renames %s, which %s does not have. Its classes are %s.",
            *(", ".join(sorted(missing_names)), source.name, ", ".join(source.classes)),
        )
    selected = source.with_classes(None, config.map).filter_classes(config.classes)
    if not (selected.kinds == Kind.OBJECT).any():
        raise UserError(f"--src {source.name} has no objects to train on. Check --classes.")
    return selected


def _inherit_classes(initial_classes: Sequence[str], config: TrainConfig) -> tuple[str, ...]:
    """Return the classes of a source-free run: those of its --init model that --classes keeps."""
    if not all(initial_classes):
        raise UserError(f"--init {config.init} has no class names. Pass --src, which has them.")
    check_classes(config.classes, initial_classes)
    classes = deduplicate_classes(config.classes or initial_classes)
    new_names = rename_classes(classes, config.map)
    # A name that --map also produces can be the result of the same --map in the initial run.
    produced_indices = match_class_names(classes, config.map.values())
    for name, new_name, index in zip(classes, new_names, produced_indices, strict=True):
        if new_name != name and index == NO_MATCH:
            raise UserError(
                f"--map renames {name}, but without --src the classes keep their names in the "
                "--init model. Map other names to those, or leave the class out of --classes."
            )
    return classes


def _get_spec_with_split(dataset: Dataset) -> str:
    return f"{dataset.spec}:{dataset.split}" if dataset.split else dataset.spec
