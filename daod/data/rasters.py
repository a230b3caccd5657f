"""Decoding the bands of an image at their own bit depth, which Pillow often cannot."""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_GDAL_NODATA_TAG = 42113
_MAX_PAGE_BYTES = 4 << 30
_ARRAY_SHAPE = re.compile(r'\{"shape": \[(\d{1,9}), (\d{1,9}), (\d{1,9})\]\}')
_MAX_TRAILING_BANDS = 32
_JPEG2000_DEPTH = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # Ssiz in the SIZ marker
_JPEG2000_HEADER_BYTES = 1 << 16


class Raster(NamedTuple):
    """The header of an open image file. Bands count from 1, through the pages of a TIFF.

    Attributes:
        size: (width, height) as stored, before `orientation` is applied.
        orientation: the EXIF orientation.
        is_high_bit_depth: whether the samples are anything but uint8.
        decode: returns [H, W, len(bands)] for a sequence of bands, with NaN where the file marks
            pixels as missing.
    """

    size: tuple[int, int]
    orientation: int
    is_high_bit_depth: bool
    band_count: int
    default_bands: tuple[int, ...]
    decode: Callable[[Sequence[int]], np.ndarray]


def is_high_bit_depth(image: Image.Image, file: BinaryIO) -> bool:
    """Return whether an undecoded image's samples are anything but unsigned and up to 8 bits."""
    if image.format == "JPEG":
        return False
    if image.mode.startswith(("I", "F")):
        return True
    match image.format:
        case "PNG":
            return ";16" in str(image.tile[0].args)  # type: ignore[attr-defined]
        case "TIFF":
            tags = image.tag_v2  # type: ignore[attr-defined]
            is_signed = max(tags.get(ExifTags.Base.SampleFormat, (1,))) > 1
            is_wide = max(tags.get(ExifTags.Base.BitsPerSample, (1,))) > 8
            return is_signed or (is_wide and image.mode != "CMYK")
        case "PPM":
            tile = image.tile[0]  # type: ignore[attr-defined]
            return tile.codec_name == "ppm" and tile.args[1] > 255
        case "JPEG2000":
            file.seek(0)
            depth = _JPEG2000_DEPTH.search(file.read(_JPEG2000_HEADER_BYTES))
            return depth is not None and depth[1][0] > 7
    return False


def has_row_pages(description: object, page_size: tuple[int, int]) -> bool:
    """Return whether a TIFF holds an array [H, W, bands] as H pages of W x bands pixels.

    `tifffile.imwrite` and `skimage.io.imsave` do that by default, except for 1, 3 or 4 bands.

    Args:
        description: the value of the ImageDescription tag, if any.
        page_size: the (width, height) of the first page.
    """
    if not (match := _ARRAY_SHAPE.fullmatch(str(description))):
        return False
    height, width, band_count = map(int, match.groups())
    is_band_axis = band_count <= _MAX_TRAILING_BANDS and band_count < min(height, width)
    return is_band_axis and page_size == (band_count, width)


def open_tiff(file: BinaryIO) -> Raster:
    """Read a TIFF's header. Pages of another shape than the first, such as overviews, are skipped.

    Raises:
        ValueError: the file is corrupt or unsupported.
    """
    import tifffile

    file.seek(0)
    tiff = tifffile.TiffFile(file, name="image.tif", is_lsm=False, is_scanimage=False)
    all_pages = [page.aspage() for page in tiff.pages]
    if not all_pages:
        raise ValueError("the TIFF has no pages")
    first = all_pages[0]
    pages = [page for page in all_pages if (page.shape, page.dtype) == (first.shape, first.dtype)]
    if first.dtype is None or first.dtype.kind == "c" or not first.size:
        raise ValueError("the TIFF's samples are not real numbers")
    if first.nbytes > _MAX_PAGE_BYTES:
        raise Image.DecompressionBombError
    if max(np.add(first.dataoffsets, first.databytecounts)) > tiff.filehandle.size:
        raise ValueError("the file is truncated")

    if has_row_pages(first.description, (first.imagewidth, first.imagelength)):
        return _open_row_pages(pages)

    sample_count = first.samplesperpixel * first.imagedepth
    has_alpha = first.extrasamples[-1:] in ((1,), (2,))
    color_count = max(first.samplesperpixel - has_alpha, 1)
    default_bands = tuple(range(1, min(color_count, 3) + 1))
    if sample_count == 1 and first.dtype != np.uint8:
        default_bands = tuple(band for band in _find_channel_bands(tiff) if band <= len(pages))

    def decode(bands: Sequence[int]) -> np.ndarray:
        indices = [divmod(band - 1, sample_count) for band in bands]
        decoded = {index: _decode_page(pages[index]) for index in {index for index, _ in indices}}
        values = np.stack([decoded[page][..., sample] for page, sample in indices], axis=2)
        if values.dtype == np.uint8:
            return values
        if has_alpha and tuple(bands) == default_bands:
            values = _mask_transparent(values, decoded[0][..., -1:])
        if _GDAL_NODATA_TAG in first.tags:
            values = np.where(values == first.nodata, np.float32("nan"), values)
        return values

    orientation = int(first.tags.valueof(ExifTags.Base.Orientation.value, 1))
    size = first.imagewidth, first.imagelength
    band_count = len(pages) * sample_count
    return Raster(size, orientation, first.dtype != np.uint8, band_count, default_bands, decode)


