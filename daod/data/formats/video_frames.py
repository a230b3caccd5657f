"""Videos as unlabelled images: evenly spaced frames, extracted once into the cache directory."""

import hashlib
import tempfile
from functools import partial
from pathlib import Path

from daod.data.cache import get_cache_directory
from daod.data.files import list_directory
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation, group_paths_by_split
from daod.data.video import VIDEO_SUFFIXES, sample_frames
from daod.utils.errors import UserError
from daod.utils.file_io import report_write_errors

DEFAULT_FRAME_COUNT = 300

_CACHE_NAME = "video-frames-1"
_CACHE_ERROR_HINT = "Set DAOD_CACHE to a writable directory with free space."
_MAX_STEM_LENGTH = 50  # in characters, which keeps a frame's file name within 255 bytes


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    if not (videos := source.list_label_files(*VIDEO_SUFFIXES)):
        return None

    def read_split(videos: list[str], builder: DatasetBuilder) -> None:
        videos = sorted(videos)  # a directory's order depends on the file system
        total_count = _parse_frame_count(source.options.get("frames", str(DEFAULT_FRAME_COUNT)))
        for index, video in enumerate(videos):
            count = max((total_count + index) // len(videos), 1)
            try:
                files = extract_frames(Path(video), count, index)
            except UserError as error:
                if "bad" not in source.options:
                    raise
                builder.add_note("unreadable videos, skipped", str(error))
                continue
            name = Path(video).relative_to(source.root).as_posix()
            for file in files:
                number = file.stem.rpartition("_")[2]
                builder.add_image(str(file), video, image_id=f"{name}/{number}")

    groups = group_paths_by_split(videos, source.root) if source.path.is_dir() else None
    readers = {name: partial(read_split, x) for name, x in (groups or {UNSPLIT: videos}).items()}
    return DatasetLayout(readers, options=("frames",))


def extract_frames(video: Path, count: int, index: int) -> list[Path]:
    """Return the JPEG files of at most `count` evenly spaced frames of `video`.

    A dataset is sorted by path, so their directory's name starts with the video's `index`.
    """
    try:
        status = video.stat()
    except OSError as error:
        raise UserError(f"{video}: cannot read the video ({error.strerror})") from error
    key = ascii((str(video), status.st_size, status.st_mtime_ns, status.st_ctime_ns, count))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    directory = get_cache_directory() / _CACHE_NAME / f"{index:08d}-{digest}"
    if not list_directory(directory):
        with report_write_errors(directory, _CACHE_ERROR_HINT):
            directory.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                (staged := Path(temporary_directory, "frames")).mkdir()
                for number, image in sample_frames(video, count):
                    name = f"{video.stem[:_MAX_STEM_LENGTH].lstrip('.')}_{number:08d}.jpg"
                    image.save(staged / name, quality=95)
                try:
                    staged.rename(directory)
                except OSError:
                    if not list_directory(directory):  # or else another process was faster
                        raise
    return [directory / name for name in list_directory(directory)]


def _parse_frame_count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise UserError(f",frames={text} is not a positive integer. Pass the number of frames")
    return int(text)
