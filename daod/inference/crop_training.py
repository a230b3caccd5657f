"""Fitting an ensemble's crop classifier on the source's boxes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from daod.data import Dataset, Kind, Record, read_image
from daod.detector import Features
from daod.detector.ensemble.crop_classifier import CropClassifier, group_objects
from daod.detector.ensemble.model import Ensemble
from daod.evaluation import Detections
from daod.evaluation.detections import compute_overlaps
from daod.inference.predictor import LoadedImage, extract_image_features, get_intensity
from daod.runtime import distributed
from daod.runtime.device import autocast
from daod.utils.errors import UserError
from daod.utils.geometry import resize_image
from daod.utils.progress import track_progress

_OBJECT_COUNT = 1600  # in all classes
_MIN_OBJECTS_PER_CLASS, _MAX_OBJECTS_PER_CLASS = 20, 200
_BACKGROUND_PROBABILITY = 0.5  # of proposing a background box for a sampled object
_MAX_BACKGROUND_IOU = 0.3
_WEIGHT_DECAY = 5e-5
_LOGIT_SCALE = 2.0  # weight decay makes the fitted probabilities too flat
_MAX_ITERATIONS = 100


def sample_crops(source: Dataset, seed: int) -> Dataset:
    """Return the images with a class-balanced sample of their objects, and background boxes.

    The background has the label 0, and the class `i` the label `i + 1`.
    """
    generator = np.random.default_rng(seed)
    class_count = len(source.classes)
    count = min(max(_OBJECT_COUNT // class_count, _MIN_OBJECTS_PER_CLASS), _MAX_OBJECTS_PER_CLASS)
    is_sampled = np.zeros(len(source.boxes), bool)
    for label in range(class_count):
        indices = np.flatnonzero((source.labels == label) & (source.kinds == Kind.OBJECT))
        is_sampled[generator.permutation(indices)[:count]] = True
    records = []
    for index in np.unique(source.box_image_indices[is_sampled]).tolist():
        record = source[index]
        is_kept = is_sampled[source.offsets[index] : source.offsets[index + 1]]
        background = _sample_background(record, record.boxes[is_kept], generator)
        labels = np.append(record.labels[is_kept] + 1, np.zeros(len(background), np.int64))
        boxes = np.concatenate([record.boxes[is_kept], background])
        records.append(
            replace(record, boxes=boxes, labels=labels, kinds=np.zeros(len(boxes), "u1"))
        )
    return Dataset.from_records(records, ("", *source.classes), intensity=source.intensity)


def _sample_background(
    record: Record, objects: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return boxes that overlap no annotation well: parts of `objects`, and their surroundings."""
    objects = objects[generator.random(len(objects)) < _BACKGROUND_PROBABILITY]
    count, image_size = len(objects), np.array([record.width, record.height])
    sides: np.ndarray = objects[:, 2:] - objects[:, :2]
    near_centres: np.ndarray = objects[:, :2] + generator.random((count, 2)) * sides
    far_centres: np.ndarray = generator.random((count, 2)) * image_size
    centres: np.ndarray = np.where(generator.random((count, 1)) < 0.5, near_centres, far_centres)
    log_scales: np.ndarray = generator.uniform(-1.1, 0.7, (count, 1))
    log_scales = log_scales + generator.uniform(-0.4, 0.4, (count, 2))
    half_sides: np.ndarray = sides * np.exp(log_scales) / 2
    boxes: np.ndarray = np.hstack([centres - half_sides, centres + half_sides])
    boxes = boxes.clip(0, np.tile(image_size, 2))
    unlabelled = replace(record, labels=np.zeros_like(record.labels))
    overlaps = compute_overlaps(Detections(boxes, np.ones(count), np.zeros(count, int)), unlabelled)
    return boxes[overlaps.max(1, initial=0) < _MAX_BACKGROUND_IOU]


