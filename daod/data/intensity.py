"""Mapping pixel values of any bit depth to 8 bits.

docs/images.md states the rules. docs/export.md repeats the mapping for programs that run without
daod, and tests/exporters/test_image_loading.py checks that the two agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from daod.utils.settings import PositiveInt, Settings

_NODATA_VALUES = (-9999, -32767, -32768)
_MAX_MAGNITUDE = 1e30  # GIS tools write the float32 limits as nodata
_FILL_VALUES = (0, 4095, 16383, 32767, 65535)  # borders and saturation, if far from other values
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_MAX_BLOCK_COUNT = 1 << 15  # maximum number of 3x3 blocks sampled per image
_QUANTILES = (0.001, 0.25, 0.5, 0.75, 0.999)
_MIN_RANGE_TO_NOISE = 24  # limits the noise of an empty frame to about 10 gray levels
_MAX_RANGE_RATIO = 4
_MIN_RANGE_FRACTION = 1 / 512  # half a gray level
_MAX_DRIFT_WIDENING = 1.5
_MIN_BAND_FRACTION = 1 / 8  # of the shared window's width
_DRIFT_TOLERANCE = 1 / 8  # of the window's width


class Window(Settings, frozen=True, kw_only=True):
    """The pixel values that map to 0 and 255.

    Attributes:
        median: that of a typical image, or None for a full scale.
            The window follows an image's difference from it if the image has drifted out.
        drifts: whether the domain's offset drifts, so that the window follows every image.
    """

    low: float
    high: float
    median: float | None = None
    drifts: bool = False


class IntensityMapping(Settings, frozen=True, kw_only=True):
    """How the images of one domain become 8-bit RGB.

    Attributes:
        band_count: the number of bands in the domain's files; None to match every file.
        bands: the bands that the user selected, counted from 1; empty for the default.
        window: None if the domain has only 8-bit images.
        band_windows: one for each band that is read, if `window` would flatten one of them.
        ignores_alpha: whether the alpha of the domain's 8-bit TIFFs is a band, not transparency.
    """

    band_count: PositiveInt | None = 1
    bands: tuple[PositiveInt, ...] = ()
    window: Window | None = None
    band_windows: tuple[Window, ...] = ()
    ignores_alpha: bool = False


class ImageStatistics(NamedTuple):
    """The statistics of one image, without nodata, fill values and defective pixels."""

    low: float
    median: float
    high: float
    interquartile_range: float


def select_bands(mappings: Sequence[IntensityMapping], band_count: int) -> tuple[int, ...]:
    """Return the bands that `mappings` select in an image, or () for the default.

    The first mapping with the image's `band_count` decides. Above four bands any count matches,
    because the stacks of one dataset may differ in their page counts.

    Raises:
        ValueError: the image lacks a selected band.
    """
    matching = [mapping for mapping in mappings if mapping.band_count in (None, band_count)]
    matching += [mapping for mapping in mappings if min(mapping.band_count or 0, band_count) > 4]
    bands = matching[0].bands if matching else ()
    if bands and max(bands) > band_count:
        raise ValueError(f"band {max(bands)} is selected, but the image has {band_count}")
    return bands


def override_bands(
    mappings: Sequence[IntensityMapping], bands: Sequence[int]
) -> tuple[IntensityMapping, ...]:
    """Return `mappings` with `bands`, if there are any, selected in every image."""
    override = [IntensityMapping(band_count=None, bands=tuple(bands))] if bands else []
    return (*override, *mappings)


def map_bands_to_uint8(
    values: np.ndarray, mappings: Sequence[IntensityMapping]
) -> NDArray[np.uint8]:
    """Map `values` [H, W, C] by the band windows or the window of the first fitting mapping."""
    if any(item.band_windows for item in mappings) and (statistics := compute_statistics(values)):
        fitting = (
            item for item in mappings if item.window and _fits_image(item.window, statistics)
        )
        band_windows = next(fitting, IntensityMapping()).band_windows
        if len(band_windows) == values.shape[2]:
            return np.dstack(
                [map_to_uint8(values[..., [i]], [item]) for i, item in enumerate(band_windows)]
            )
    return map_to_uint8(values, [mapping.window for mapping in mappings if mapping.window])


def map_to_uint8(values: np.ndarray, windows: Sequence[Window] = ()) -> NDArray[np.uint8]:
    """Map one image linearly to 0..255. The result depends only on the arguments.

    Args:
        values: [H, W, C] of any real dtype. Nodata maps to 0.
        windows: the first that fits the image is used. If none does, the image is its own domain.
    """
    statistics = compute_statistics(values)
    if statistics is None:
        return np.zeros(values.shape, np.uint8)
    window = next((window for window in windows if _fits_image(window, statistics)), None)
    window = window or estimate_window([statistics])
    width = window.high - window.low
    low = window.low
    if window.median is not None and (window.drifts or _has_drifted(window, statistics)):
        low += statistics.median - window.median
    # Move the window by the least amount at which it holds the image's range, or lies inside it.
    low = sorted([low, statistics.low, statistics.high - width])[1]
    scaled = _mask_nodata(values)
    scaled -= low
    scaled *= 255 / width
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)  # fmax turns NaN into 0
    return np.rint(scaled, out=scaled).astype(np.uint8)


def compute_statistics(values: np.ndarray) -> ImageStatistics | None:
    """Return the statistics of `values` [H, W, C], or None if all of them are nodata.

    They come from the medians of 3x3 blocks, which hot and dead pixels, rows and columns leave
    unchanged.
    """
    height, width = values.shape[:2]
    stride = math.ceil(math.sqrt(height * width / _MAX_BLOCK_COUNT))
    block_shape = min(height, 3), min(width, 3)
    blocks = sliding_window_view(values, block_shape, axis=(0, 1))[::stride, ::stride]
    blocks = _mask_nodata(blocks.reshape(-1, math.prod(block_shape)))
    valid_counts = np.count_nonzero(~np.isnan(blocks), axis=1)
    levels = np.sort(blocks)[np.arange(len(blocks)), valid_counts // 2]  # NaN sorts last
    is_valid = (valid_counts > 0) & ~_find_fill(levels)
    if not is_valid.any():
        return None
    levels, blocks = levels[is_valid], blocks[is_valid]
    quantiles = np.atleast_1d(np.quantile(levels, _QUANTILES))
    low, first_quartile, median, third_quartile, high = map(float, quantiles)
    if low == high:  # a constant background, with objects of under 0.1% of the area
        low, high = float(levels.min()), float(levels.max())
    # The annotations spare mypy minutes of resolving NumPy's nested overloads.
    differences: np.ndarray = blocks[:, 0] - blocks[:, 1 % blocks.shape[1]]
    magnitudes: np.ndarray = np.abs(differences)
    noise = float(np.median(np.nan_to_num(magnitudes)))
    margin = max(_MIN_RANGE_TO_NOISE * noise - (high - low), 0) / 2
    return ImageStatistics(low - margin, median, high + margin, third_quartile - first_quartile)


def estimate_window(samples: Sequence[ImageStatistics]) -> Window:
    """Return the window that holds the range of most images in `samples`."""
    lows, medians, highs, _ = np.transpose(samples)
    low, high = _compute_envelope(lows, highs)
    for full_scale in _FULL_SCALES:
        inside = low >= -0.02 * full_scale and high <= 1.02 * full_scale
        if inside and np.median(highs - lows) >= full_scale / 2:
            return Window(low=0.0, high=float(full_scale))
    median = float(np.median(medians))
    below, above = _compute_envelope(lows - medians, highs - medians)
    if high - low > _MAX_DRIFT_WIDENING * (above - below) > 0:
        return Window(low=median + below, high=median + above, median=median, drifts=True)
    if low == high:
        return Window(low=min(low, 0.0), high=max(2 * high, 0.0) if high else 1.0)
    return Window(low=low, high=high, median=median)


def estimate_band_windows(
    samples: Sequence[Sequence[ImageStatistics]], shared_window: Window
) -> tuple[Window, ...]:
    """Return a window for each band if `shared_window` would flatten one of them, or else ().

    Args:
        samples: for each image, the statistics of each band.
    """
    band_samples = list(zip(*samples, strict=True))
    ranges = [np.median([item.high - item.low for item in band]) for band in band_samples]
    min_range = _MIN_BAND_FRACTION * (shared_window.high - shared_window.low)
    if not any(0 < band_range < min_range for band_range in ranges):
        return ()
    return tuple(map(estimate_window, band_samples))


def _compute_envelope(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    """Return the lowest of `lows` and the highest of `highs`, without the outer 10% of each."""
    low, high = np.quantile(lows, 0.1, method="lower"), np.quantile(highs, 0.9, method="higher")
    return float(low), float(high)


def _fits_image(window: Window, statistics: ImageStatistics) -> bool:
    """Return whether the image's value range is compatible with `window`."""
    width = window.high - window.low
    ratio = (statistics.high - statistics.low) / width
    if statistics.interquartile_range > width or 0 < ratio < _MIN_RANGE_FRACTION:
        return False
    overlaps = statistics.low <= window.high and statistics.high >= window.low
    is_similar = 1 / _MAX_RANGE_RATIO <= ratio <= _MAX_RANGE_RATIO
    return overlaps or is_similar or window.drifts


def _has_drifted(window: Window, statistics: ImageStatistics) -> bool:
    """Return whether the image's range is no wider than the window, but lies outside it."""
    width = window.high - window.low
    excess = max(window.low - statistics.low, statistics.high - window.high)
    return excess > _DRIFT_TOLERANCE * width and statistics.high - statistics.low <= width


def _mask_nodata(values: np.ndarray) -> np.ndarray:
    """Return a floating-point copy of `values`, with NaN for nodata."""
    masked = values.astype(np.result_type(values.dtype, np.float32))
    if values.dtype.kind != "u":
        masked[np.isin(masked, _NODATA_VALUES) | (np.abs(masked) > _MAX_MAGNITUDE)] = np.nan
    return masked


def _find_fill(levels: np.ndarray) -> NDArray[np.bool_]:
    """Return which `levels` are a fill value that lies far outside the range of the others."""
    is_candidate = np.isin(levels, _FILL_VALUES)
    others = levels[~is_candidate & ~np.isnan(levels)]
    if not is_candidate.any() or not len(others) or not np.ptp(others):
        return np.zeros_like(is_candidate)
    return is_candidate & (np.abs(levels - np.median(others)) > _MAX_RANGE_RATIO * np.ptp(others))
