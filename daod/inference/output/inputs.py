"""Selection of the images and videos to predict on, with a reason for each skipped file."""

import functools
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from daod.data.files import get_parent_directory, get_suffix, walk_directory
from daod.data.formats.yolo_dataset import IMAGES_MARKER
from daod.data.images import is_image, open_image
from daod.data.path_names import filter_out_masks
from daod.data.video import is_video
from daod.utils.errors import UserError
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch
from daod.utils.settings import PathLike
from daod.utils.text import escape_unprintable

_UNSUPPORTED_SUFFIXES = {
    "HEIC photo": ".heic .heif .hif",
    "camera raw file": ".3fr .arw .cr2 .cr3 .dng .iiq .nef .orf .pef .raf .raw .rw2 .srw",
    "microscopy or medical image": ".czi .dcm .lif .lsm .mrxs .nd2 .ndpi .nii .oib .svs .vsi",
    "image in an unsupported format": ".dib .exr .fits .hdr .j2k .jxl .pcx .pfm .psd .tga",
}
_KIND_BY_SUFFIX = {
    suffix: kind for kind, suffixes in _UNSUPPORTED_SUFFIXES.items() for suffix in suffixes.split()
}
_MASK_REASON = "segmentation mask. To predict on it, pass the file or its directory directly"

# A mask has few colours, and almost every pixel equals its left neighbour.
_MAX_MASK_COLOURS = 256
_MIN_MASK_FLAT_FRACTION = 0.8


@dataclass(frozen=True)
class Inputs:
    """The images and videos of one prediction.

    Attributes:
        paths: absolute, in the order of prediction: the images, then the videos.
        names: for each path, its name relative to the directory that contains all the arguments.
        skipped: the skipped files, by reason.
    """

    paths: list[Path]
    names: list[PurePosixPath]
    skipped: dict[str, list[Path]]

    @property
    def image_count(self) -> int:
        return sum(not is_video(str(path)) for path in self.paths)


def find_inputs(arguments: Sequence[PathLike]) -> Inputs:
    """List the files in `arguments`, and the images and videos below its directories.

    Raises:
        UserError: if an argument does not exist, or there is no image.
    """
    roots = [Path(os.path.abspath(path)) for path in arguments]  # noqa: PTH100 (keeps link names)
    reasons: dict[Path, str | None] = {}
    for root in roots:
        if root.is_dir():
            root_reasons = _classify_directory(root)
        elif root.exists():
            root_reasons = {str(root): _explain_unsupported(str(root))}
        else:
            raise UserError(
                escape_unprintable(f"{root}: no such image or directory. Check the path.")
            )
        for file, reason in root_reasons.items():
            path = Path(file)
            reasons[path] = reason and reasons.get(path, reason)  # any argument can select it

    paths = [path for path, reason in reasons.items() if reason is None]
    paths.sort(key=lambda path: is_video(str(path)))
    skipped: dict[str, list[Path]] = {}
    for path, reason in reasons.items():
        if reason:
            skipped.setdefault(reason, []).append(path)
    if not paths:
        locations = ", ".join(map(str, arguments))
        hint = " ".join(describe_skipped(skipped)) or "Check the path."
        raise UserError(escape_unprintable(f"There are no readable images in {locations}. {hint}"))
    base = os.path.commonpath([root if root.is_dir() else root.parent for root in roots])
    return Inputs(paths, [PurePosixPath(path.relative_to(base)) for path in paths], skipped)


def describe_skipped(skipped: dict[str, list[Path]], max_names: int = 5) -> list[str]:
    """Return one line for each reason in `skipped`, with the file count and the first names."""
    lines = []
    for reason, paths in skipped.items():
        names = ", ".join(path.name for path in paths[:max_names])
        ellipsis = ", ..." if len(paths) > max_names else ""
        count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
        lines.append(escape_unprintable(f"Skipped {count} ({names}{ellipsis}): {reason}."))
    return lines


def _classify_directory(directory: Path) -> dict[str, str | None]:
    """Map each image-like file below `directory` to the reason for skipping it, or to None."""

    @functools.cache
    def is_output_copy(parent: str) -> bool:
        if len(parent) <= len(str(directory)):
            return False
        is_marked = Path(parent, IMAGES_MARKER).is_file()
        return is_marked or is_output_copy(get_parent_directory(parent))

    files = [
        file for file in walk_directory(directory) if not is_output_copy(get_parent_directory(file))
    ]
    non_masks = set(filter_out_masks(files))
    # Where every image is named like a mask, those are the images that the user means.
    mask_candidates = [
        file for file in files if non_masks and is_image(file) and file not in non_masks
    ]
    is_mask = dict(
        zip(
            mask_candidates,
            map_with_prefetch(_has_mask_content, mask_candidates, THREAD_COUNT),
            strict=True,
        )
    )
    reasons: dict[str, str | None] = {}
    for file in files:
        if is_image(file) or is_video(file):
            reasons[file] = _MASK_REASON if is_mask.get(file) else None
        elif reason := _explain_unsupported(file):
            reasons[file] = reason
        elif get_suffix(file) not in mimetypes.types_map and _has_image_header(file):
            reasons[file] = None
    return reasons


def _explain_unsupported(file: str) -> str | None:
    """Return the reason for skipping `file`, if its suffix is that of an unsupported format."""
    if is_image(file) or is_video(file):
        return None
    suffix = get_suffix(file)
    kind = _KIND_BY_SUFFIX.get(suffix)
    media_type = mimetypes.types_map.get(suffix, "")
    if media_type.startswith("video/"):
        return "video in an unsupported format. Convert it to MP4"
    if kind or media_type.startswith("image/"):
        return f"{kind or 'image in an unsupported format'}. Convert it to JPEG, PNG or TIFF"
    return None


def _has_image_header(file: str) -> bool:
    if not Path(file).is_file():  # opening a named pipe would block
        return False
    try:
        with open_image(file):
            return True
    except UserError:
        return False


def _has_mask_content(file: str) -> bool:
    try:
        with open_image(file) as (image, _):
            pixels = np.atleast_3d(np.asarray(image))
            has_few_colours = image.mode[0] in "IF" or image.getcolors(_MAX_MASK_COLOURS)
    except UserError:  # prediction reports it as unreadable
        return False
    is_flat = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
    return bool(has_few_colours and is_flat.sum() >= _MIN_MASK_FLAT_FRACTION * is_flat.size)
