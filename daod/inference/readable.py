"""Prediction on a dataset that may have unreadable images."""

import copy
from collections.abc import Iterator
from pathlib import Path

from daod.data import Dataset
from daod.detector import Detector
from daod.detector.tiling.tiler import Tiler
from daod.inference.predictor import ImagePrediction, get_intensity, predict_files
from daod.utils.errors import UserError
from daod.utils.progress import track_progress


def predict_readable(
    detector: Detector,
    dataset: Dataset,
    errors: list[UserError],
    *,
    precision: str = "fp32",
    tiler: Tiler | None = None,
) -> Iterator[ImagePrediction]:
    """Yield the prediction of each readable image, and append the others' errors to `errors`."""
    detector = copy.copy(detector)  # shares the weights
    detector.intensity = get_intensity(detector, dataset)
    results = predict_files(detector, map(Path, dataset.paths), precision=precision, tiler=tiler)
    with track_progress("image", len(dataset)) as report_progress:
        for done_count, result in enumerate(results, 1):
            if isinstance(result, UserError):
                errors.append(result)
            else:
                yield result
            report_progress(done_count, "")
