"""The input size, crop size and scale augmentation of each domain, in each phase of a run."""

import copy
from collections.abc import Callable, Mapping

from daod.data import Dataset
from daod.dataloading.geometric import AUGMENTATIONS, Augmentation
from daod.dataloading.sampler import DomainSampler
from daod.methods import METHODS
from daod.methods.base import LABELLED_TARGET_DOMAIN, SOURCE_DOMAIN, STYLE_DOMAIN, TARGET_DOMAIN
from daod.pipelines.config import TrainConfig
from daod.pipelines.object_sizes import (
    compute_object_sizes,
    compute_scale_ratio,
    compute_small_object_scale,
    compute_small_object_size,
    have_typical_sizes,
)
from daod.utils.geometry import compute_padded_length

Phases = dict[int, list[DomainSampler]]  # the samplers of a batch, by the phase's first step

# Scale ranges, as factors on the estimate of the best scale.
_DEFAULT_SCALE_RANGE = (1 / 3, 1.25)  # of the source, before there are pseudo-labels
_MATCHED_SCALE_RANGE = (0.5, 1.25)  # of the source, around the target's object sizes
_TARGET_SCALE_RANGE = (0.45, 1.15)
_NARROW_SCALE_RATIO = 0.7  # the minimum scale over the maximum, in a student's last steps
_MIN_SCALE, _MAX_SCALE = 0.15, 3.0
_MIN_OBJECT_SIZE = 7.5  # in pixels; a mosaic turns smaller objects into ignore regions
# In a small crop, every cell of the coarsest feature map sees zero padding, and no large box is
# background. A student's last steps therefore use crops as large as a ResNet-18's receptive field.
_MAX_FINAL_CROP_SIZE = 448
_FINAL_CROP_FRACTION = 0.4
# The labelled target is in the batches of the last steps, for this many epochs. It is in at least
# the fraction of the steps, or the EMA and the decayed learning rate would cancel its effect.
_LABELLED_TARGET_EPOCHS = 50
_MIN_LABELLED_TARGET_FRACTION = 0.25


def build_phase_samplers(config: TrainConfig, datasets: Mapping[str, Dataset]) -> Phases:
    """Return the samplers that fill a batch in each phase, for the `datasets` of each domain."""
    samplers = {}
    labelled_domains = [LABELLED_TARGET_DOMAIN] if config.tgt_labelled else []
    for index, domain in enumerate([*config.list_domains(), *labelled_domains]):
        size, max_size = config.get_size_limits(domain)
        samplers[domain] = DomainSampler(
            name=domain,
            dataset=datasets[domain],
            size=size,
            max_size=max_size,
            augmentation=_build_augmentation(config, datasets, domain),
            seed=(config.seed, index),
        )
    phases = {
        step: [samplers[name] for name in names] for step, names in config.get_phases().items()
    }
    if config.tgt_labelled:
        phases = _add_labelled_target(phases, samplers[LABELLED_TARGET_DOMAIN], config)
    narrow_scale_fraction = METHODS[config.method].get_narrow_scale_fraction(config.adapt)
    if narrow_scale_fraction is None:
        return phases
    return _add_final_phases(phases, config, datasets, narrow_scale_fraction)


def _add_labelled_target(phases: Phases, sampler: DomainSampler, config: TrainConfig) -> Phases:
    """Return `phases` with `sampler` in as many of the last steps as suit its image count."""
    step_count = max(
        _LABELLED_TARGET_EPOCHS * len(sampler.dataset) / config.batch,
        _MIN_LABELLED_TARGET_FRACTION * config.steps,
    )
    start = max(int(config.steps - step_count), 0)
    return {
        step: [*samplers, sampler] if step >= start else samplers
        for step, samplers in _split_phase(phases, start).items()
    }


def _split_phase(phases: Phases, start: int) -> Phases:
    """Return a copy of `phases` in which a phase begins at step `start`."""
    return phases | {start: phases[max(step for step in phases if step <= start)]}


