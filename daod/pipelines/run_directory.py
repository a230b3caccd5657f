"""The run directory. docs/runs.md describes its files."""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import msgspec
import tomli_w
import torch

import daod
from daod.data.discovery.opening import open_evaluation_dataset
from daod.detector import Detector, is_pretrained_detector_name, load_pretrained_detector
from daod.detector.backbones.weights import WeightsSource
from daod.detector.serialization import FORMAT_VERSION, check_format, load_detector
from daod.pipelines.config import TrainConfig, parse_config
from daod.pipelines.config_file import build_provenance, read_config_file
from daod.pipelines.config_hashing import get_hashed_settings
from daod.pipelines.resuming import (
    MUTABLE_KEYS,
    OPTION_KEYS,
    describe_changes,
    flatten_settings,
    list_explicit_keys,
)
from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.file_io import write_text
from daod.utils.settings import PathLike, Settings, parse_settings

TEACHER_DIRECTORY = "labeller"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of run.json."""

    format: int
    classes: tuple[str, ...]
    fingerprints: dict[str, str]  # of each domain that it trains on
    scored_on: tuple[str, ...]  # the DATA strings that `daod eval` opens by default
    versions: dict[str, str]
    explicit_settings: tuple[str, ...] | None = None  # the dotted keys that the user set, if known
    pretrained: tuple[WeightsSource, ...] = ()


class RunDirectory:
    """The paths of a run's files, and the checks for starting or resuming it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "run.json"
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model_file = self.path / "model.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.teacher = self.path / TEACHER_DIRECTORY
        self.baseline = self.path / "baseline"
        self.assessments_file = self.path / "teachers.json"
        self.teacher_file = self.path / "teacher.safetensors"
        self.student_file = self.path / "student.safetensors"
        self.burn_in_file = self.path / "burn-in.safetensors"
        self.choice_file = self.path / "choice.json"
        self.init_file = self.path / "init.safetensors"
        self.scores_file = self.path / "scores.json"
        self.report_file = self.path / "report.html"
        # Exists while `start` runs, so that a retry may overwrite its config.toml.
        self._start_marker = self.path / ".starting"

    @property
    def started(self) -> bool:
        return self.manifest_file.exists()

    @property
    def finished(self) -> bool:
        return self.model_file.exists()

    @property
    def _outputs(self) -> list[Path]:
        files = self.config_file, self.metrics_file, self.model_file, self.init_file
        results = [self.burn_in_file, self.choice_file, self.scores_file, self.report_file]
        labels = self.get_labels_file(1), *self.path.glob("labels-[0-9]*.safetensors")
        results += self.assessments_file, self.teacher_file, self.student_file
        return [*files, *labels, *results, self.tensorboard, *self._training_outputs]

    @property
    def _training_outputs(self) -> list[Path]:
        rounds = self.path.glob("round-[0-9]*")
        return [self.checkpoints, self.teacher, self.baseline, *rounds]

    def get_labels_file(self, round_number: int) -> Path:
        """Return the file of the pseudo-labels of a self-training round, counted from 1."""
        suffix = f"-{round_number}" if round_number > 1 else ""
        return self.path / f"labels{suffix}.safetensors"

    def get_round_directory(self, round_number: int) -> "RunDirectory":
        """Return the directory of a self-training round's student. The first is the run's own."""
        return RunDirectory(self.path / f"round-{round_number}") if round_number > 1 else self

    def get_init_path(self, init: str) -> str:
        """Return the path of the run's copy of the --init model, or `init` if it has none."""
        return str(self.init_file) if self.started and self.init_file.exists() else init

    def check_available(self, *, resume: bool) -> None:
        """Raise `UserError` if training in this directory would overwrite a file."""
        if self.started and not resume:
            raise UserError(f"{self.path} already holds a run. Add --resume, or change --out.")
        if self.started or self._start_marker.exists():
            return
        if existing_names := [path.name for path in self._outputs if path.exists()]:
            raise UserError(
                f"--out {self.path} has a {existing_names[0]} that a run would replace. "
                "Choose another --out."
            )

    def check_shared(self) -> None:
        """Raise `UserError` unless every rank can read the started run."""
        if not all(distributed.all_gather_object(self.started)):
            raise UserError(f"Some ranks cannot see {self.path}. Put --out on a shared disk.")

    @contextmanager
    def lock(self, *, wait: bool = False) -> Iterator[None]:
        """Create the directory, and hold an exclusive lock on it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=wait)
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(f"--out {self.path} cannot be written to: {error}.") from error
        with lock:
            yield

    @contextmanager
    def delete_on_early_error(self, *, is_new: bool) -> Iterator[None]:
        """Delete a new run's files if a `UserError` ends it before it has saved any weights.

        The user can then fix the setting, and reuse the directory.
        """
        if is_new and self.started:
            raise UserError(f"Another process has just used {self.path}. Choose another --out.")
        try:
            yield
        except UserError:
            has_weights = any(
                not file.name.startswith("teacher-")  # a copy of an outside teacher
                for path in self._training_outputs
                for file in path.rglob("*.safetensors")
            )
            if is_new and not (self.finished or has_weights):
                for path in (*self._outputs, self.manifest_file):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink(missing_ok=True)
            raise

    def start(
        self,
        config: Settings,
        *,
        classes: tuple[str, ...],
        fingerprints: dict[str, str],
        scored_on: tuple[str, ...],
        overrides: Mapping[str, Any] | None = None,
        pretrained: Collection[WeightsSource] = (),
    ) -> None:
        """Write config.toml and run.json. A resumed run keeps the `overrides` it started with."""
        explicit_settings = None if overrides is None else list_explicit_keys(overrides)
        values, provenance = msgspec.to_builtins(config), {}
        if isinstance(config, TrainConfig):
            values = msgspec.to_builtins(config.to_schema())
            if overrides is not None:
                provenance = build_provenance(config, overrides)
        if self.started:
            stored = self.read_manifest()
            explicit_settings = stored.explicit_settings
            _, provenance = read_config_file(self.config_file)
            pretrained = dict.fromkeys((*stored.pretrained, *pretrained))
        versions = {name: metadata.version(name) for name in ("torch", "timm", "pillow")}
        manifest = Manifest(
            format=FORMAT_VERSION,
            classes=classes,
            fingerprints=fingerprints,
            scored_on=scored_on,
            versions={"daod": daod.__version__, **versions},
            explicit_settings=explicit_settings,
            pretrained=tuple(pretrained),
        )
        write_text(self._start_marker, "")
        write_text(self.config_file, tomli_w.dumps(values | provenance))
        write_text(self.manifest_file, json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n")
        self._start_marker.unlink()

    def read_manifest(self) -> Manifest:
        try:
            stored = json.loads(self.manifest_file.read_bytes())
            check_format(stored["format"], self.path)
            return msgspec.convert(stored, Manifest)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UserError(
                f"{self.path} is not a run: it has no run.json. Pass a directory that "
                "`daod train` wrote."
            ) from error
        except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
            raise UserError(f"{self.manifest_file} is corrupt: {error}.") from error

    def read_config(self) -> TrainConfig:
        return parse_config(self.read_settings())

    def read_settings(self) -> dict[str, Any]:
        """Return the resolved settings in config.toml, as plain values."""
        if self.started:
            self.read_manifest()  # reports a newer format, whose keys would otherwise seem unknown
        return read_config_file(self.config_file)[0]

    def get_default_data(
        self, specs: Sequence[PathLike], data_root: PathLike | None
    ) -> tuple[Sequence[PathLike], PathLike | None]:
        """Return the DATA strings to evaluate on and the data root, with the run's as defaults.

        The default is the run's `val` if its target has no labels.
        """
        run_specs, config = self.read_manifest().scored_on, self.read_config()
        can_use_run_root = not data_root and (not specs or "DAOD_DATA" not in os.environ)
        root = (
            config.data_root if can_use_run_root and Path(config.data_root).is_dir() else data_root
        )
        if not specs and config.val and not _has_objects(run_specs, root):
            run_specs = (config.val,)
        return specs or run_specs, root

    def restore_config(
        self, requested: TrainConfig, explicit_keys: Collection[str] = ()
    ) -> TrainConfig:
        """Return the config to train with: the stored one if the run has started.

        Defaults and values derived from the data are those of the stored run, whatever this
        version would choose. Only the data's location and the machine come from `requested`.

        Args:
            requested: the resolved config of the current command.
            explicit_keys: the dotted keys that the user set in that command.

        Raises:
            UserError: a setting that the user set, now or when the run started, has changed.
        """
        if not self.started:
            return requested
        stored, stored_keys = self.read_config(), self.read_manifest().explicit_settings
        keys = {*explicit_keys, *(OPTION_KEYS if stored_keys is None else stored_keys)}
        self._raise_for_changes(describe_changes(stored, requested, keys))
        return self.update_stored_config(requested)

    def update_stored_config(self, requested: TrainConfig) -> TrainConfig:
        """Return the stored config with the data's location and the machine of `requested`."""
        mutable_values = {key: getattr(requested, key) for key in MUTABLE_KEYS}
        return msgspec.structs.replace(self.read_config(), **mutable_values)

    def check_resumable(self, config: Settings | None, fingerprints: dict[str, str]) -> None:
        """Raise `UserError` if the data differs, or the settings unless `config` is None.

        A setting that the stored file lacks has its default.
        """
        stored = self.read_manifest().fingerprints
        changes = []
        if isinstance(config, TrainConfig):
            changes = describe_changes(self.read_config(), config)
        elif config is not None:
            changes = describe_changes(parse_settings(type(config), self.read_settings()), config)
        changes += [
            f"the --{domain} data differs"
            for domain in stored.keys() & fingerprints.keys()
            if stored[domain] != fingerprints[domain]
        ]
        self._raise_for_changes(changes)

    def _raise_for_changes(self, changes: list[str]) -> None:
        if not changes:
            return
        message = (
            f"Cannot resume {self.path}: {'; '.join(changes)}. Undo that, or choose a new --out."
        )
        if RunDirectory(self.teacher).finished:
            message += f" There, --set adapt.labeller={self.teacher} reuses the trained teacher."
        raise UserError(message)


def _has_objects(specs: Sequence[str], root: PathLike | None) -> bool:
    try:
        dataset = open_evaluation_dataset(specs, root, images=False)
    except UserError:
        return False
    return dataset.labelled and len(dataset.boxes) > 0


def load(run: PathLike, device: str | torch.device = "cpu") -> Detector:
    """Load the detector of a finished run, of a model.safetensors file or "hf:ID", in eval mode."""
    if is_pretrained_detector_name(os.fspath(run)):
        return load_pretrained_detector(os.fspath(run), device)
    if Path(run).is_file():
        return load_detector(Path(run), device)
    directory = RunDirectory(run)
    directory.read_manifest()  # raises for a directory that is not a run
    if not directory.finished:
        raise UserError(
            f"{run} has not finished training. Wait for it, or repeat its `daod train` command "
            "with --resume."
        )
    return load_detector(directory.model_file, device)


def get_identifying_settings(config: Settings) -> dict[str, Any]:
    """Return the settings that determine a run's result, by dotted key."""
    values = flatten_settings(get_hashed_settings(config))
    return {key: value for key, value in values.items() if key not in MUTABLE_KEYS}
