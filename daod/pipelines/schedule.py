"""The cost model of a run's stages, for --time-budget and for the estimate of the remaining time.

Costs are in reference seconds: the time on one AMD Zen 3 core. `Calibration` converts them to this
machine's seconds. Work that depends on a later result is counted as if it were needed.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from daod.data import Dataset
from daod.methods import METHODS
from daod.methods.base import SOURCE_DOMAIN, STYLE_DOMAIN, TARGET_DOMAIN
from daod.methods.self_training import EMA_TEACHER
from daod.pipelines.config import TrainConfig
from daod.pipelines.domains import Domains
from daod.pipelines.teacher_names import list_detector_teachers

# Reference seconds per megapixel of a training step. Calibration corrects each model's value.
_TRAINING_SECONDS = {"tiny-fpn": 0.6, "r18-fpn": 1.6, "dinov2": 3.3}
_DEFAULT_TRAINING_SECONDS = 5.0
_INFERENCE_FRACTION = 0.35  # of the time that training takes on the same pixels
_TEACHER_SECONDS = 2.5  # per megapixel of inference with DINOv2 or DETR
_MIN_INFERENCE_SECONDS = 0.015  # per image on any machine: decoding and kernel launches

# With `adapt.resize`, small pseudo-labels enlarge the target's input size and the student's crops.
_UPSCALING_FACTOR = 2.0  # on the time of the student and the baseline
_MAX_UPSCALED_CROP_SIZE = 448  # a crop of this size or more is not enlarged

_FROZEN_TRUNK_MODEL = "dinov2"
_CACHED_STEP_FRACTION = 0.21  # of the time of a step that computes the trunk's features
_CACHE_GROUP_SIZE = 112  # the approximate number of steps before the first cache hit

_OUTSIDE_TEACHER_MEGAPIXELS = 0.21  # per source image: DETR at half of its input size
_MAX_OUTSIDE_TEACHER_MEGAPIXELS = 2.2  # per target image: its views at its full input size
LABELLING_COST_RATIO = 0.6  # the teacher's pixels, to those of all of the student's steps
_CLASSIFIER_MEGAPIXELS = 0.45  # per image, as `Ensemble.compute_cost` counts the crops
_CLASSIFIER_SECONDS_PER_OBJECT = 0.18
_CLASSIFIER_OBJECTS_PER_CLASS, _CLASSIFIER_OBJECT_COUNT = 200, 1600
_MODEL_IO_SECONDS = 4.0  # to load and save a large teacher
_SCORED_IMAGE_COUNT = 48
_SAMPLED_IMAGE_COUNT = 16  # for a teacher's input size, and for the class confusion
_PYRAMID_AREA = 4.4  # of the views that select a teacher's input size, in input images
_SIZE_SEARCH_IMAGE_COUNT = 250  # the area of the views that select the baseline's input size


class Cost(NamedTuple):
    """`quantity` training steps or inference images, of `seconds` reference seconds each.

    Attributes:
        config: the config of the model that runs, or None for a teacher.
    """

    quantity: float
    seconds: float
    config: TrainConfig | None = None
    is_training: bool = False


class Calibration:
    """The ratios of measured seconds to reference seconds, by method and model."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, float]] = {}

    @property
    def has_measurements(self) -> bool:
        return bool(self._totals)

    def add_measurement(self, config: TrainConfig, seconds: float, reference: float) -> None:
        """Record that training steps of `reference` reference seconds took `seconds`."""
        key = config.method, config.model
        total_seconds, total_reference = self._totals.get(key, (0.0, 0.0))
        self._totals[key] = total_seconds + seconds, total_reference + reference

    def estimate_seconds(self, costs: Iterable[Cost]) -> float:
        """Return this machine's time for `costs`. It needs at least one measurement."""
        total = 0.0
        for cost in costs:
            min_seconds = 0 if cost.is_training else _MIN_INFERENCE_SECONDS
            total += cost.quantity * max(cost.seconds * self._get_ratio(cost.config), min_seconds)
        return total

    def _get_ratio(self, config: TrainConfig | None) -> float:
        """Return the ratio for the same method and model, else the same model, else all models."""
        totals = list(self._totals.values())
        if config and (config.method, config.model) in self._totals:
            totals = [self._totals[config.method, config.model]]
        elif config:
            totals = [
                x for (_, model), x in self._totals.items() if model == config.model
            ] or totals
        return sum(seconds for seconds, _ in totals) / sum(reference for _, reference in totals)