def _add_final_phases(
    phases: Phases,
    config: TrainConfig,
    datasets: Mapping[str, Dataset],
    narrow_scale_fraction: float,
) -> Phases:
    """Return `phases` with last steps whose scales and crops resemble those of prediction."""
    options, last_start = config.adapt, max(config.get_phases())
    size, max_size = config.get_size_limits(TARGET_DOMAIN)
    if (
        options.mosaics
        and (config.is_source_free or _compute_source_scale(config, datasets))
        and have_typical_sizes(compute_object_sizes(datasets[TARGET_DOMAIN], size, max_size))
    ):
        start = max(round((1 - narrow_scale_fraction) * config.steps), last_start)
        phases = _change_augmentation(phases, start, _narrow_scale_range)
    side = compute_padded_length(min(size, _MAX_FINAL_CROP_SIZE))
    if options.uses_crops and side > config.crop_size and (options.resize or not config.crop):
        start = max(round((1 - _FINAL_CROP_FRACTION) * config.steps), last_start)
        phases = _change_augmentation(
            phases, start, lambda augmentation: augmentation._replace(crop_size=(side, side))
        )
    return phases


def _change_augmentation(
    phases: Phases, start: int, change: Callable[[Augmentation], Augmentation]
) -> Phases:
    """Return `phases` with `change` applied to every sampler's augmentation from step `start`."""
    phases = _split_phase(phases, start)
    for step in phases:
        if step >= start:
            phases[step] = [copy.copy(sampler) for sampler in phases[step]]
            for sampler in phases[step]:
                sampler.augmentation = change(sampler.augmentation)
    return phases


def _narrow_scale_range(augmentation: Augmentation) -> Augmentation:
    """Remove the low scales, which teach that small clutter may be a downscaled object."""
    min_scale, max_scale = augmentation.scale_range
    min_scale = max(min_scale, _NARROW_SCALE_RATIO * max_scale)
    return augmentation._replace(scale_range=(min_scale, max_scale))


def _build_augmentation(
    config: TrainConfig, datasets: Mapping[str, Dataset], domain: str
) -> Augmentation:
    default = AUGMENTATIONS[config.augment]
    diversification = METHODS[config.method].get_diversification(config.adapt)
    crop_size = (compute_padded_length(config.crop_size),) * 2
    if diversification is None or not diversification.uses_crops:
        return default._replace(crop_size=crop_size if config.crop else None)
    scale_range = default.scale_range
    if domain == STYLE_DOMAIN:
        scale_range = (1.0, 1.0)
    elif diversification.mosaics:
        scale_range = _compute_mosaic_scale_range(config, datasets, domain)
    is_mosaic = diversification.mosaics or domain == STYLE_DOMAIN
    # Style transfer takes its statistics from whole crops, so they must hold no batch padding.
    return Augmentation(scale_range=scale_range, crop_size=crop_size, mosaic=is_mosaic, pad=True)


def _compute_mosaic_scale_range(
    config: TrainConfig, datasets: Mapping[str, Dataset], domain: str
) -> tuple[float, float]:
    """Return the scale range of a domain's tiles, in which its small objects stay detectable."""
    low, high = _TARGET_SCALE_RANGE
    dataset, size_limits = datasets[domain], config.get_size_limits(domain)
    if domain == SOURCE_DOMAIN:
        scale, factors = _compute_source_scale(config, datasets), _MATCHED_SCALE_RANGE
        if scale is None:
            scale = compute_small_object_scale(dataset, *size_limits, config.crop_size) or 1
            factors = _DEFAULT_SCALE_RANGE
        low, high = (min(max(scale * factor, _MIN_SCALE), _MAX_SCALE) for factor in factors)
    if small_object_size := compute_small_object_size(dataset, *size_limits):
        min_scale = min(_MIN_OBJECT_SIZE / small_object_size, _MAX_SCALE)
        low, high = max(low, min_scale), max(high, min_scale)
    return low, high


def _compute_source_scale(config: TrainConfig, datasets: Mapping[str, Dataset]) -> float | None:
    """Return the scale that gives source objects the sizes of the pseudo-labels, if any exist."""
    if TARGET_DOMAIN not in config.list_domains():
        return None
    source_sizes, target_sizes = (
        compute_object_sizes(datasets[domain], *config.get_size_limits(domain))
        for domain in (SOURCE_DOMAIN, TARGET_DOMAIN)
    )
    return compute_scale_ratio(source_sizes, target_sizes)
