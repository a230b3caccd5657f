"""Reading image headers and decoding images."""

import functools
import logging
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from daod.data.files import get_suffix
from daod.data.intensity import IntensityMapping, map_bands_to_uint8, select_bands
from daod.data.rasters import (
    TIFF_SIGNATURES,
    Raster,
    has_row_pages,
    is_high_bit_depth,
    open_pillow_raster,
    open_tiff,
)
from daod.utils.errors import UserError
from daod.utils.text import escape_unprintable

MAX_PIXELS = 170_000_000
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png"}
    | {".ppm", ".tif", ".tiff", ".webp"}
)

_EXIF_TRANSPOSES = {  # by EXIF orientation; 5 to 8 exchange width and height
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# Pillow's decoders raise all of these on corrupt files.
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error)

# Pillow warns from half of MAX_PIXELS on, which is an ordinary size for an aerial photograph.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow logs an error for a TIFF with more than six bands, which tifffile then reads.
logging.getLogger("PIL.TiffImagePlugin").addFilter(
    lambda record: "samples per pixel" not in record.getMessage()
)


def is_image(path: str) -> bool:
    return get_suffix(path) in IMAGE_SUFFIXES


def read_image(
    path: Path,
    *,
    min_size: tuple[int, int] | None = None,
    intensity: Sequence[IntensityMapping] = (),
) -> Image.Image:
    """Decode an image as 8-bit RGB, with its EXIF orientation applied.

    Args:
        min_size: the minimum (width, height) needed, after orientation. A JPEG may be decoded at a
            reduced resolution down to this size, which is faster.
        intensity: the mappings of a dataset or a detector. If none fits, an image of more than
            8 bits is mapped from its own value range.
    """
    with _open_file(path) as file:
        image = _open_8bit_image(file)
        if image is None or any(mapping.bands for mapping in intensity):
            raster = _open_raster(file)
            bands = select_bands(intensity, raster.band_count)
            if bands or image is None:
                rgb = _map_to_rgb(raster.decode(bands or raster.default_bands), intensity, bands)
                return _apply_orientation(rgb, raster.orientation)
        orientation = _get_orientation(image)
        if min_size is not None:
            width, height = (max(side, 1) for side in min_size)
            image.draft(None, (height, width) if orientation >= 5 else (width, height))
        image.load()
        if _is_rgba_tiff(image) and any(mapping.ignores_alpha for mapping in intensity):
            image = image.convert("RGB")
        return _apply_orientation(_convert_to_rgb(image), orientation)


def convert_image(
    image: Image.Image | np.ndarray, intensity: Sequence[IntensityMapping] = ()
) -> Image.Image:
    """Return a Pillow image, or an array [H, W] or [H, W, bands], as `read_image` would a file."""
    orientation = 1
    if (
        isinstance(image, ImageFile.ImageFile)
        and image.tile
        and image.filename
        and not image.tell()
    ):
        # Not yet decoded: the file has the bits that Pillow would drop from 16-bit color.
        return read_image(Path(os.fsdecode(image.filename)), intensity=intensity)
    if isinstance(image, Image.Image):
        orientation = _get_orientation(image)
        has_bands = select_bands(intensity, len(image.getbands()))
        if not (has_bands or image.mode.startswith(("I", "F"))):
            return _apply_orientation(_convert_to_rgb(image), orientation)
    values = np.atleast_3d(image)
    bands = select_bands(intensity, values.shape[2])
    selected = values[..., [band - 1 for band in bands]] if bands else values[..., :3]
    return _apply_orientation(_map_to_rgb(selected, intensity, bands), orientation)


def read_image_header(path: str) -> tuple[int, int, int]:
    """Return the width and height after orientation, and the EXIF orientation.

    A JPEG or PNG is decoded only if its end marker is missing, to check for truncation.
    """
    with _open_file(path) as file:
        if (image := _identify_image(file)) is None:
            raster = _open_raster(file)
            width, height = raster.size[:: -1 if 5 <= raster.orientation <= 8 else 1]
            return width, height, 1  # as for TIFFs, which Pillow transposes itself
        orientation = _get_orientation(image)
        width, height = image.size
        if end_marker := _END_MARKERS.get(image.format or ""):
            file.seek(-len(end_marker), os.SEEK_END)
            if file.read() != end_marker:
                image.draft(None, (1, 1))
                image.load()
    return (height, width, orientation) if orientation >= 5 else (width, height, orientation)


@contextmanager
def open_image(path: str | Path) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """Yield an undecoded image and its file. Decoding errors become a `UserError`."""
    with _open_file(path) as file:
        if (image := _identify_image(file)) is None:
            raise UnidentifiedImageError
        yield image, file


