"""`daod.select`: the unlabelled images to label next, with pre-annotations."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from daod.api.arguments import to_path_list
from daod.api.predict import DEFAULT_SCORE_THRESHOLD
from daod.data import Dataset, open_dataset, read_image
from daod.data.formats.pre_annotations import CvatWriter, LabelStudioWriter
from daod.data.formats.writers import to_xml_text
from daod.data.formats.yolo_dataset import is_portable_image
from daod.data.intensity import IntensityMapping
from daod.data.path_names import normalize_file_name
from daod.detector import Detector
from daod.detector.tiling.tiler import Tiler
from daod.inference.predictor import get_intensity, set_input_size
from daod.inference.readable import predict_readable
from daod.inference.selection import ImageSummary, RankedImage, rank_images
from daod.pipelines.labelled_target import SOURCES_FILENAME
from daod.pipelines.leakage import open_labelled_targets
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.utils.errors import UserError
from daod.utils.file_io import OUTPUT_ERROR_HINT, report_write_errors, write_text
from daod.utils.progress import console_output
from daod.utils.settings import PathLike
from daod.utils.text import escape_unprintable

_WRITERS = {"label-studio": LabelStudioWriter, "cvat": CvatWriter}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The result of `select`. The lists are in the order of rank."""

    images: list[str]  # the paths in the data
    copies: list[str]  # the paths relative to the output directory
    uncertainties: list[float]
    candidate_count: int
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `daod select --json` prints."""
        return asdict(self)


def select(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    count: int = 20,
    exclude: PathLike | Sequence[PathLike] = (),
    score_threshold: float | None = None,
    size: int | None = None,
    tile: str | int = "auto",
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    precision: str = "fp32",
    quiet: bool = False,
) -> Selection:
    """Select `count` images to label, and write them with their detections as pre-annotations.

    Args:
        data: the candidates, as for `--tgt`: the training split, whose labels are not read.
        out: a new or empty directory.
        exclude: datasets that are already labelled, in addition to the run's `tgt_labelled`.
            Similar images get a lower rank.
        score_threshold: of the pre-annotations; by default that of `daod.predict`.
        size, tile: as for `daod.predict`.
    """
    if not isinstance(count, int) or count < 1:
        raise UserError(f"--count is {count!r}. Pass a positive integer.")
    if score_threshold is not None and not 0 <= score_threshold <= 1:
        raise UserError(f"--score-threshold is {score_threshold}. Pass a score from 0 to 1.")
    root = Path(data_root) if data_root else None
    dataset = open_dataset(os.fspath(data), role="train", data_root=root, labels=False)
    labelled_datasets = [
        open_dataset(os.fspath(spec), role="all", data_root=root, labels=False)
        for spec in to_path_list(exclude)
    ]
    _check_output_directory(Path(out), dataset)
    detector = load(run, device)
    set_input_size(detector, size)
    tiler = Tiler(detector, tile)

    with console_output(quiet=quiet):
        notes: list[str] = []
        candidates = _summarize_images(detector, dataset, tiler, precision, notes)
        if not candidates:
            raise UserError(f"No image of {dataset.name} could be read. {notes[0]}")
        labelled_datasets += open_labelled_targets(relocate_run(RunDirectory(run)), root, notes)
        labelled: list[ImageSummary] = []
        for labelled_dataset in labelled_datasets:
            labelled += _summarize_images(
                detector, labelled_dataset, tiler, precision, notes
            ).values()
        paths, summaries = list(candidates), list(candidates.values())
        ranked = rank_images(summaries, len(detector.classes), count, labelled)
        if not ranked:
            raise UserError(
                f"Every image of {dataset.name} is in --exclude or in the run's --tgt-labelled. "
                "Pass other images."
            )

        selected_paths = [paths[image.image_index] for image in ranked]
        names = _choose_copy_names(selected_paths)
        selection = Selection(
            images=list(map(str, selected_paths)),
            copies=[f"images/{name}" for name in names],
            uncertainties=[round(image.uncertainty, 3) for image in ranked],
            candidate_count=len(candidates),
            notes=notes + _describe_ranking(ranked, count),
        )
        thresholds = detector.get_class_thresholds(score_threshold, DEFAULT_SCORE_THRESHOLD)
        sources = dict(zip(names, selected_paths, strict=True))
        with _create_outputs(Path(out)):
            _copy_images(sources, Path(out), get_intensity(detector, dataset))
            for directory_name, writer_type in _WRITERS.items():
                with writer_type(Path(out, directory_name), detector.classes) as writer:
                    for name, path in sources.items():
                        _, image_size, detections = candidates[path]
                        kept = detections.filter_by_score(thresholds)
                        writer.add_image(name, path, *image_size, *kept)
            source_paths = dict(zip(selection.copies, selection.images, strict=True))
            manifest = json.dumps(source_paths, indent=2) + "\n"
            write_text(Path(out, SOURCES_FILENAME), manifest, OUTPUT_ERROR_HINT)
        for note in selection.notes:
            logger.warning("%s", escape_unprintable(note))
        return selection


def _summarize_images(
    detector: Detector, dataset: Dataset, tiler: Tiler, precision: str, notes: list[str]
) -> dict[Path, ImageSummary]:
    """Return the summary of each readable image, and append a note on the others."""
    errors: list[UserError] = []
    summaries = {
        result.path: ImageSummary.from_image(result.image, result.detections)
        for result in predict_readable(detector, dataset, errors, precision=precision, tiler=tiler)
    }
    if errors:
        notes.append(f"Skipped {len(errors):,} images that cannot be decoded. {errors[0]}")
    return summaries


def _describe_ranking(ranked: Sequence[RankedImage], count: int) -> list[str]:
    notes = []
    if len(ranked) < count:
        notes.append(f"--count is {count}, but there are only {len(ranked)} distinct new images.")
    if duplicate_count := sum(image.is_near_duplicate for image in ranked):
        notes.append(f"The last {duplicate_count} images are near-duplicates: no others remain.")
    return notes


def _choose_copy_names(paths: Sequence[Path]) -> list[PurePosixPath]:
    """Return each image's file name, with .png if it is converted, and a number if it repeats."""
    names: list[PurePosixPath] = []
    used_keys = set()
    for path in paths:
        stem = original_stem = to_xml_text(path.stem)
        while normalize_file_name(stem) in used_keys:  # CVAT matches frames by stem
            stem = f"{original_stem}-{len(names) + 1}" if stem == original_stem else f"{stem}_"
        used_keys.add(normalize_file_name(stem))
        names.append(PurePosixPath(stem + (path.suffix if is_portable_image(path) else ".png")))
    return names