def estimate_step_seconds(config: TrainConfig, domains: Domains) -> float:
    """Return the reference seconds of a training step that uses no cached features."""
    diversification = METHODS[config.method].get_diversification(config.adapt)
    domain = TARGET_DOMAIN if config.is_source_free else SOURCE_DOMAIN
    megapixels = _compute_megapixels(config, domains, domain)
    if config.crop or (diversification and diversification.uses_crops):
        megapixels = config.crop_size**2 / 1e6
    phases = config.get_phases().values()
    domain_count = max(len(set(names) - {STYLE_DOMAIN}) for names in phases)
    return domain_count * config.batch * megapixels * _get_training_seconds(config)


def estimate_training_cost(config: TrainConfig, domains: Domains) -> list[Cost]:
    """Return the cost of `config.steps` steps, in their order."""
    cost = Cost(config.steps, estimate_step_seconds(config, domains), config, is_training=True)
    if config.model != _FROZEN_TRUNK_MODEL:
        return [cost]
    miss_count = math.ceil(config.steps / getattr(config.adapt, "reuse_count", 1))
    first_count = min(miss_count, _CACHE_GROUP_SIZE)
    later_count = config.steps - first_count
    later_weight = miss_count - first_count + (config.steps - miss_count) * _CACHED_STEP_FRACTION
    later_seconds = cost.seconds * later_weight / max(later_count, 1)
    return [
        cost._replace(quantity=first_count),
        cost._replace(quantity=later_count, seconds=later_seconds),
    ]


def estimate_resizing_cost(config: TrainConfig, domains: Domains) -> list[Cost]:
    """Return the cost of selecting the input size of a trained teacher."""
    count = min(_SAMPLED_IMAGE_COUNT, len(domains.datasets[TARGET_DOMAIN]))
    return [_estimate_inference_cost(config, domains, _PYRAMID_AREA * count)]


def estimate_assessment_cost(config: TrainConfig, image_count: int) -> list[Cost]:
    """Return the cost of running each outside teacher on `image_count` source images."""
    teacher_count = len(list_detector_teachers(config.adapt))
    return [
        Cost(teacher_count, _MODEL_IO_SECONDS),
        Cost(teacher_count * image_count, _OUTSIDE_TEACHER_MEGAPIXELS * _TEACHER_SECONDS),
    ]


def estimate_building_cost(config: TrainConfig, domains: Domains, image_count: int) -> list[Cost]:
    """Return the cost of weighting the teachers on `image_count` images, and of the classifier."""
    costs = []
    if list_detector_teachers(config.adapt):
        costs += [
            Cost(1, _MODEL_IO_SECONDS),
            Cost(image_count, _estimate_member_seconds(config, domains)),
            Cost(2 * _SAMPLED_IMAGE_COUNT, _OUTSIDE_TEACHER_MEGAPIXELS * _TEACHER_SECONDS),
        ]
    if _may_fit_classifier(config, domains):
        object_count = min(
            _CLASSIFIER_OBJECTS_PER_CLASS * len(domains.classes),
            _CLASSIFIER_OBJECT_COUNT,
            len(domains.datasets[SOURCE_DOMAIN].boxes),
        )
        costs += [
            Cost(_SAMPLED_IMAGE_COUNT, _estimate_ensemble(config, domains)[0]),
            Cost(object_count, _CLASSIFIER_SECONDS_PER_OBJECT),
        ]
    return costs


def estimate_source_free_cost(
    config: TrainConfig, domains: Domains, image_count: int
) -> list[Cost]:
    """Return the cost of sizing the --init model and assessing the teachers, without a source."""
    search_count = 2 * _SIZE_SEARCH_IMAGE_COUNT if config.adapt.resize else 0
    return [
        _estimate_inference_cost(config, domains, search_count + 2 * image_count),
        *estimate_assessment_cost(config, image_count),
    ]


def estimate_labelling_cost(config: TrainConfig, domains: Domains) -> list[Cost]:
    """Return the cost of the first pseudo-labels, and of the teacher's label-free score."""
    options, count = config.adapt, _estimate_labelled_count(config, domains)
    teacher_count = count
    if options.select_teacher or options.rounds > 1:
        teacher_count += _estimate_scored_count(config, count)
    costs = [Cost(teacher_count, _estimate_ensemble(config, domains)[0])]
    if options.baseline_steps:
        search_count = _SIZE_SEARCH_IMAGE_COUNT * min(count / 24, 1) if options.resize else 0
        image_count = 2 * count * _get_upscaling_factor(config) + search_count
        costs.append(_estimate_inference_cost(config, domains, image_count))
    return costs


def estimate_round_cost(
    config: TrainConfig, round_config: TrainConfig, domains: Domains, round_number: int
) -> list[Cost]:
    """Return the cost of a student's round: training, scoring and any refreshed pseudo-labels."""
    count = _estimate_labelled_count(config, domains)
    image_count = 3 * _estimate_scored_count(config, count) + (2 * count if round_number > 1 else 0)
    costs = [
        *estimate_training_cost(round_config, domains),
        _estimate_inference_cost(config, domains, image_count),
    ]
    return [cost._replace(seconds=cost.seconds * _get_upscaling_factor(config)) for cost in costs]


def estimate_selection_cost(config: TrainConfig, domains: Domains) -> list[Cost]:
    """Return the cost of measuring the latency of the candidates that contain the teacher."""
    if not config.adapt.select_teacher:
        return []
    return [Cost(1, _MODEL_IO_SECONDS), Cost(6, _estimate_ensemble(config, domains)[0])]


def _get_upscaling_factor(config: TrainConfig) -> float:
    if not config.adapt.resize or config.adapt.teacher == EMA_TEACHER:
        return 1.0
    return min(max((_MAX_UPSCALED_CROP_SIZE / config.crop_size) ** 2, 1.0), _UPSCALING_FACTOR)


def _get_training_seconds(config: TrainConfig) -> float:
    return _TRAINING_SECONDS.get(config.model, _DEFAULT_TRAINING_SECONDS)


def _compute_megapixels(config: TrainConfig, domains: Domains, domain: str) -> float:
    """Return the area of a typical resized image of `domain`."""
    dataset: Dataset = domains.datasets[domain]
    size, max_size = config.get_size_limits(domain)
    aspect_ratio = float(np.median(dataset.sizes.max(1) / dataset.sizes.min(1)))
    return min(size, max_size / aspect_ratio) ** 2 * aspect_ratio / 1e6


def _get_inference_seconds(model: str) -> float:
    """Return the reference seconds per megapixel of inference."""
    if model == _FROZEN_TRUNK_MODEL or model not in _TRAINING_SECONDS:
        return _TEACHER_SECONDS
    return _INFERENCE_FRACTION * _TRAINING_SECONDS[model]


def _estimate_inference_cost(config: TrainConfig, domains: Domains, image_count: float) -> Cost:
    """Return the cost of running the model of `config` on `image_count` target images."""
    megapixels = _compute_megapixels(config, domains, TARGET_DOMAIN)
    return Cost(image_count, megapixels * _get_inference_seconds(config.model), config)


def _estimate_member_seconds(config: TrainConfig, domains: Domains) -> float:
    """Return the reference seconds of one view of the trained teacher, or 0 without one."""
    if config.adapt.teacher in ("", EMA_TEACHER):
        return 0.0
    megapixels = _compute_megapixels(config, domains, TARGET_DOMAIN)
    return megapixels * _get_inference_seconds(config.adapt.teacher)


def _may_fit_classifier(config: TrainConfig, domains: Domains) -> bool:
    return bool(config.adapt.classifier) and len(domains.classes) > 1


def _estimate_ensemble(config: TrainConfig, domains: Domains) -> tuple[float, float]:
    """Return the reference seconds and the megapixels of all teachers on one image."""
    megapixels = _MAX_OUTSIDE_TEACHER_MEGAPIXELS * len(list_detector_teachers(config.adapt))
    megapixels += _CLASSIFIER_MEGAPIXELS * _may_fit_classifier(config, domains)
    seconds = megapixels * _TEACHER_SECONDS
    if member_seconds := _estimate_member_seconds(config, domains):  # two views
        seconds += 2 * member_seconds
        megapixels += 2 * _compute_megapixels(config, domains, TARGET_DOMAIN)
    return seconds, megapixels


def _estimate_labelled_count(config: TrainConfig, domains: Domains) -> float:
    """Return the approximate number of target images that get pseudo-labels."""
    options, target_count = config.adapt, len(domains.datasets[TARGET_DOMAIN])
    _, megapixels = _estimate_ensemble(config, domains)
    if not megapixels:
        return target_count
    steps = config.steps * (1 + (options.rounds - 1) * options.round_steps)
    trained_megapixels = steps * 2 * config.batch * config.crop_size**2 / 1e6
    count = LABELLING_COST_RATIO * trained_megapixels / megapixels
    return min(max(count, _SAMPLED_IMAGE_COUNT), target_count)


def _estimate_scored_count(config: TrainConfig, labelled_count: float) -> float:
    """Return the number of images of a label-free score. A small holdout is not split off."""
    holdout_count = config.adapt.holdout * labelled_count
    return min(holdout_count if holdout_count >= 8 else labelled_count, _SCORED_IMAGE_COUNT)
