"""Batched prediction on image files, in bounded memory."""

import copy
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from daod.data import Dataset, read_image
from daod.data.images import open_image
from daod.data.intensity import IntensityMapping
from daod.detector import Detector, Features
from daod.detector.batching import collate_arrays, compute_max_batch_size, predict_resized
from daod.detector.tiling.tiler import Tiler
from daod.evaluation import Detections
from daod.runtime.device import report_memory_errors
from daod.utils.errors import UserError
from daod.utils.geometry import Size, compute_padded_length, resize_image
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch
from daod.utils.progress import track_progress

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 32, 8192
_MAX_QUEUED_PIXELS = 1 << 27  # of the decoded images in one queue or batch, at 4 bytes each
_MEMORY_ERROR_HINT = "Use a smaller --size, or --device cpu."


class ImagePrediction(NamedTuple):
    path: Path
    image: Image.Image  # as decoded, with its EXIF orientation applied
    detections: Detections  # in the original image's pixels, with labels from 0
    starts_batch: bool  # whether the image was the first of its batch
    tile_size: int | None = None  # if the image was tiled


class LoadedImage(NamedTuple):
    path: Path
    image: Image.Image
    pixels: np.ndarray  # [height, width, 3], resized
    original_size: Size

    @property
    def padded_size(self) -> tuple[int, int]:
        height, width = self.pixels.shape[:2]
        return compute_padded_length(height), compute_padded_length(width)


def set_input_size(detector: Detector, size: int | None) -> None:
    """Apply `--size`, the shorter side of a resized image, in place. `None` changes nothing."""
    if size is None:
        return
    if not isinstance(size, int) or not MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE:
        raise UserError(
            f"--size is {size!r}. Pass an integer from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}."
        )
    detector.set_config(detector.config.with_size(size))


def compute_queue_weight(image_size: Size, queue_length: int) -> float:
    """Return the number of slots that a decoded image takes in a queue of `queue_length`."""
    return max(image_size[0] * image_size[1] * queue_length / _MAX_QUEUED_PIXELS, 1)


def get_intensity(detector: Detector, dataset: Dataset) -> tuple[IntensityMapping, ...]:
    """Return the detector's mappings, after any band selection of the dataset.

    The dataset's windows are not used, because they depend on its other images.
    """
    selections = [
        IntensityMapping(band_count=mapping.band_count, bands=mapping.bands)
        for mapping in dataset.intensity
        if mapping.bands
    ]
    return (*selections, *detector.intensity)


def load_image(detector: Detector, path: Path, image: Image.Image) -> LoadedImage:
    """Resize a decoded `image` to the detector's input size."""
    pixels = resize_image(image, detector.config.compute_input_size(*image.size))
    return LoadedImage(path, image, pixels, image.size)


def load_files(
    detector: Detector, paths: Iterable[Path]
) -> Generator[LoadedImage | UserError, None, None]:
    """Yield each file resized to the detector's input size, or its read error."""

    queue_length = 2 * THREAD_COUNT

    def load_file(path: Path) -> LoadedImage | UserError:
        try:
            return load_image(detector, path, read_image(path, intensity=detector.intensity))
        except UserError as error:
            return error

    def get_weight(path: Path) -> float:
        try:
            with open_image(path) as (image, _):
                return compute_queue_weight(image.size, queue_length)
        except UserError:  # a TIFF that only tifffile reads, or an unreadable file
            return queue_length / 2

    return map_with_prefetch(load_file, paths, queue_length, get_weight)


def extract_image_features(detector: Detector, image: LoadedImage) -> Features:
    """Run the backbone on one image."""
    return detector.extract_features(*collate_arrays([image.pixels], detector.device))