@contextmanager
def open_raster(path: str | Path, *, include_8bit: bool) -> Iterator[Raster | None]:
    """Open an image for decoding band by band. Decoding errors become a `UserError`.

    Args:
        include_8bit: if false, yield None for an 8-bit image that Pillow reads in full.
    """
    with _open_file(path) as file:
        image = _open_8bit_image(file)
        is_8bit = image is not None and not _has_unread_bands(image)
        yield None if is_8bit and not include_8bit else _open_raster(file)


def has_data_in_alpha(path: str | Path) -> bool:
    """Return whether an 8-bit TIFF's alpha is a fourth band, such as near infrared.

    GDAL and tifffile mark a fourth band as alpha by default. True alpha is mostly 0 or 255.
    """
    with _open_file(path) as file:
        image = _open_8bit_image(file)
        if image is None or not _is_rgba_tiff(image):
            return False
        return sum(image.getchannel("A").histogram()[1:255]) > image.width * image.height / 2


@contextmanager
def _open_file(path: str | Path) -> Iterator[BinaryIO]:
    """Open an image file. Decoding errors inside the block become a `UserError`."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            yield file
    except Image.DecompressionBombError as error:
        message = f"it is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles or shrink it"
        raise UserError(escape_unprintable(f"{path}: {message}.")) from error
    except _DECODE_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = "it is empty, corrupt or of an unknown type"
        message = f"cannot read the image ({cause}). Replace or remove it"
        raise UserError(escape_unprintable(f"{path}: {message}.")) from error


def _identify_image(file: BinaryIO) -> Image.Image | None:
    """Return the undecoded image, or None for a TIFF whose layout Pillow does not support."""
    try:
        image = Image.open(file, formats=_get_allowed_formats())
    except UnidentifiedImageError:
        if _is_tiff(file):
            return None
        raise
    if has_row_pages(getattr(image, "tag_v2", {}).get(ExifTags.Base.ImageDescription), image.size):
        return None
    _check_size(*image.size)
    return image


def _open_8bit_image(file: BinaryIO) -> Image.Image | None:
    """Return the undecoded image if it has 8 bits and Pillow supports it."""
    image = _identify_image(file)
    if image is None or is_high_bit_depth(image, file):
        return None
    # Of a planar multi-band TIFF, Pillow reads only the first band.
    return None if image.mode == "L" and _get_sample_count(image) > 1 else image


def _open_raster(file: BinaryIO) -> Raster:
    if not _is_tiff(file):
        image = Image.open(file, formats=_get_allowed_formats())
        return open_pillow_raster(image, file, _get_orientation(image))
    raster = open_tiff(file)
    _check_size(*raster.size)
    return raster


def _is_tiff(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(4) in TIFF_SIGNATURES


def _has_unread_bands(image: Image.Image) -> bool:
    is_stack = image.format == "TIFF" and getattr(image, "is_animated", False)
    return is_stack or _get_sample_count(image) > len(image.getbands())


def _is_rgba_tiff(image: Image.Image) -> bool:
    return image.format == "TIFF" and image.mode == "RGBA"


def _get_sample_count(image: Image.Image) -> int:
    """Return a TIFF's samples per pixel, and 1 for other formats."""
    return getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 1)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


@functools.cache
def _get_allowed_formats() -> tuple[str, ...]:
    """Return the allowed Pillow decoders. Some of the others run external programs."""
    known = {
        name for suffix, name in Image.registered_extensions().items() if suffix in IMAGE_SUFFIXES
    }
    return ("JPEG", "PNG", *sorted(known & Image.OPEN.keys() - {"JPEG", "PNG"}))


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF" or "exif" not in image.info:  # Pillow transposes TIFFs
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _DECODE_ERRORS:  # viewers show such an image as it is stored
        return 1
    return int(orientation) if orientation in _EXIF_TRANSPOSES else 1


def _apply_orientation(rgb: Image.Image, orientation: int) -> Image.Image:
    if orientation in _EXIF_TRANSPOSES:
        rgb = rgb.transpose(_EXIF_TRANSPOSES[orientation])
    rgb.info = {}  # drop the EXIF orientation, which is already applied
    return rgb


def _map_to_rgb(
    values: np.ndarray, intensity: Sequence[IntensityMapping], bands: tuple[int, ...]
) -> Image.Image:
    """Return one to three bands [H, W, C] as RGB. Of two, the first is both red and blue."""
    if values.dtype != np.uint8:
        values = map_bands_to_uint8(
            values, [mapping for mapping in intensity if mapping.bands == bands]
        )
    if values.shape[2] == 1:
        return Image.fromarray(values[..., 0]).convert("RGB")
    return Image.fromarray(values[..., [0, 1, 0]] if values.shape[2] == 2 else values)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():  # some renderers leave alpha at 0 throughout
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")  # always a copy: an image that has a file relies on its `info`
