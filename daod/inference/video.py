"""Prediction on the frames of a video, and encoding the annotated video, in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import cast

from PIL import Image

from daod.data.video import Frame, read_frames, sample_frames
from daod.detector import Detector
from daod.detector.tiling.tiler import Tiler
from daod.evaluation import Detections
from daod.inference.predictor import LoadedImage, load_image, predict_images
from daod.utils.errors import UserError
from daod.utils.prefetch import map_with_prefetch

_TILE_SAMPLE_COUNT = 6  # frames that decide on one tile size, so that the boxes do not flicker
_PREFETCH_COUNT = 4
_TIME_BASE = Fraction(1, 60_000)  # MPEG-4 allows a denominator of up to 65,535
_BT601_COLORSPACE = 6  # that of the conversion from RGB; players assume another for untagged HD
_ENCODER_OPTIONS = {"libx264": {"crf": "20", "preset": "veryfast"}, "mpeg4": {"b": "8M"}}


def predict_video(
    detector: Detector, path: Path, *, tiler: Tiler, precision: str = "fp32"
) -> Generator[tuple[Frame, Detections, int | None], None, None]:
    """Yield each frame of the video `path` with its detections and its tile size.

    Raises:
        UserError: if no frame can be decoded.
    """
    pending_frames: deque[Frame] = deque()

    def load_frame(frame: Frame) -> tuple[Frame, LoadedImage]:
        return frame, load_image(detector, path, frame.image)

    def iterate_images(frames: Iterator[Frame]) -> Iterator[LoadedImage]:
        for frame, image in map_with_prefetch(load_frame, frames, _PREFETCH_COUNT):
            pending_frames.append(frame)
            yield image

    with closing(read_frames(path)) as frames:
        first_frame = next(frames)
        tile_size = None
        if tiler.may_tile(first_frame.image.size):
            sample = (image for _, image in sample_frames(path, _TILE_SAMPLE_COUNT))
            tile_size = tiler.select_common_tile_size(sample, precision)
        images = iterate_images(itertools.chain([first_frame], frames))
        tiler = tiler.with_option(tile_size or "off")
        for result in predict_images(detector, images, precision=precision, tiler=tiler):
            assert not isinstance(result, UserError)
            yield pending_frames.popleft(), result.detections, result.tile_size


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that appends a frame, at its own time, to a new MP4 file.

    The frames are resized to the first one's size, which is padded to even sides for the encoder.
    """
    import av

    codec = next(name for name in _ENCODER_OPTIONS if name in av.codecs_available)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream: av.VideoStream | None = None
        size, last_pts, last_duration = (0, 0), -1, 1

        def mux_packets(frame: av.VideoFrame | None) -> None:
            assert stream is not None
            for packet in stream.encode(frame):
                if packet.pts == last_pts:  # or the file would end before its last frame
                    packet.duration = last_duration
                container.mux(packet)

        def write_frame(frame: Frame) -> None:
            nonlocal stream, size, last_pts, last_duration
            if stream is None:
                size = frame.image.size
                rate = Fraction(1 / frame.duration).limit_denominator(1001)
                new_stream = container.add_stream(codec, rate or 1, options=_ENCODER_OPTIONS[codec])
                stream = cast(av.VideoStream, new_stream)
                encoder = stream.codec_context
                encoder.width, encoder.height = (side + side % 2 for side in size)
                encoder.pix_fmt, encoder.colorspace = "yuv420p", _BT601_COLORSPACE
                encoder.time_base = _TIME_BASE
                encoder.max_b_frames = 0  # keeps irregular timestamps exact
            padded = Image.new("RGB", (stream.codec_context.width, stream.codec_context.height))
            padded.paste(frame.image.resize(size))
            last_pts = max(round(frame.time / _TIME_BASE), last_pts + 1)
            last_duration = max(round(frame.duration / _TIME_BASE), 1)
            video_frame = av.VideoFrame.from_image(padded)
            video_frame.pts, video_frame.time_base = last_pts, _TIME_BASE
            mux_packets(video_frame)

        yield write_frame
        if stream is not None:
            mux_packets(None)