def fit_logistic_regression(features: Tensor, labels: Tensor, label_count: int) -> Tensor:
    """Return the weights [L, F + 1] of a multinomial logistic regression, with the bias last."""
    inputs = F.pad(features.double(), (0, 1), value=1)
    weights = inputs.new_zeros(label_count, inputs.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(inputs @ weights.T, labels) + _WEIGHT_DECAY * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach().float()


def detect_objects(
    ensemble: Ensemble, images: Dataset, object_count: int, precision: str
) -> list[tuple[Tensor, Tensor]]:
    """Return the boxes [N, 4] and scores [N, K + 1] of the members' top objects in each image."""

    def detect(features: Features, record: Record) -> tuple[Tensor, Tensor]:
        detections = ensemble.fuse_members(features, ensemble.get_detection_limit())
        boxes, class_scores, _ = group_objects(detections, len(ensemble.classes), object_count)
        return (boxes[0] / _get_box_scales(features, record)).cpu(), class_scores[0].cpu()

    empty = torch.zeros(0, 4), torch.zeros(0, len(ensemble.classes) + 1)
    return _map_images(detect, ensemble, images, precision, empty)


def compute_class_confusion(class_scores: Tensor) -> float:
    """Return the fraction of the scores [N, K + 1] that is not on each object's top class."""
    scores = class_scores[:, 1:]
    return 1 - float(scores.amax(1).sum() / scores.sum()) if scores.any() else 0.0


def extract_box_features(
    classifier: CropClassifier, ensemble: Ensemble, dataset: Dataset, precision: str
) -> tuple[Tensor, Tensor]:
    """Return the features [N, F] and the labels [N] of the boxes in the readable images."""

    def extract(features: Features, record: Record) -> tuple[Tensor, Tensor]:
        boxes = torch.tensor(record.boxes, dtype=torch.float32, device=ensemble.device)
        boxes = boxes * _get_box_scales(features, record)
        crop_features = classifier.extract_crop_features(features.maps[0], boxes[None])
        return crop_features[0].cpu(), torch.tensor(record.labels)

    empty = torch.zeros(0, classifier.head.in_features), torch.zeros(0, dtype=torch.int64)
    features, labels = zip(*_map_images(extract, ensemble, dataset, precision, empty), strict=True)
    return torch.cat(features), torch.cat(labels)


@torch.no_grad()
def fit_crop_classifier(
    classifier: CropClassifier, ensemble: Ensemble, source: Dataset, *, seed: int, precision: str
) -> None:
    """Set the head of `classifier`, which is on the device of `ensemble`."""
    features, labels = extract_box_features(
        classifier, ensemble, sample_crops(source, seed), precision
    )
    mean = features.mean(0)
    weights = distributed.run_on_main_process(
        lambda: fit_logistic_regression(features - mean, labels, classifier.head.out_features)
    )
    weights = _LOGIT_SCALE * weights
    classifier.head.weight.copy_(weights[:, :-1])
    classifier.head.bias.copy_(weights[:, -1] - weights[:, :-1] @ mean)


def _get_box_scales(features: Features, record: Record) -> Tensor:
    """Return the factors [4] from the pixels of `record` to those of its resized image."""
    resized_size = features.image_sizes[0].flip(0)
    return (resized_size / resized_size.new_tensor([record.width, record.height])).repeat(2)


def _map_images[T](
    function: Callable[[Features, Record], T],
    ensemble: Ensemble,
    dataset: Dataset,
    precision: str,
    default: T,
) -> list[T]:
    """Apply `function` to each image at the ensemble's input size, or `default` if unreadable."""
    intensity = get_intensity(ensemble, dataset)

    @torch.no_grad()
    def process_image(record: Record) -> T:
        size = ensemble.config.compute_input_size(record.width, record.height)
        try:
            image = read_image(Path(record.path), min_size=size, intensity=intensity)
        except UserError:
            return default
        loaded = LoadedImage(record.path, image, resize_image(image, size), image.size)
        with autocast(ensemble.device, precision):
            return function(extract_image_features(ensemble, loaded), record)

    def process_shard(shard: Dataset) -> list[T]:
        results = []
        with track_progress("image", len(shard)) as report_progress:
            for record in shard:
                results.append(process_image(record))
                report_progress(len(results), "")
        return results

    return distributed.map_across_ranks(process_shard, dataset)
