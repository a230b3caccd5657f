"""The implementation and the result of `Detector.predict`."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from daod.detector.batching import convert_to_detections
from daod.detector.inputs import ImageInput, convert_input, pad_images, prepare_input
from daod.detector.tiling.tiler import Tiler

if TYPE_CHECKING:
    from daod.detector.protocol import Detector

_BATCH_SIZES = {"cpu": 8, "cuda": 16}  # so that a long list of paths needs bounded memory


class Prediction(dict[str, Tensor]):
    """One image's "boxes", "scores" and "labels", as torchvision returns them.

    The class names are an attribute, so that every value of the dict remains a tensor.
    """

    classes: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label - 1] for label in self["labels"].tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an `OrderedDict` with `names`, which `torch.load` accepts by default."""
        return OrderedDict, (), {"names": self.names}, None, iter(self.items())


def predict_inputs(
    detector: "Detector",
    images: Sequence[ImageInput],
    *,
    precision: str,
    score_threshold: float | None,
    tile: str | int,
) -> list[Prediction]:
    """See `Detector.predict`."""
    tiler = Tiler(detector, tile)
    min_score = detector.config.get_score_threshold()
    if score_threshold is not None:
        min_score = min(min_score, score_threshold)
    predictions = []
    for batch in itertools.batched(images, _BATCH_SIZES.get(detector.device.type, 1)):
        inputs = [
            prepare_input(image, detector.config, detector.intensity, detector.device)
            for image in batch
        ]
        resized_images, original_sizes = zip(*inputs, strict=True)
        results = detector.predict_batch(
            *pad_images(resized_images),
            torch.tensor(original_sizes),
            precision=precision,
            score_threshold=min_score,
        )
        for image, (height, width), result in zip(batch, original_sizes, results, strict=True):
            if tiler.may_tile((width, height)):
                [whole] = convert_to_detections([result])
                rgb = convert_input(image, detector.intensity)
                merged, _ = tiler.predict_image(detector, rgb, whole, precision, min_score)
                fields = merged._replace(labels=merged.labels + 1)._asdict()
                result = {key: torch.tensor(x, device=detector.device) for key, x in fields.items()}
            predictions.append(_apply_thresholds(detector, result, score_threshold))
    return predictions


def _apply_thresholds(
    detector: "Detector", result: dict[str, Tensor], score_threshold: float | None
) -> Prediction:
    scores = result["scores"]
    if score_threshold is None:
        thresholds = scores.new_tensor(detector.get_class_thresholds(None, default=0))
        keep = scores >= thresholds[result["labels"] - 1]
    else:
        keep = scores > score_threshold
    prediction = Prediction({key: values[keep] for key, values in result.items()})
    prediction.classes = detector.classes
    return prediction
