"""Test-time augmentation: detections in several views of each image, and weighted box fusion.

V is the number of views.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from daod.data import Dataset, read_image
from daod.detector import BaseDetectorConfig, Detector, PaddedDetections
from daod.detector.ensemble.fusion import fuse_padded_detections
from daod.detector.ensemble.views import compute_size_ranges
from daod.evaluation import Detections
from daod.evaluation.detections import EMPTY_DETECTIONS, concatenate_detections
from daod.inference.predictor import LoadedImage, get_intensity, predict_images
from daod.runtime import distributed
from daod.utils.errors import UserError
from daod.utils.geometry import flip_boxes, resize_image, scale_size
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch
from daod.utils.progress import track_progress


class View(NamedTuple):
    scale: float = 1.0  # a factor on the detector's input size
    flip: bool = False  # horizontally


def get_scale_pair(scale: float = 1.0) -> tuple[View, View]:
    """Return two views half an octave apart. Fusing them halves the score of one scale's errors."""
    return View(scale), View(scale / 2**0.5, flip=True)


def get_tta_views(detector: Detector) -> tuple[View, View]:
    """Return a teacher's views: the input image, and a flipped copy at the backbone's scale."""
    return View(), View(detector.backbone.tta_scale, flip=True)


def predict_with_tta(
    detector: Detector,
    dataset: Dataset,
    views: Sequence[View],
    precision: str = "fp32",
    *,
    quiet: bool = True,
) -> list[Detections]:
    """Return each image's detections in its own pixels, fused over `views`.

    The images are sharded across the ranks. An unreadable image gets no detections.
    """

    def predict_shard(shard: Dataset) -> list[Detections]:
        results = []
        with track_progress("image", len(shard), quiet=quiet) as report_progress:
            per_image = _predict_views(detector, shard, views, precision)
            for per_view, image_size in zip(per_image, shard.sizes, strict=True):
                size_ranges = _compute_size_ranges(detector.config, image_size, views)
                results.append(fuse_detections(per_view, size_ranges))
                report_progress(len(results), "")
        return results

    return distributed.map_across_ranks(predict_shard, dataset)


def _predict_views(
    detector: Detector, dataset: Dataset, views: Sequence[View], precision: str
) -> Iterator[list[Detections]]:
    """Yield each image's detections per view, in the original image's coordinates."""
    intensity = get_intensity(detector, dataset)

    def load_views(index: int) -> Sequence[LoadedImage | UserError]:
        path = Path(dataset.paths[index])
        width, height = dataset.sizes[index]
        input_size = detector.config.compute_input_size(width, height)
        sizes = [scale_size(input_size, view.scale) for view in views]
        max_width, max_height = max(sizes)
        try:
            image = read_image(path, min_size=(2 * max_width, 2 * max_height), intensity=intensity)
        except UserError as error:
            return [error] * len(views)
        loaded_views = []
        for view, size in zip(views, sizes, strict=True):
            pixels = resize_image(image, size)
            pixels = pixels[:, ::-1] if view.flip else pixels
            loaded_views.append(LoadedImage(path, image, pixels, (width, height)))
        return loaded_views

    with closing(map_with_prefetch(load_views, range(len(dataset)), THREAD_COUNT)) as per_image:
        images = itertools.chain.from_iterable(per_image)
        # Rounding depends on the batch size, and the result must not depend on the sharding.
        results = predict_images(detector, images, precision=precision, max_batch_size=1)
        for width, _ in dataset.sizes:
            per_view = []
            for view in views:
                result = next(results)
                if isinstance(result, UserError):
                    per_view.append(EMPTY_DETECTIONS)
                    continue
                boxes, scores, labels = result.detections
                boxes = flip_boxes(boxes, width) if view.flip else boxes
                per_view.append(Detections(boxes.astype(float), scores.astype(float), labels))
            yield per_view


def _compute_size_ranges(
    config: BaseDetectorConfig, image_size: np.ndarray, views: Sequence[View]
) -> Tensor | None:
    """Return [V, 2], the object sizes in the image's pixels that each view can detect."""
    scale = min(config.size / image_size.min(), config.max_size / image_size.max())
    return compute_size_ranges(config, [float(scale * view.scale) for view in views])


def fuse_detections(
    views: Sequence[Detections],
    size_ranges: Tensor | None = None,
    *,
    class_weights: np.ndarray | None = None,
) -> Detections:
    """Apply `fuse_padded_detections` to one image's detections in each of `views`."""
    count = sum(len(view.scores) for view in views)
    if not count:
        return EMPTY_DETECTIONS
    fused = fuse_padded_detections(
        [_pad_detections(view) for view in views],
        count,
        class_weights=None if class_weights is None else torch.from_numpy(class_weights),
        size_ranges=size_ranges,
    )
    return Detections(*(field[0, : fused.counts[0]].numpy() for field in fused[:3]))


def _pad_detections(detections: Detections) -> PaddedDetections:
    """Return a batch of one image in fp64, with one row of padding so that it is never empty."""
    padding = Detections(np.zeros((1, 4)), np.zeros(1), np.zeros(1, np.int64))
    fields = concatenate_detections([detections, padding])
    boxes, scores, labels = (torch.from_numpy(field)[None] for field in fields)
    return PaddedDetections(boxes, scores, labels, torch.tensor([len(detections.scores)]))