def predict_images(
    detector: Detector,
    images: Iterable[LoadedImage | UserError],
    *,
    precision: str = "fp32",
    score_threshold: float | None = None,
    max_batch_size: int | None = None,
    tiler: Tiler | None = None,
) -> Iterator[ImagePrediction | UserError]:
    """Yield the prediction for each of `images` in order. A read error is yielded unchanged.

    Args:
        max_batch_size: by default it depends on the device and the image size.
        tiler: by default no image is tiled.
    """
    for batch in _group_into_batches(images, detector.device, max_batch_size):
        if isinstance(batch, UserError):
            yield batch
            continue
        pixels = [image.pixels for image in batch]
        original_sizes = [image.original_size for image in batch]
        with report_memory_errors(_MEMORY_ERROR_HINT):
            results = predict_resized(detector, pixels, original_sizes, precision, score_threshold)
        for index, (image, detections) in enumerate(zip(batch, results, strict=True)):
            tile_size = None
            if tiler:
                with report_memory_errors(_MEMORY_ERROR_HINT):
                    detections, tile_size = tiler.predict_image(
                        detector, image.image, detections, precision, score_threshold
                    )
            yield ImagePrediction(image.path, image.image, detections, index == 0, tile_size)


def predict_files(
    detector: Detector,
    paths: Iterable[Path],
    *,
    precision: str = "fp32",
    score_threshold: float | None = None,
    tiler: Tiler | None = None,
) -> Iterator[ImagePrediction | UserError]:
    """Yield each file's prediction, or its read error. The default `tiler` is `--tile auto`."""
    with closing(load_files(detector, paths)) as images:
        yield from predict_images(
            detector,
            images,
            precision=precision,
            score_threshold=score_threshold,
            tiler=tiler or Tiler(detector),
        )


def predict_dataset(
    detector: Detector,
    dataset: Dataset,
    *,
    precision: str = "fp32",
    score_threshold: float | None = None,
    tiler: Tiler | None = None,
    quiet: bool = False,
) -> list[Detections]:
    """Return the detections in each image of `dataset`. The default `tiler` is `--tile auto`.

    Raises:
        UserError: if an image cannot be read.
    """
    results = predict_dataset_with_tile_sizes(
        detector,
        dataset,
        precision=precision,
        score_threshold=score_threshold,
        tiler=tiler,
        quiet=quiet,
    )
    return [detections for detections, _ in results]


def predict_dataset_with_tile_sizes(
    detector: Detector,
    dataset: Dataset,
    *,
    precision: str = "fp32",
    score_threshold: float | None = None,
    tiler: Tiler | None = None,
    quiet: bool = False,
) -> list[tuple[Detections, int | None]]:
    """Like `predict_dataset`, with each image's tile size, or None if it was not tiled."""
    detector = copy.copy(detector)  # shares the weights
    detector.intensity = get_intensity(detector, dataset)
    paths = map(Path, dataset.paths)
    predictions = predict_files(
        detector, paths, precision=precision, score_threshold=score_threshold, tiler=tiler
    )
    results = []
    with track_progress("image", len(dataset), quiet=quiet) as report_progress:
        for prediction in predictions:
            if isinstance(prediction, UserError):
                raise prediction
            results.append((prediction.detections, prediction.tile_size))
            report_progress(len(results), "")
    return results


def _group_into_batches(
    images: Iterable[LoadedImage | UserError], device: torch.device, max_batch_size: int | None
) -> Iterator[list[LoadedImage] | UserError]:
    """Group consecutive images of one padded size, so that no image affects another's result."""
    batch: list[LoadedImage] = []
    for image in images:
        if batch and (isinstance(image, UserError) or image.padded_size != batch[0].padded_size):
            yield batch
            batch = []
        if isinstance(image, UserError):
            yield image
            continue
        batch.append(image)
        height, width = image.padded_size
        capacity = compute_max_batch_size(device, (width, height))
        decoded_pixels = sum(math.prod(item.original_size) for item in batch)
        is_full = len(batch) >= min(capacity, max_batch_size or capacity)
        if is_full or decoded_pixels >= _MAX_QUEUED_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch
