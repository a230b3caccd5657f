"""The detection pass of a prediction, which fills the journal and the staged visualizations."""

import logging
import zlib
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
from PIL import Image

from daod.data.drawing import draw_boxes
from daod.data.formats.yolo_dataset import is_portable_image
from daod.data.path_names import normalize_file_name
from daod.data.video import Frame, count_frames, is_video
from daod.detector import Detector
from daod.detector.tiling.tiler import Tiler
from daod.evaluation import Detections
from daod.inference.output.directory import OutputDirectory
from daod.inference.output.inputs import Inputs
from daod.inference.output.journal import Entry, get_file_stamp
from daod.inference.predictor import ImagePrediction, compute_queue_weight, predict_files
from daod.inference.video import open_video_writer, predict_video
from daod.utils.errors import UserError
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch
from daod.utils.progress import track_progress

logger = logging.getLogger(__name__)


def compute_model_checksum(detector: Detector) -> int:
    """Return a CRC-32 of the weights, classes and config of `detector`."""
    checksum = zlib.crc32(ascii((detector.classes, msgspec.to_builtins(detector.config))).encode())
    for tensor in detector.state_dict().values():
        checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
    return checksum


def get_converted_file(output: OutputDirectory, index: int) -> Path:
    """Return the path of the 8-bit PNG copy of input `index`, which few inputs have."""
    return output.converted_images / f"{index}.png"


def get_frame_file(output: OutputDirectory, index: int, frame_number: int) -> Path:
    """Return the path of the JPEG copy of a frame of the video that is input `index`."""
    return output.converted_images / f"{index}_{frame_number}.jpg"


def get_video_detections_file(output: OutputDirectory, name: PurePosixPath) -> Path:
    return output.video_detections / f"{name}.jsonl"


class FrameRecord(msgspec.Struct):
    """One line of a video's detections file. docs/predict.md describes the fields."""

    frame: int
    time: float
    width: int
    height: int
    boxes: list[list[float]]
    scores: list[float]
    labels: list[int]
    names: list[str]


@dataclass(frozen=True, kw_only=True)
class DetectionPass:
    """Runs `detector` on the inputs that the journal of `output` does not have yet.

    Attributes:
        class_thresholds: the minimum score of each class.
        visualize: save each image and video with its boxes.
        convert_images: save a copy of each frame, and of each image that labelling tools cannot
            display.
    """

    detector: Detector
    tiler: Tiler
    inputs: Inputs
    output: OutputDirectory
    class_thresholds: Sequence[float]
    visualize: bool
    convert_images: bool
    precision: str

    def fill_journal(self) -> None:
        paths, image_count = self.inputs.paths, self.inputs.image_count
        start = self.output.journal.rewind(paths)
        names = _choose_visualization_names(self.inputs.names)
        visualization_files = [self.output.visualizations / name for name in names]

        def process_image(item: tuple[int, ImagePrediction | UserError]) -> Entry:
            index, result = item
            return self._process_image(index, result, visualization_files[index])

        def get_weight(item: tuple[int, ImagePrediction | UserError]) -> float:
            _, result = item
            size = (0, 0) if isinstance(result, UserError) else result.image.size
            return compute_queue_weight(size, THREAD_COUNT)

        if start < image_count:
            results = predict_files(
                self.detector, paths[start:image_count], precision=self.precision, tiler=self.tiler
            )
            items = enumerate(results, start)
            with (
                closing(
                    map_with_prefetch(process_image, items, THREAD_COUNT, get_weight)
                ) as entries,
                track_progress("image", image_count, done=start) as report_progress,
            ):
                for done_count, entry in enumerate(entries, start + 1):
                    self._append_entry(entry)
                    report_progress(done_count, "")
        for index in range(max(start, image_count), len(paths)):
            self._append_entry(self._process_video(index, visualization_files[index]))

    def _append_entry(self, entry: Entry) -> None:
        if entry.error:
            logger.warning("Skipped: %s", entry.get_error_message())
        self.output.journal.append(entry)

    def _process_image(
        self, index: int, result: ImagePrediction | UserError, visualization_file: Path
    ) -> Entry:
        path = self.inputs.paths[index]
        if isinstance(result, UserError):
            visualization_file.unlink(missing_ok=True)  # it was readable before an interruption
            return Entry.from_error(path, result)
        detections = result.detections.filter_by_score(self.class_thresholds)
        if self.visualize:
            visualization_file.parent.mkdir(parents=True, exist_ok=True)
            visualization = self._draw_detections(result.image, detections, result.tile_size)
            visualization.save(visualization_file, "JPEG", quality=90)
        if self.convert_images and not is_portable_image(path):
            self.output.converted_images.mkdir(exist_ok=True)
            result.image.save(get_converted_file(self.output, index), compress_level=1)
        return Entry(
            get_file_stamp(path),
            result.starts_batch,
            size=result.image.size,
            boxes=detections.boxes.tolist(),
            scores=detections.scores.tolist(),
            labels=detections.labels.tolist(),
            tile_size=result.tile_size,
        )

    def _process_video(self, index: int, visualization_file: Path) -> Entry:
        path = self.inputs.paths[index]
        detections_file = get_video_detections_file(self.output, self.inputs.names[index])
        file_stamp = get_file_stamp(path)
        try:
            expected_count = count_frames(path)
        except UserError as error:
            for file in (visualization_file, detections_file):  # of an interrupted attempt
                file.unlink(missing_ok=True)
            return Entry.from_error(path, error)
        detections_file.parent.mkdir(parents=True, exist_ok=True)
        results = predict_video(self.detector, path, tiler=self.tiler, precision=self.precision)
        with (
            closing(results),
            detections_file.open("wb") as lines,
            open_video_writer(visualization_file) if self.visualize else nullcontext() as write,
            track_progress("frame", expected_count) as report_progress,
        ):
            for frame, detections, tile_size in results:
                detections = detections.filter_by_score(self.class_thresholds)
                lines.write(msgspec.json.encode(self._build_record(frame, detections)) + b"\n")
                if write:
                    image = self._draw_detections(frame.image, detections, tile_size)
                    write(frame._replace(image=image))
                if self.convert_images:
                    self.output.converted_images.mkdir(exist_ok=True)
                    frame.image.save(get_frame_file(self.output, index, frame.number), quality=95)
                if frame.number < expected_count:
                    report_progress(frame.number + 1, "")
        return Entry(file_stamp, True, tile_size=tile_size, frame_count=frame.number + 1)

    def _build_record(self, frame: Frame, detections: Detections) -> FrameRecord:
        boxes, scores, labels = (values.tolist() for values in detections)
        names = [self.detector.classes[label] for label in labels]
        time = round(frame.time, 6)
        return FrameRecord(frame.number, time, *frame.image.size, boxes, scores, labels, names)

    def _draw_detections(
        self, image: Image.Image, detections: Detections, tile_size: int | None
    ) -> Image.Image:
        pairs = zip(detections.labels, detections.scores, strict=True)
        captions = [f"{self.detector.classes[label]} {score:.2f}" for label, score in pairs]
        return draw_boxes(image, detections.boxes, captions, detections.labels, tile_size)


def _choose_visualization_names(names: Sequence[PurePosixPath]) -> list[str]:
    """Return distinct .jpg or .mp4 names: `a.jpg` for `a.jpg`, but `a.png.jpg` for `a.png`."""
    visualization_names, used_keys = [], set()
    for name in names:
        suffix = ".mp4" if is_video(str(name)) else ".jpg"
        visualization_name = str(name) if name.suffix == suffix else f"{name}{suffix}"
        while normalize_file_name(visualization_name) in used_keys:
            visualization_name += suffix
        used_keys.add(normalize_file_name(visualization_name))
        visualization_names.append(visualization_name)
    return visualization_names
