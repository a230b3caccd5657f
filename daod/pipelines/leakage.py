"""Finding the scored images that a run was trained on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from daod.data import Dataset, find_shared_images, open_dataset
from daod.data.discovery.opening import Role
from daod.data.discovery.spec import parse_spec
from daod.methods.base import LABELLED_TARGET_DOMAIN
from daod.pipelines.run_directory import RunDirectory
from daod.utils.errors import UserError
from daod.utils.settings import PathLike

# For each domain: what the protocol calls its images, and what they mean for the score.
_DOMAIN_DESCRIPTIONS = {
    "src": ("training images (--src)", "The run trained on their labels, so AP is inflated."),
    "tgt": (
        "adaptation images (--tgt)",
        "The run trained on them without labels, so AP on new images may be lower.",
    ),
    LABELLED_TARGET_DOMAIN: (
        "training images (--tgt-labelled)",
        "The run trained on their labels, so AP is inflated.",
    ),
}
_WITHHELD_SOURCE = "withheld"  # the source of a source-free run's ancestor, which is never opened


class Leakage(NamedTuple):
    """The overlap of a scored dataset with a run's data, as `Scores.extend_protocol` takes it."""

    conditions: list[str]
    notes: list[str]
    has_overlap: bool
    has_label_overlap: bool  # whether the run trained on the labels of a scored image


def check_leakage(
    run: RunDirectory,
    dataset: Dataset,
    data_root: PathLike | None = None,
    *,
    opens_source: bool = True,
) -> Leakage:
    """Compare the images of `dataset` with those that `run` and its `--init` runs trained on.

    Args:
        run: a started run.
        dataset: the scored images. Byte-for-byte copies of training images count, by any name.
        data_root: where benchmarks are, if the run's own data root no longer exists.
        opens_source: false if `run` is the initial model of a source-free run.

    Returns:
        The protocol conditions and notes, which are empty for held-out images. They also state
        any training data that can no longer be opened.
    """
    shared_paths: dict[str, set[Path]] = {domain: set() for domain in _DOMAIN_DESCRIPTIONS}
    unchecked_specs = []
    training_data = dict.fromkeys(_list_training_data(run, opens_source=opens_source))
    for domain, spec, run_root in training_data:
        if domain == _WITHHELD_SOURCE:
            continue
        try:
            training_images = _open_training_images(domain, spec, run_root, data_root)
        except UserError:
            unchecked_specs.append(spec)
        else:
            shared_paths[domain].update(find_shared_images(dataset, training_images))

    conditions, notes = [], []
    for domain, paths in shared_paths.items():
        if paths:
            description, consequence = _DOMAIN_DESCRIPTIONS[domain]
            summary = f"{len(paths)} of {len(dataset)} are {description}"
            conditions.append(summary)
            notes.append(
                f"Of the scored images, {summary}, such as {min(paths).name}. {consequence}"
            )
    has_withheld_source = any(domain == _WITHHELD_SOURCE for domain, _, _ in training_data)
    if unchecked_specs or has_withheld_source:
        conditions.append("overlap with the training images unknown")
    if has_withheld_source:
        notes.append(
            "The scored images were not compared with the initial model's source, which a run "
            "without --src never opens."
        )
    if unchecked_specs:
        notes.append(
            "The scored images were not compared with training data that can no longer be "
            f"opened: {', '.join(dict.fromkeys(unchecked_specs))}."
        )
    has_label_overlap = any(paths for domain, paths in shared_paths.items() if domain != "tgt")
    return Leakage(conditions, notes, any(shared_paths.values()), has_label_overlap)


def open_labelled_targets(
    run: RunDirectory, data_root: PathLike | None, notes: list[str]
) -> list[Dataset]:
    """Return the --tgt-labelled images of `run` and its ancestors, and note any that are gone."""
    datasets = []
    for domain, spec, run_root in dict.fromkeys(_list_training_data(run)):
        if domain == LABELLED_TARGET_DOMAIN:
            try:
                datasets.append(_open_training_images(domain, spec, run_root, data_root))
            except UserError:
                notes.append(f"The run's --tgt-labelled {spec} can no longer be opened.")
    return datasets


def _list_training_data(
    run: RunDirectory, *, opens_source: bool = True
) -> Iterator[tuple[str, str, str]]:
    """Yield the domain, DATA string and data root of each dataset of `run` and its ancestors."""
    visited_paths = set()
    while run.started and run.path.resolve() not in visited_paths:
        visited_paths.add(run.path.resolve())
        config = run.read_config()
        source_domain = "src" if opens_source else _WITHHELD_SOURCE
        yield from ((source_domain, spec, config.data_root) for spec in config.src)
        for spec in config.tgt_labelled:
            yield LABELLED_TARGET_DOMAIN, spec, config.data_root
        if config.needs_target():
            yield from (("tgt", spec, config.data_root) for spec in config.tgt)
        if not config.init:
            return
        opens_source = opens_source and not config.is_source_free
        run = RunDirectory(config.init)


def _open_training_images(
    domain: str, spec: str, run_root: str, data_root: PathLike | None
) -> Dataset:
    """List the images of a stored DATA string, which names its split unless it has every image.

    Only a target is opened in the role "train", which leaves out its validation images.
    """
    holds_out_validation = domain == "tgt" and parse_spec(spec).split is not None
    role: Role = "train" if holds_out_validation else "all"
    root = run_root if Path(run_root).is_dir() else data_root
    return open_dataset(
        spec, role=role, data_root=Path(root) if root else None, labels=False, images=False
    )
