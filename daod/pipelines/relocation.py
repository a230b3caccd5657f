"""Finding a run's data after the directory that holds both has moved.

A run stores absolute paths. If one is gone, its trailing components are looked up below each
parent of the run, and the run's data fingerprints confirm the match.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from daod.data import concatenate, open_dataset
from daod.data.discovery.spec import format_spec, parse_spec
from daod.data.files import make_absolute, path_exists
from daod.pipelines.config import DATA_KEYS, TrainConfig
from daod.pipelines.run_directory import Manifest, RunDirectory
from daod.utils.errors import UserError


class Move(NamedTuple):
    """The old and the new path of a directory that has moved."""

    old: Path
    new: Path

    def apply_to_path(self, path: str) -> str:
        if path_exists(path) or not Path(path).is_relative_to(self.old):
            return path
        return str(self.new / Path(path).relative_to(self.old))

    def apply_to_spec(self, text: str) -> str:
        if not text:
            return text
        spec = parse_spec(text)
        options = {key: self.apply_to_path(value) for key, value in spec.options.items()}
        moved = format_spec(self.apply_to_path(spec.base), options)
        return f"{moved}:{spec.split}" if spec.split else moved


class RelocatedRun(RunDirectory):
    """A read-only view of a run, with `move` applied to its data paths."""

    def __init__(self, run: RunDirectory, move: Move) -> None:
        super().__init__(run.path)
        self.move = move

    def read_config(self) -> TrainConfig:
        config = super().read_config()
        return msgspec.structs.replace(
            config,
            src=tuple(map(self.move.apply_to_spec, config.src)),
            tgt=tuple(map(self.move.apply_to_spec, config.tgt)),
            tgt_labelled=tuple(map(self.move.apply_to_spec, config.tgt_labelled)),
            val=self.move.apply_to_spec(config.val),
            init=self.move.apply_to_path(config.init),
            data_root=self.move.apply_to_path(config.data_root),
        )

    def read_manifest(self) -> Manifest:
        manifest = super().read_manifest()
        scored_on = tuple(map(self.move.apply_to_spec, manifest.scored_on))
        return msgspec.structs.replace(manifest, scored_on=scored_on)


def relocate_run(run: RunDirectory) -> RunDirectory:
    """Return a view of `run` that finds the data which moved along with it, or else `run`."""
    if not run.started:
        return run
    for move in _find_candidate_moves(run):
        relocated = RelocatedRun(run, move)
        if _has_original_data(relocated, run.read_config()):
            return relocated
    return run


def get_data_paths(config: TrainConfig) -> list[Path]:
    """Return the absolute paths that the DATA strings of `config` depend on."""
    paths = []
    specs = (*config.tgt, config.val, *config.src, *config.tgt_labelled)
    for spec in map(parse_spec, filter(None, specs)):
        is_benchmark = not Path(spec.base).is_absolute()
        paths += [config.data_root if is_benchmark else spec.base, *spec.options.values()]
    return [path for path in map(Path, dict.fromkeys(paths)) if path.is_absolute()]


def _find_candidate_moves(run: RunDirectory) -> list[Move]:
    """Return the moves that would restore a missing path, those that keep most of it first."""
    run_path = make_absolute(run.path)
    moves = {
        Move(old, new): None
        for path in get_data_paths(run.read_config())
        if not path_exists(path)
        for old in path.parents
        for new in (run_path, *run_path.parents)
        if path_exists(new / path.relative_to(old))
    }
    return sorted(moves, key=lambda move: len(move.old.parts))


def _has_original_data(run: RelocatedRun, stored_config: TrainConfig) -> bool:
    """Return whether a training domain that the move affects has its stored fingerprint.

    A run has no fingerprint of `val`, so a move that affects no training domain is accepted.
    """
    matches = list(_compare_fingerprints(run, stored_config))
    return any(matches) or not matches


def _compare_fingerprints(run: RelocatedRun, stored_config: TrainConfig) -> Iterator[bool]:
    config, manifest = run.read_config(), run.read_manifest()
    for domain in sorted(manifest.fingerprints.keys() & DATA_KEYS.keys()):
        specs = getattr(config, DATA_KEYS[domain])
        uses_moved_root = config.data_root != stored_config.data_root and not all(
            map(os.path.isabs, specs)
        )
        if specs == getattr(stored_config, DATA_KEYS[domain]) and not uses_moved_root:
            continue
        root, labels = Path(config.data_root), domain != "tgt"
        try:
            dataset = concatenate(
                open_dataset(spec, role="train", data_root=root, labels=labels) for spec in specs
            )
            if labels:
                dataset = dataset.with_classes(None, config.map).with_classes(manifest.classes)
        except UserError:
            yield False
        else:
            yield dataset.compute_fingerprint() == manifest.fingerprints[domain]