def open_pillow_raster(image: Image.Image, file: BinaryIO, orientation: int) -> Raster:
    """Describe an undecoded image of any format but TIFF."""
    is_gray = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    is_gray |= image.format == "PNG" and image.tile[0].args == "LA;16B"  # type: ignore[attr-defined]
    bands = (1,) if is_gray else (1, 2, 3)
    decode = partial(_decode_bands, image, file, len(bands))
    return Raster(
        image.size, orientation, is_high_bit_depth(image, file), len(bands), bands, decode
    )


def _open_row_pages(pages: Sequence["TiffPage"]) -> Raster:
    def decode(bands: Sequence[int]) -> np.ndarray:
        return np.stack([_decode_page(page)[:, np.subtract(bands, 1), 0] for page in pages])

    first = pages[0]
    size, band_count = (first.imagelength, len(pages)), first.imagewidth
    return Raster(size, 1, first.dtype != np.uint8, band_count, (1, 2, 3)[:band_count], decode)


def _find_channel_bands(tiff: "TiffFile") -> list[int]:
    """Return the bands of the first three channels of an ImageJ or OME stack, or else [1]."""
    if not (tiff.is_imagej or tiff.is_ome) or "C" not in (series := tiff.series[0]).axes:
        return [1]
    axis = series.axes.index("C")
    stride = math.prod(series.shape[axis + 1 : -2])
    return [1 + channel * stride for channel in range(min(series.shape[axis], 3))]


def _decode_page(page: "TiffPage") -> np.ndarray:
    """Return [H, W, samples], in which larger values are brighter."""
    try:
        values = page.asarray(squeeze=False, maxworkers=1)  # [planes, depth, H, W, samples]
    except (RuntimeError, LookupError, ImportError, zlib.error) as error:  # from the codecs
        raise ValueError(str(error)) from error
    values = values.transpose(2, 3, 1, 0, 4).reshape(page.imagelength, page.imagewidth, -1)
    if page.photometric == 0 and values.dtype.kind == "u":  # MINISWHITE
        values = (1 << page.bitspersample) - 1 - values
    return values


def _decode_bands(
    image: Image.Image, file: BinaryIO, band_count: int, bands: Sequence[int]
) -> np.ndarray:
    if image.mode.startswith(("I", "F")) and image.format != "JPEG2000":
        values = np.asarray(image)
    elif not is_high_bit_depth(image, file):
        values = np.asarray(image.convert("RGB"))
    elif image.format == "PPM":
        file.seek(image.tile[0].offset)  # type: ignore[attr-defined]
        shape = image.height, image.width, band_count
        values = np.frombuffer(file.read(), ">u2", np.prod(shape)).reshape(shape)
    else:
        import imagecodecs

        file.seek(0)
        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        try:
            values = decode(file.read())
        except RuntimeError as error:
            raise ValueError(str(error)) from error
    values = np.atleast_3d(values)
    selected = values[..., [band - 1 for band in bands]]
    has_alpha = values.dtype != np.uint8 and values.shape[2] > band_count
    return _mask_transparent(selected, values[..., -1:]) if has_alpha else selected


def _mask_transparent(values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `values` with NaN where `alpha` is 0, unless it is 0 everywhere."""
    return np.where(alpha == 0, np.float32("nan"), values) if alpha.any() else values
