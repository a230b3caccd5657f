"""Directory traversal and size-limited file reading.

Paths are strings, because `Path` objects are too slow for a million files.
"""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable

MAX_LABEL_BYTES = 32 << 20  # a per-image label file
MAX_INDEX_BYTES = 8 << 30  # a per-split label file

MODEL_LABELLED_NOTICE = "Model-labelled by daod"  # written into predicted label files
PREDICTION_OUTPUT_NAMES = (
    "annotations.json",
    "data.yaml",
    "labels",
    "pictures",
    "video_detections",
)  # the output names
PREDICTION_SUMMARY_FILE = ".predict/summary.json"  # written before any result is published
IMAGES_MARKER = ".predict"  # in an `images` directory that `daod predict` created

BOM = b"\xef\xbb\xbf"
_SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}


def is_hidden_or_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file or operating system metadata."""
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def walk_directory(
    directory: str | Path, *, strict: bool = True, _ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield the files under `directory` recursively, in sorted order.

    Symbolic links are followed, except in a cycle. Hidden files, subdirectories that contain only
    `daod predict` output, and its visualizations are skipped.

    Args:
        strict: whether an unreadable directory raises `UserError` instead of being skipped.
    """
    if (
        not (strict or path_exists(directory))
        or (real_path := os.path.realpath(directory)) in _ancestors
    ):
        return
    try:
        with os.scandir(directory) as scan:
            entries = sorted(scan, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    except OSError as error:
        if not strict:
            return
        raise UserError(
            escape_unprintable(f"{directory}: cannot list the directory ({error.strerror}).")
        ) from error
    for entry in entries:
        if is_hidden_or_system_file(entry.name):
            continue
        # Unlike `DirEntry.is_dir`, `isdir` does not raise on a self-referential link.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            yield entry.path
            continue
        is_visualization = entry.name == "pictures" and has_prediction_output(directory)
        if not (is_visualization or is_prediction_directory(entry.path)):
            yield from walk_directory(
                entry.path, strict=strict, _ancestors=_ancestors | {real_path}
            )


def has_prediction_output(directory: str | Path) -> bool:
    """Return whether `daod predict` has published results in `directory`."""
    return path_exists(f"{directory}/{PREDICTION_SUMMARY_FILE}") or _has_unmarked_output(directory)


def is_prediction_directory(directory: str | Path) -> bool:
    """Return whether `directory` contains the output of `daod predict` and nothing else."""
    output_names = {*PREDICTION_OUTPUT_NAMES, "INCOMPLETE.txt"}
    if path_exists(f"{directory}/images/{IMAGES_MARKER}"):
        output_names |= {"classes.txt", "images"}
    with suppress(OSError), os.scandir(directory) as entries:
        if all(
            entry.name in output_names or is_hidden_or_system_file(entry.name) for entry in entries
        ):
            return has_prediction_output(directory)
    return False


def _has_unmarked_output(directory: str | Path) -> bool:
    """Recognize the output of daod 0.1.0, which has no marker file, by its label file's notice."""
    first_label_file = islice(walk_directory(f"{directory}/labels", strict=False), 1)
    files = chain([f"{directory}/annotations.json", f"{directory}/data.yaml"], first_label_file)
    return any(MODEL_LABELLED_NOTICE.encode() in read_file_header(file, 1024) for file in files)


def list_file_names(directory: str | Path) -> set[str]:
    """Return the entry names of `directory`, or an empty set if it is unreadable."""
    try:
        return set(os.listdir(directory))  # noqa: PTH208
    except (OSError, ValueError):
        return set()


def list_directory(directory: str | Path) -> list[str]:
    """Return the sorted entry names of `directory`, without hidden and system files."""
    return sorted(name for name in list_file_names(directory) if not is_hidden_or_system_file(name))


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` in `directory`, matched case-insensitively."""
    names_by_key = {name.casefold(): name for name in list_directory(directory)}
    matches = (names_by_key[name.casefold()] for name in names if name.casefold() in names_by_key)
    return next((directory / name for name in matches), None)


def path_exists(path: str | Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this never raises."""
    return os.path.exists(path)  # noqa: PTH110


def make_absolute(path: str | Path) -> Path:
    """Normalize `path` without resolving symbolic links, whose names can identify a split."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def get_parent_directory(path: str) -> str:
    return path.rpartition(os.sep)[0]


def get_file_name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def get_stem(path: str) -> str:
    name = get_file_name(path)
    return name.rpartition(".")[0] or name


def get_suffix(path: str) -> str:
    """Return the lower-case extension, including its dot."""
    _, dot, extension = get_file_name(path).rpartition(".")
    return f".{extension.lower()}" if dot else ""


def count_common_prefix(sequences: Sequence[Sequence[str]]) -> int:
    """Return the number of leading items that all `sequences` share."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if len(set(items)) > 1:
            return index
    return min(map(len, sequences), default=0)


def read_bytes(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            if size > max_bytes:
                raise UserError(
                    f"{path}: {size >> 20:,} MiB is over the limit of {max_bytes >> 20:,} MiB "
                    "for this file type. Check that it is a label file, and split it if so."
                )
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: cannot read the file ({error.strerror}).") from error


def read_text(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: str | Path, max_bytes: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each non-blank line."""
    lines = enumerate(read_text(path, max_bytes).splitlines(), 1)
    return [(line_number, line.strip()) for line_number, line in lines if line.strip()]


def read_file_header(path: str | Path, size: int = 1 << 16) -> bytes:
    """Return the first bytes of a file for format detection, or b"" if it is unreadable."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(size).removeprefix(BOM).lstrip().replace(b"\r", b"\n")
    except OSError:
        return b""
