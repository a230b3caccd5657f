"""`daod.calibrate`: per-class score thresholds for a required precision."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from daod.data.discovery.opening import open_evaluation_dataset
from daod.detector.thresholds import compute_model_digest, get_thresholds_file, write_thresholds
from daod.detector.tiling.tiler import Tiler
from daod.evaluation.calibration import DEFAULT_CONFIDENCE, ClassCalibration, calibrate_class
from daod.evaluation.scoring import check_evaluable, get_dataset_name, rank_by_class
from daod.inference.predictor import predict_dataset, set_input_size
from daod.pipelines.leakage import check_leakage
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.utils.errors import UserError
from daod.utils.progress import TO_STDERR, console_output
from daod.utils.settings import PathLike
from daod.utils.text import escape_unprintable

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The result of `calibrate`. `classes` lacks the classes that the data does not have."""

    classes: dict[str, ClassCalibration]
    min_precision: float
    confidence: float
    data: str
    image_count: int
    size: int  # the detector's input size
    tile: str | int
    notes: list[str]
    file: Path

    @property
    def thresholds(self) -> dict[str, float]:
        return {name: result.threshold for name, result in self.classes.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `daod calibrate --json` prints."""
        return {"thresholds": self.thresholds, **asdict(self), "file": str(self.file)}


def calibrate(
    run: PathLike,
    data: PathLike,
    *,
    min_precision: float = 0.9,
    confidence: float = DEFAULT_CONFIDENCE,
    map: Mapping[str, str] | None = None,
    size: int | None = None,
    tile: str | int = "auto",
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    precision: str = "fp32",
    quiet: bool = False,
) -> Calibration:
    """Select a score threshold for each class, and store it for prediction and export.

    A class whose threshold cannot be certified gets a provisional one, and a warning.

    Args:
        data: labelled images, sampled at random from the target. Its validation split is used.
        min_precision: the required precision of each class at IoU 0.5, as a fraction.
        confidence: the probability, per class, that a threshold below it is not certified.
        map: renames the dataset's classes, in addition to the run's `map`.
        size, tile: as for `daod.predict`. The guarantee holds for the values used here.
        precision: the floating-point precision of inference.
    """
    if not 0 < min_precision < 1:
        raise UserError(
            f"--min-precision is {min_precision}. Pass a fraction between 0 and 1, such as 0.9."
        )
    if not 0.5 < confidence < 1:
        raise UserError(
            f"--confidence is {confidence}. Pass a fraction between 0.5 and 1, such as 0.95."
        )
    with console_output(quiet=quiet):
        directory = relocate_run(RunDirectory(run))
        specs, data_root = directory.get_default_data([data], data_root)
        dataset = open_evaluation_dataset(specs, data_root)
        for note in dataset.notes:
            logger.info("In reading %s: %s", dataset.name, note, extra=TO_STDERR)
        dataset = dataset.with_classes(None, directory.read_config().map | dict(map or {}))
        model_digest = compute_model_digest(directory.model_file) if directory.finished else ""
        detector = load(directory.path, device)  # raises for an unfinished run
        set_input_size(detector, size)
        tiler = Tiler(detector, tile)
        check_evaluable(dataset, detector.classes)

        detections = predict_dataset(detector, dataset, precision=precision, tiler=tiler)
        classes = {
            name: calibrate_class(ranking, len(dataset), min_precision, confidence)
            for name, ranking in rank_by_class(dataset, detections, detector.classes).items()
        }
        leakage = check_leakage(directory, dataset, data_root)
        if leakage.has_label_overlap:
            classes = {
                name: replace(result, status="not_held_out", images_needed=None)
                for name, result in classes.items()
            }
        calibration = Calibration(
            classes=classes,
            min_precision=min_precision,
            confidence=confidence,
            data=get_dataset_name(dataset),
            image_count=len(dataset),
            size=detector.config.size,
            tile=tiler.option,
            notes=leakage.notes + _describe_uncertified(classes, detector.classes, len(dataset)),
            file=get_thresholds_file(directory.model_file),
        )
        stored = calibration.to_dict()
        del stored["file"]
        write_thresholds(directory.model_file, model_digest, stored)
        for note in calibration.notes:
            logger.warning("%s", escape_unprintable(note))
        return calibration


def _describe_uncertified(
    results: Mapping[str, ClassCalibration], classes: Sequence[str], image_count: int
) -> list[str]:
    """Return a note on each of `classes` without a certified threshold."""
    notes = []
    for name in classes:
        result = results.get(name)
        if result is None:
            notes.append(f"{name}: not calibrated, because --data does not have this class.")
            continue
        if result.status == "certified":
            continue
        if result.status == "not_held_out":
            cause = "the run trained on these labels. Pass other images with --data"
        elif result.status == "precision_too_low":
            cause = "more images are unlikely to certify one. Lower --min-precision"
        elif result.images_needed:
            cause = f"too few images ({image_count}). About {result.images_needed:,} would do"
        else:
            cause = f"too few images ({image_count}), with no object of this class. Label some"
        notes.append(f"{name}: the threshold is provisional: {cause}.")
    return notes
