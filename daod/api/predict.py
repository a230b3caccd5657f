"""`daod.predict`: inference on images and videos, with label files and visualizations as output."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
import torch

from daod.api.arguments import to_path_list
from daod.data.formats.writers import WRITERS, CocoWriter, Writer
from daod.data.formats.yolo_dataset import YoloDatasetWriter, check_existing_files
from daod.data.intensity import override_bands
from daod.data.intensity_estimation import describe_bands, parse_bands
from daod.detector.limits import set_max_detections
from daod.detector.tiling.tiler import Tiler, describe_tile_sizes
from daod.inference.output.detection import (
    DetectionPass,
    FrameRecord,
    compute_model_checksum,
    get_converted_file,
    get_frame_file,
    get_video_detections_file,
)
from daod.inference.output.directory import OutputDirectory
from daod.inference.output.inputs import Inputs, describe_skipped, find_inputs
from daod.inference.output.journal import get_file_stamp
from daod.inference.predictor import set_input_size
from daod.pipelines.run_directory import load
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.progress import TO_STDERR, console_output
from daod.utils.settings import PathLike
from daod.utils.text import escape_unprintable

DEFAULT_SCORE_THRESHOLD = 0.5

logger = logging.getLogger(__name__)


@dataclass
class PredictionSummary:
    images: int = 0
    boxes: int = 0
    skipped: list[str] = field(default_factory=list)  # the path and the reason, for each file
    frames: int = 0  # of all videos


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    format: str = "coco",
    threshold: float | None = None,
    size: int | None = None,
    tile: str | int = "auto",
    max_detections: int | None = None,
    bands: str | Sequence[int] | None = None,
    pictures: bool = True,
    resume: bool = False,
    device: str | torch.device = "auto",
    precision: str = "fp32",
    quiet: bool = False,
) -> PredictionSummary:
    """Detect objects in images, videos and directories, and write them to the directory `out`.

    The results appear in `out` only when all of them are complete.

    Args:
        format: of the labels: "coco", "yolo" or "voc".
        threshold: the score threshold; by default each class's calibrated one, or else 0.5.
        size: the shorter side to which an image or a tile is resized; by default the model's.
        tile: "auto" tiles an image if shrinking it would lose its objects, and "off" never does.
            An integer is the side of a tile, in pixels of the image.
        max_detections: the maximum per image; by default it is raised for dense images.
        bands: one to three bands to read, counted from 1; by default the model's.
        pictures: also write each image and video with its boxes drawn, under `out`/pictures.
        resume: continue an interrupted prediction in `out`, or start one if there is none.
            An interrupted video starts again from its first frame.

    Returns:
        The counts and the skipped files, including those before an interruption.
    """
    if format not in WRITERS:
        raise build_unknown_name_error("format", format, WRITERS)
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold is {threshold}. Pass a score from 0 to 1.")
    inputs = find_inputs(to_path_list(images))
    detector = load(run, device)
    detector.intensity = override_bands(detector.intensity, parse_bands(bands))
    checksum = compute_model_checksum(detector)
    set_input_size(detector, size)
    tiler = Tiler(detector, tile)
    thresholds = list(map(float, detector.get_class_thresholds(threshold, DEFAULT_SCORE_THRESHOLD)))
    is_calibrated = threshold is None and bool(detector.calibrated_thresholds)
    named_thresholds = dict(zip(detector.classes, thresholds, strict=True))
    settings = {
        "model": checksum,
        "list of images": _compute_digest(map(str, inputs.names)),
        "--format": format,
        "--threshold": named_thresholds if is_calibrated else thresholds[0],
        "--size": size,
        "--tile": None if tiler.option == "auto" else tiler.option,
        "--max-detections": max_detections,
        "--bands or intensity mapping": _compute_digest(detector.intensity),
        "--pictures": bool(pictures),
        "--precision": precision,
    }
    set_max_detections(detector, max_detections)
    image_paths = inputs.paths[: inputs.image_count]
    for line in describe_skipped(inputs.skipped) + describe_bands(image_paths, detector.intensity):
        logger.warning("%s", line)

    output = OutputDirectory(Path(out))
    file_stamps = _compute_digest(map(get_file_stamp, inputs.paths))
    with console_output(quiet=quiet), output.lock():
        output.prepare(settings, resume=resume)
        if not output.is_committed():
            if format == "yolo":
                check_existing_files(output.path, detector.classes, inputs.paths, inputs.names)
            output.start_pending()
            if is_calibrated:
                pairs = (f"{name} {value:.3f}" for name, value in named_thresholds.items())
                logger.info("Calibrated score thresholds: %s", ", ".join(pairs), extra=TO_STDERR)
            DetectionPass(
                detector=detector,
                tiler=tiler,
                inputs=inputs,
                output=output,
                class_thresholds=thresholds,
                visualize=pictures,
                convert_images=format == "yolo",
                precision=precision,
            ).fill_journal()
            tile_sizes = (entry.tile_size for entry in output.journal.read_entries())
            for line in describe_tile_sizes(tile_sizes):
                logger.info("Large inputs: %s", line, extra=TO_STDERR)
            info: dict[str, object] = {"score_threshold": min(thresholds)}
            if is_calibrated:
                info["class_score_thresholds"] = named_thresholds
            if max_detections:
                info["max_detections"] = max_detections
            writer = _build_writer(format, detector.classes, inputs, output, info)
            summary = _write_labels(writer, inputs, output)
            output.commit({"outcome": asdict(summary), "file_stamps": file_stamps})
        stored = output.publish()
    if stored["file_stamps"] != file_stamps:
        raise UserError(
            f"--out {out} contains a finished prediction, but its images have changed in size or "
            "modification time. Choose another --out."
        )
    return PredictionSummary(**stored["outcome"])


def _compute_digest(values: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(values)).encode()).hexdigest()


def _build_writer(
    format: str,
    classes: Sequence[str],
    inputs: Inputs,
    output: OutputDirectory,
    coco_info: dict[str, object],
) -> Writer:
    if format == "coco":
        return CocoWriter(output.results, classes, coco_info)
    if format == "yolo":
        with_images = not (output.path / "images").exists()
        image_count = inputs.image_count
        first_frames = [name / _format_frame_name(0) for name in inputs.names[image_count:]]
        names = inputs.names[:image_count] + first_frames
        return YoloDatasetWriter(output.results, classes, names=names, with_images=with_images)
    return WRITERS[format](output.results, classes)


def _format_frame_name(frame_number: int) -> str:
    return f"{frame_number:06d}.jpg"


def _write_frame_labels(writer: Writer, inputs: Inputs, output: OutputDirectory, index: int) -> int:
    """Write each frame of the video that is input `index` as an image, and return the box count."""
    box_count, decoder = 0, msgspec.json.Decoder(FrameRecord)
    with get_video_detections_file(output, inputs.names[index]).open("rb") as lines:
        for record in map(decoder.decode, lines):
            name, source = (
                _format_frame_name(record.frame),
                get_frame_file(output, index, record.frame),
            )
            writer.add_image(
                inputs.names[index] / name,
                source if source.exists() else inputs.paths[index] / name,
                record.width,
                record.height,
                record.boxes,
                record.scores,
                record.labels,
            )
            box_count += len(record.scores)
    return box_count


def _write_labels(writer: Writer, inputs: Inputs, output: OutputDirectory) -> PredictionSummary:
    """Write the journal's entries through `writer`, and count them."""
    summary = PredictionSummary()
    entries = output.journal.read_entries()
    with writer:
        for index, (name, entry) in enumerate(zip(inputs.names, entries, strict=True)):
            if entry.error:
                summary.skipped.append(entry.get_error_message())
                continue
            if entry.frame_count:
                summary.boxes += _write_frame_labels(writer, inputs, output, index)
                summary.frames += entry.frame_count
                continue
            converted_file = get_converted_file(output, index)
            source = converted_file if converted_file.exists() else inputs.paths[index]
            writer.add_image(name, source, *entry.size, entry.boxes, entry.scores, entry.labels)
            summary.images += 1
            summary.boxes += len(entry.scores)
    if not (summary.images or summary.frames):
        output.discard()
        raise UserError(f"No image could be read. {summary.skipped[0]}")
    summary.skipped += [
        escape_unprintable(f"{path}: {reason}.")
        for reason, paths in inputs.skipped.items()
        for path in paths
    ]
    return summary
