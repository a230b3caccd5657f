"""Decoding video files with PyAV.

FFmpeg gets an open file and may use no protocol, and only the demuxers of self-contained formats.
So a playlist, whatever its name, cannot make it read another file or a URL.
"""

import logging
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from PIL import Image

from daod.data.files import get_suffix
from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".webm", ".wmv"}
)
MAX_FRAME_PIXELS = 8192 * 8192

_OPEN_OPTIONS = {
    "format_whitelist": "asf,avi,flv,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_FRAME_PIXELS),
}
_DEFAULT_FRAME_RATE = 25
_MAX_MISSING_FRAMES = 3  # at the end, for a video not to be reported as truncated
_TRANSPOSES = {  # by the signs of the display matrix's (a, b, c, d)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}

logger = logging.getLogger(__name__)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # in seconds from the first frame
    duration: float  # in seconds
    image: Image.Image  # RGB, upright


def is_video(path: str) -> bool:
    return get_suffix(path) in VIDEO_SUFFIXES


def read_frames(path: Path) -> Generator[Frame, None, None]:
    """Yield every decodable frame, and warn at the end if the file is corrupt or truncated.

    Raises:
        UserError: if no frame can be decoded.
    """
    with _open_video(path) as stream:
        interval = 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE)
        decoder, start_time, end_time, time = _Decoder(stream), 0.0, 0.0, 0.0
        for number, frame in enumerate(decoder.decode_all()):
            if number == 0:
                start_time = frame.time or 0.0
            elif frame.time is None or frame.time - start_time <= time:  # as after a splice
                time = end_time
            else:
                time = frame.time - start_time
            duration = float((frame.duration or 0) * (frame.time_base or 0)) or interval
            end_time = time + duration
            yield Frame(number, time, duration, decoder.convert_frame(frame))
        if not end_time:
            raise _build_read_error(path, "it has no decodable frame")
        is_truncated = _get_declared_duration(stream) > end_time + _MAX_MISSING_FRAMES * interval
        if is_truncated or decoder.has_errors:
            message = (
                f"{path} is truncated or corrupt. Only its {number + 1:,} decodable frames, up to "
                f"{end_time:.2f} s, are used."
            )
            logger.warning("%s", escape_unprintable(message))


def count_frames(path: Path) -> int:
    """Return the number of frames in the file, including any that cannot be decoded.

    Raises:
        UserError: if no frame can be decoded.
    """
    with closing(read_frames(path)) as frames:
        next(frames)
    with _open_video(path) as stream:
        return sum(1 for _ in _Decoder(stream).read_packets())


def sample_frames(path: Path, count: int) -> Generator[tuple[int, Image.Image], None, None]:
    """Yield the number and the image of at most `count` evenly spaced frames.

    If the video has at least `count` keyframes, only keyframes are decoded.

    Raises:
        UserError: if no frame can be decoded.
    """
    with _open_video(path) as stream:
        is_keyframe = np.fromiter((x.is_keyframe for x in _Decoder(stream).read_packets()), bool)
    has_keyframes = np.count_nonzero(is_keyframe) >= count
    numbers = np.flatnonzero(is_keyframe | (not has_keyframes))
    count = min(count, len(numbers))
    selected = set(numbers[(2 * np.arange(count) + 1) * len(numbers) // (2 * count)].tolist())
    is_empty = True
    with _open_video(path) as stream:
        decoder = _Decoder(stream)
        frames = decoder.decode_keyframes(selected) if has_keyframes else None
        for number, frame in frames or enumerate(decoder.decode_all()):
            if number in selected:
                is_empty = False
                yield number, decoder.convert_frame(frame)
    if is_empty:
        raise _build_read_error(path, "it has no decodable frame")


class _Decoder:
    """Decodes a stream, and skips its corrupt packets."""

    def __init__(self, stream: "av.VideoStream") -> None:
        self.stream = stream
        self.has_errors = False
        self._matrix_signs: tuple[int, ...] | None = None

    def read_packets(self) -> Iterator["av.Packet"]:
        import av

        try:
            for packet in _get_container(self.stream).demux(self.stream):
                if packet.size:
                    self.has_errors |= packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self.has_errors = True

    def decode_all(self) -> Iterator["av.VideoFrame"]:
        for packet in self.read_packets():
            yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def decode_keyframes(self, numbers: set[int]) -> Iterator[tuple[int, "av.VideoFrame"]]:
        for number, packet in enumerate(self.read_packets()):
            if number in numbers:
                frames = self._decode_packet(packet) + self._decode_packet(None)
                self.stream.codec_context.flush_buffers()
                yield from ((number, frame) for frame in frames[:1])

    def convert_frame(self, frame: "av.VideoFrame") -> Image.Image:
        """Return `frame` as RGB, with the display matrix of the first converted frame applied."""
        if self._matrix_signs is None:
            self._matrix_signs = ()
            if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
                values = np.array(struct.unpack("9i", bytes(matrix)))[[0, 1, 3, 4]]
                self._matrix_signs = tuple(np.sign(np.round(values / 2**16)).astype(int).tolist())
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
        transpose = _TRANSPOSES.get(self._matrix_signs)  # type: ignore[arg-type]
        return image if transpose is None else image.transpose(transpose)

    def _decode_packet(self, packet: "av.Packet | None") -> list["av.VideoFrame"]:
        import av

        try:
            frames = self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self.has_errors = True
            return []
        for frame in frames:  # those that a flush returns have none
            frame.time_base = self.stream.time_base
        return frames


@contextmanager
def _open_video(path: Path) -> Iterator["av.VideoStream"]:
    """Yield the main video stream of `path`. Errors inside the block become a `UserError`."""
    import av

    if not path.is_file():  # opening a named pipe would block
        raise _build_read_error(path, "it is not a regular file")
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options=_OPEN_OPTIONS) as container,
        ):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise _build_read_error(path, "it has no video stream in a supported codec")
            if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
                raise _build_read_error(path, f"its frames exceed {MAX_FRAME_PIXELS:,} pixels")
            yield stream
    except av.FFmpegError as error:
        cause = "it is empty, corrupt, a playlist or of an unknown type"
        raise _build_read_error(path, cause) from error
    except OSError as error:
        raise _build_read_error(path, error.strerror or str(error)) from error


def _get_container(stream: "av.VideoStream") -> "av.container.InputContainer":
    return cast("av.container.InputContainer", stream.container)


def _get_declared_duration(stream: "av.VideoStream") -> float:
    """Return the duration of `stream` in seconds according to the file's header, or 0."""
    container = _get_container(stream)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _build_read_error(path: Path, cause: str) -> UserError:
    message = f"{path}: cannot read the video ({cause}). Replace or remove it."
    return UserError(escape_unprintable(message))
