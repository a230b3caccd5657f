"""Domain diversification: training the image translators, and caching their images."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from daod.data import Dataset, find_images
from daod.data.formats.image_matching import match_label_files
from daod.data.intensity_estimation import estimate_intensity
from daod.dataloading.geometric import Augmentation
from daod.dataloading.sampler import DomainSampler
from daod.detector.serialization import FORMAT_VERSION
from daod.engine.trainer import Trainer, seed_step
from daod.methods.translation import TRANSLATORS, ImageTranslator, TranslatorOptions
from daod.pipelines.config import ShiftConfig
from daod.pipelines.config_hashing import get_hashed_settings
from daod.pipelines.latest_run import RUNS_DIRECTORY
from daod.pipelines.presets import SHIFT_EPOCHS, SHIFT_PRESETS
from daod.pipelines.resumable_training import train_in_directory
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.translation import get_translated_dataset, translate_images, write_contact_sheet
from daod.runtime import distributed
from daod.runtime.tensor_io import read_tensors, write_tensors
from daod.utils.errors import UserError
from daod.utils.settings import merge_settings, parse_settings

logger = logging.getLogger(__name__)


class Shifts:
    """A directory with a run for each image translator, which also holds its translated source.

    Args:
        settings: the [shift] table, which overrides `preset`.
        directory: by default shifts-HASH, from the images and the settings, so that later runs
            reuse it. It is under runs/ if it exists there, and else under `parent_directory`.
    """

    def __init__(
        self,
        *,
        source: Dataset,
        target: Dataset,
        preset: str,
        settings: dict[str, Any],
        directory: Path | None,
        parent_directory: Path,
    ) -> None:
        self.source, self.target = source, target
        values = merge_settings(SHIFT_PRESETS[preset], settings)
        values.setdefault("steps", SHIFT_EPOCHS * max(len(source), len(target)))
        self.config = parse_settings(ShiftConfig, values, "shift.")
        self.fingerprints = {
            "src": source.compute_image_fingerprint(),
            "tgt": target.compute_image_fingerprint(),
        }
        hashed_settings = get_hashed_settings(
            msgspec.structs.replace(self.config, checkpoint_every=0)
        )
        digest = hashlib.sha256(
            msgspec.json.encode([hashed_settings, self.fingerprints])
        ).hexdigest()
        name = f"shifts-{digest[:10]}"
        default_parent = RUNS_DIRECTORY if (RUNS_DIRECTORY / name).is_dir() else parent_directory
        self.directory = directory or default_parent / name
        self.contact_sheet_file = self.directory / "sheet.jpg"

    def get_dataset(self, name: str) -> Dataset:
        """Return the source with the images that the translator `name` writes."""
        return get_translated_dataset(self.source, self.directory / name / "images")

    def generate(self, names: Sequence[str], *, device: torch.device, precision: str) -> None:
        """Train each named translator and translate the source, skipping what already exists."""
        translated = {}
        # Each rank starts at another translator, and trains it alone.
        first_index = distributed.get_rank() % max(len(names), 1)
        for name in (*names[first_index:], *names[:first_index]):
            run = RunDirectory(self.directory / name)
            with run.lock(wait=True), distributed.disable_collectives():
                if run.started:  # a finished translator is reused even if the settings differ
                    run.check_resumable(None if run.finished else self.config, self.fingerprints)
                logger.info(
                    "%s the image translator in %s",
                    "Reusing" if run.finished else "Training",
                    run.path,
                )
                if not run.finished:
                    self._train_translator(name, run, device, precision)
                translated[name] = self.get_dataset(name)
                generator = _load_generator(run).to(device)
                translate_images(generator, self.source, translated[name], precision=precision)
        if translated and distributed.get_rank() == 0:
            write_contact_sheet(self.source, translated, self.target, self.contact_sheet_file)
            logger.info("Contact sheet: %s", self.contact_sheet_file)

    def _train_translator(
        self, name: str, run: RunDirectory, device: torch.device, precision: str
    ) -> None:
        config = self.config
        if not run.started:
            run.start(config, classes=(), fingerprints=self.fingerprints, scored_on=())
        seed_step(config.seed, list(TRANSLATORS).index(name))  # distinct initial weights
        translator = ImageTranslator(
            constraints=TRANSLATORS[name], options=config.network, crop_size=config.crop
        )
        translator.to(device).to(memory_format=torch.channels_last)
        samplers = [
            DomainSampler(
                name=domain,
                dataset=dataset,
                size=config.size + 1,  # resizing rounds down, and the crop must fit
                max_size=1 << 20,
                augmentation=Augmentation(crop_size=(config.crop, config.crop)),
                seed=(config.seed, index),
            )
            for index, (domain, dataset) in enumerate([("src", self.source), ("tgt", self.target)])
        ]
        trainer = Trainer(module=translator, config=config, precision=precision)
        metadata = {"format": FORMAT_VERSION, "network": msgspec.to_builtins(config.network)}
        generator = translator.to_target.generator
        train_in_directory(
            trainer,
            {0: samplers},
            run,
            save_model=lambda: write_tensors(run.model_file, generator.state_dict(), metadata),
        )


def open_shifted_directory(source: Dataset, directory: Path) -> Dataset:
    """Return `source` with each image replaced by the one of the same stem in `directory`."""
    matching_paths = match_label_files(
        source.paths, [str(path) for path in find_images([directory])]
    )
    if missing_paths := [path for path in source.paths if path not in matching_paths]:
        raise UserError(
            f"--shifted {directory} lacks {len(missing_paths)} of the source's images, such as "
            f"{Path(missing_paths[0]).name}. Add a translated copy of each, with the same name."
        )
    paths = [matching_paths[path] for path in source.paths]
    return estimate_intensity(replace(source, paths=paths, name=str(directory), intensity=()))


def _load_generator(run: RunDirectory) -> torch.nn.Module:
    tensors, metadata = read_tensors(run.model_file)
    generator = parse_settings(TranslatorOptions, metadata["network"]).build_generator()
    generator.load_state_dict(tensors)
    return generator.to(memory_format=torch.channels_last)
