"""Opening the datasets of a report, which may have moved or become corrupt since training."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from daod.data import Dataset, concatenate, open_dataset
from daod.data.discovery.opening import open_evaluation_dataset
from daod.evaluation.scoring import get_dataset_name
from daod.pipelines.run_directory import RunDirectory
from daod.reporting.runs import RunRecord
from daod.utils.errors import UserError
from daod.utils.settings import PathLike

REPAIR_PREFIX = "In reading "  # starts a warning that does not imply missing content


def open_target(
    run: RunRecord, data: PathLike | None, data_root: PathLike | None, warnings: list[str]
) -> Dataset | None:
    """Open `data`, or else the run's evaluation dataset, or else its target without labels."""
    specs, root = run.directory.get_default_data([data] if data else [], data_root)
    try:
        return _open_readable(partial(open_evaluation_dataset, data_root=root), specs, warnings)
    except UserError as error:
        if data:
            raise
        cause = f"the evaluation dataset cannot be opened. Pass it with --data.\n{error}"
    with suppress(UserError):
        if run.config.tgt:
            opener = partial(_open_unlabelled, data_root=root)
            dataset = _open_readable(opener, run.config.tgt, warnings)
            warnings.append(f"The target training images are shown without labels, because {cause}")
            return dataset
    warnings.append(f"Images, features and new scores are omitted, because {cause}")
    return None


def is_default_target(run: RunDirectory, dataset: Dataset) -> bool:
    """Return whether a report on `run` scores `dataset` when it is given no data."""
    try:
        target = open_evaluation_dataset(*run.get_default_data([], None))
    except UserError:
        return False
    is_same_name = get_dataset_name(target) == get_dataset_name(dataset)
    return is_same_name and target.compute_fingerprint() == dataset.compute_fingerprint()


def open_source(
    run: RunRecord, src: PathLike | None, data_root: PathLike | None, warnings: list[str]
) -> Dataset | None:
    """Open the images of `src`, or else of the run's source."""
    _, root = run.directory.get_default_data([src] if src else [], data_root)
    specs = [src] if src else run.config.src
    try:
        return _open_readable(partial(_open_unlabelled, data_root=root), specs, warnings=[])
    except UserError as error:
        if src:
            raise
        warnings.append(
            "The feature plot is omitted, because the source images cannot be opened. Pass them "
            f"with --src.\n{error}"
        )
        return None


def _open_unlabelled(specs: Sequence[PathLike], data_root: PathLike | None) -> Dataset:
    root = Path(data_root) if data_root else None
    return concatenate(
        open_dataset(os.fspath(spec), role="train", data_root=root, labels=False) for spec in specs
    )


def _open_readable(
    opener: Callable[[Sequence[PathLike]], Dataset], specs: Sequence[PathLike], warnings: list[str]
) -> Dataset:
    """Open `specs`. If that fails, retry without the unreadable images."""
    try:
        dataset = opener(specs)
        warnings += [f"{REPAIR_PREFIX}{dataset.name}: {note}" for note in dataset.notes]
        return dataset
    except UserError:
        with suppress(UserError):
            dataset = opener([f"{spec},bad=skip" for spec in specs])
            lines = ["Images that cannot be opened are skipped.", *dataset.notes]
            warnings.append("\n".join(lines))
            return dataset
        raise
