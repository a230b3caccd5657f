"""The append-only log of per-image results, from which an interrupted prediction resumes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec


class Entry(msgspec.Struct, omit_defaults=True):
    """The result for one image file, or a record of a finished video.

    Attributes:
        file_stamp: from `get_file_stamp`.
        starts_batch: whether the image was the first of its batch.
        error: why the file cannot be read, as a JSON string, since paths need not be UTF-8.
        size: (width, height) of the upright image.
        boxes, scores, labels: [D, 4], [D] and [D], as in `Detections`.
        tile_size: if the image or the video was tiled.
        frame_count: of a video, whose detections are in a file of their own.
    """

    file_stamp: tuple[int, int]
    starts_batch: bool = False
    error: str = ""
    size: tuple[int, int] = (0, 0)
    boxes: list[list[float]] = []
    scores: list[float] = []
    labels: list[int] = []
    tile_size: int | None = None
    frame_count: int = 0

    @classmethod
    def from_error(cls, path: Path, error: Exception) -> "Entry":
        return cls(get_file_stamp(path), error=json.dumps(str(error)))

    def get_error_message(self) -> str:
        return json.loads(self.error)


def get_file_stamp(path: Path) -> tuple[int, int]:
    """Return the size and modification time of `path`, or zeros if it has none."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Journal:
    """One line of JSON for each input file, in the order of the inputs."""

    file: Path

    def append(self, entry: Entry) -> None:
        with self.file.open("ab") as stream:
            stream.write(msgspec.json.encode(entry) + b"\n")

    def read_entries(self) -> Iterator[Entry]:
        """Yield the entries up to the first one that is truncated or corrupt."""
        return (entry for entry, _ in self._read_with_lengths())

    def rewind(self, paths: Sequence[Path]) -> int:
        """Truncate the journal to the entries that a resumed prediction can keep.

        It resumes before the first file that has changed, and at the start of a batch: rounding
        depends on the batch size, so the batches must be those of an uninterrupted run.

        Returns:
            The index in `paths` at which to resume.
        """
        resume_index = resume_offset = offset = 0
        for index, (entry, length) in enumerate(self._read_with_lengths()):
            if index >= len(paths) or entry.file_stamp != get_file_stamp(paths[index]):
                break
            if entry.starts_batch:
                resume_index, resume_offset = index, offset
            offset += length
            if entry.frame_count:  # a video shares no batch with the next input
                resume_index, resume_offset = index + 1, offset
        with suppress(FileNotFoundError):
            os.truncate(self.file, resume_offset)
        return resume_index

    def _read_with_lengths(self) -> Iterator[tuple[Entry, int]]:
        with suppress(FileNotFoundError, msgspec.DecodeError), self.file.open("rb") as lines:
            for line in lines:
                yield msgspec.json.decode(line, type=Entry), len(line)
