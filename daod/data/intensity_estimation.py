"""Estimating a dataset's intensity mapping from a sample of its images."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daod.data.dataset import Dataset
from daod.data.files import get_suffix
from daod.data.images import has_data_in_alpha, open_raster
from daod.data.intensity import (
    ImageStatistics,
    IntensityMapping,
    Window,
    compute_statistics,
    estimate_band_windows,
    estimate_window,
    select_bands,
)
from daod.utils.errors import UserError
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch

SAMPLE_SIZE = 32
_HIGH_BIT_DEPTH_SUFFIXES = frozenset({".jp2", ".pgm", ".png", ".ppm", ".tif", ".tiff"})


class _Sample(NamedTuple):
    band_count: int
    bands: tuple[int, ...]
    statistics: ImageStatistics | None  # None for 8-bit images
    band_statistics: tuple[ImageStatistics, ...] = ()  # of the bands that have data, if several
    has_data_in_alpha: bool = False


def parse_bands(bands: str | Sequence[int] | None) -> tuple[int, ...]:
    """Validate the value of a `bands` option, such as "4,3,2". None gives ()."""
    if bands is None:
        return ()
    text = bands if isinstance(bands, str) else _join_bands(bands)
    if not re.fullmatch(r"\s*[1-9]\d{0,5}(\s*[,+]\s*[1-9]\d{0,5}){0,2}\s*", text, re.ASCII):
        raise UserError(
            f"bands={text} must be one to three band numbers, counted from 1, as in bands=4,3,2."
        )
    return tuple(map(int, re.findall(r"\d+", text)))


def estimate_intensity(dataset: Dataset, bands: Sequence[int] = ()) -> Dataset:
    """Return `dataset` with its intensity mapping, and notes that state it.

    A dataset of 8-bit images is returned unchanged, and only a TIFF's alpha is decoded.

    Args:
        bands: the bands to read, counted from 1; empty for the default.

    Raises:
        UserError: no sampled image has all of `bands`.
    """
    paths = dataset.sample_evenly(SAMPLE_SIZE).paths
    paths = [path for path in paths if bands or get_suffix(path) in _HIGH_BIT_DEPTH_SUFFIXES]
    results = map_with_prefetch(lambda path: _sample_image(path, tuple(bands)), paths, THREAD_COUNT)
    samples = [sample for sample in results if sample]
    if not samples:
        return dataset
    if bands:
        max_band_count = max(sample.band_count for sample in samples)
        samples = [sample for sample in samples if sample.band_count >= max(bands)]
        if not samples:
            raise UserError(
                f"{dataset.name}: bands={_join_bands(bands)} names band {max(bands)}, but the "
                f"images have {max_band_count}. Select bands from 1 to {max_band_count}."
            )
    [(band_count, _)] = Counter(sample.band_count for sample in samples).most_common(1)
    statistics = [sample.statistics for sample in samples if sample.statistics]
    window = estimate_window(statistics) if statistics else None

    used_bands = next(sample.bands for sample in samples if sample.band_count == band_count)
    band_samples = [
        sample.band_statistics
        for sample in samples
        if len(sample.band_statistics) == len(used_bands)
    ]
    band_windows = estimate_band_windows(band_samples, window) if window else ()
    ignores_alpha = any(sample.has_data_in_alpha for sample in samples)

    notes = []
    if bands or len(used_bands) < band_count:
        hint = "" if bands else ", unless ,bands= or a model selects others"
        notes.append(f"bands read: {_join_bands(used_bands)} of {band_count}{hint}")
    if window:
        ranges = "; ".join(map(_describe_window, band_windows or [window]))
        notes.append(f"range of the values deeper than 8 bits: {ranges}")
    mapping = IntensityMapping(
        band_count=band_count,
        bands=tuple(bands),
        window=window,
        band_windows=band_windows,
        ignores_alpha=ignores_alpha,
    )
    intensity = (mapping,) if bands or window or ignores_alpha else ()
    return replace(dataset, intensity=intensity, notes=(*dataset.notes, *notes))


def get_model_intensity(source: Dataset, target: Dataset | None) -> tuple[IntensityMapping, ...]:
    """Return the mappings that a model stores: the target's, then the source's.

    A source's selection among three or four bands is excluded beside a target, where it would
    reorder the channels of the target's RGB images.
    """
    if target is None:
        return source.intensity
    source_mappings = [
        mapping
        for mapping in source.intensity
        if not mapping.bands or (mapping.band_count or 0) > 4
    ]
    return tuple(dict.fromkeys([*target.intensity, *source_mappings]))


def describe_bands(paths: Sequence[Path], mappings: Sequence[IntensityMapping]) -> list[str]:
    """Return a line for each choice of bands that `mappings` make in a sample of TIFF `paths`."""
    tiff_paths = [path for path in paths if path.suffix.lower() in (".tif", ".tiff")]
    lines = []
    for path in tiff_paths[:: len(tiff_paths) // SAMPLE_SIZE + 1]:
        with suppress(UserError), open_raster(path, include_8bit=False) as raster:
            if raster is None:
                continue
            bands = select_bands(mappings, raster.band_count) or raster.default_bands
            if len(bands) < raster.band_count:
                lines.append(f"Bands read: {_join_bands(bands)} of {raster.band_count}.")
    return list(dict.fromkeys(lines))


def _sample_image(path: str, bands: tuple[int, ...]) -> _Sample | None:
    """Return None for an unreadable image, and for an 8-bit one unless `bands` are selected."""
    with suppress(UserError), open_raster(path, include_8bit=bool(bands)) as raster:
        if raster is None:
            is_multiband = has_data_in_alpha(path)
            return _Sample(4, (1, 2, 3), None, has_data_in_alpha=True) if is_multiband else None
        bands = bands or raster.default_bands
        if max(bands) > raster.band_count or not raster.is_high_bit_depth:
            return _Sample(raster.band_count, bands, None)
        values = raster.decode(bands)
        band_values = np.dsplit(values, len(bands)) if len(bands) > 1 else []
        band_statistics = tuple(filter(None, map(compute_statistics, band_values)))
        return _Sample(raster.band_count, bands, compute_statistics(values), band_statistics)
    return None


def _describe_window(window: Window) -> str:
    drift = ", with an offset that drifts" if window.drifts else ""
    return f"{window.low:.7g} to {window.high:.7g}{drift}"


def _join_bands(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))