def _copy_images(
    sources: Mapping[PurePosixPath, Path], out: Path, intensity: tuple[IntensityMapping, ...]
) -> None:
    """Copy each source to `out`/images, as an 8-bit PNG if a browser cannot display it."""
    for name, path in sources.items():
        if is_portable_image(path):
            shutil.copyfile(path, out / "images" / name)
        else:
            read_image(path, intensity=intensity).save(out / "images" / name)


def _check_output_directory(out: Path, dataset: Dataset) -> None:
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out {out} exists and is not an empty directory. Choose another --out.")
    image_root = Path(os.path.commonpath([Path(path).parent for path in dataset.paths]))
    if Path(dataset.spec).is_dir() and out.resolve().is_relative_to(image_root.resolve()):
        raise UserError(
            f"--out {out} is inside {image_root}, so the copies would become part of the data. "
            "Choose another --out."
        )


@contextmanager
def _create_outputs(out: Path) -> Iterator[None]:
    """Create the subdirectories of `out`, which must be new, and delete them if the block fails."""
    created = []
    try:
        with report_write_errors(out, OUTPUT_ERROR_HINT):
            for name in ("images", *_WRITERS):
                (out / name).mkdir(parents=True)
                created.append(out / name)
            yield
    except BaseException:
        for directory in created:
            shutil.rmtree(directory, ignore_errors=True)
        raise
