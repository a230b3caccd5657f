"""Input sizes, crops, scale ranges and anchors that follow from the object sizes."""

from dataclasses import replace

import numpy as np
import pytest

from daod.pipelines import object_sizes, pseudo_labelling
from daod.pipelines.config import resolve_settings
from daod.pipelines.samplers import build_phase_samplers
from tests.inference.support import make_dataset, make_statistics


@pytest.mark.parametrize(
    ("side", "size"), [(200, 256), (62, 256), (31, 512), (12, 1344), (2, 1984)]
)
def test_min_input_size_grows_for_small_objects(side, size):
    assert object_sizes.compute_min_input_size(make_dataset(side), 256, 1024) == size


def test_crop_size_contains_large_objects_beside_small_ones():
    dataset = make_dataset([14] * 5 + [450] * 5, (1280, 720), [0] * 5 + [1] * 5)
    size = object_sizes.compute_min_input_size(dataset, 256, 1024)
    assert size == 608
    assert object_sizes.compute_crop_size(dataset, size, 4 * size, 256) >= 450 * size / 720
    assert object_sizes.compute_small_object_scale(dataset, size, 4 * size, 256) == pytest.approx(
        1, abs=0.02
    )


def test_small_object_scale_is_at_least_one_with_missing_class():
    source, large = (
        make_statistics([400] * 8 + [60] * 8, labels=[0] * 8 + [1] * 8),
        make_dataset(400),
    )
    all_large = make_dataset(400, labels=[0] * 8 + [1] * 8)
    assert object_sizes.compute_small_object_scale(all_large, 256, 1024, 256, source=source) == 0.75
    assert object_sizes.compute_small_object_scale(large, 256, 1024, 256, source=source) == 1


def test_crop_size_contains_most_of_elongated_object():
    elongated = replace(make_dataset(9), boxes=np.array([[0, 0, 1200.0, 60]] * 8))
    assert object_sizes.compute_crop_size(elongated, 512, 2048, 256) == 416


def test_mosaic_scale_range_keeps_small_objects_above_minimum_size():
    config = resolve_settings({"src": "a", "tgt": "b"}, gpu=False).with_input_size(256)
    datasets = dict.fromkeys(config.list_domains(), make_dataset(10, size=(512, 256)))
    source, target, _ = build_phase_samplers(config, datasets)[0]
    assert min(10 * sampler.augmentation.scale_range[0] for sampler in (source, target)) > 7


@pytest.mark.parametrize(("burn_in", "start"), [(0, 300), (0.25, 300), (0.8, 400)])
def test_final_phase_narrows_scale_range_to_target_sizes(burn_in, start):
    config = resolve_settings(
        {"src": "a", "tgt": "b", "adapt": {"burn_in": burn_in}}, gpu=False
    ).with_input_size(256)
    datasets = dict.fromkeys(config.list_domains(), make_dataset(40, size=(512, 256)))
    phases = build_phase_samplers(config, datasets | {"src": make_dataset(80, size=(512, 256))})
    source, target, _ = (sampler.augmentation.scale_range for sampler in phases[start])
    assert max(phases) == start
    assert 32 < 80 * source[0] < 40 < 80 * source[1] <= 50
    assert 32 < 40 * target[0] < 40 < 40 * target[1] <= 50
    assert 80 * phases[0][0].augmentation.scale_range[0] <= 20


@pytest.mark.parametrize("target", [make_dataset(40, labels=[0]), make_dataset(range(20, 180, 20))])
def test_scale_range_stays_wide_for_unknown_or_varied_target_sizes(target):
    config = resolve_settings({"src": "a", "tgt": "b"}, gpu=False).with_input_size(256)
    datasets = dict.fromkeys(config.list_domains(), target) | {"src": make_dataset(40)}
    assert list(build_phase_samplers(config, datasets)) == [0]


@pytest.mark.parametrize(("model", "size_range"), [("r18-fpn", (16, 208)), ("r50-fpn", (16, 512))])
def test_teacher_anchors_span_student_anchors(model, size_range):
    config = resolve_settings({"src": "a", "tgt": "b", "model": model}, gpu=False).with_input_size(
        256
    )
    teacher = pseudo_labelling.build_teacher_config(config).detector
    assert (np.min(teacher.rpn.anchors.sizes), np.max(teacher.rpn.anchors.sizes)) == size_range


def test_small_object_size_uses_rare_class_but_not_single_box():
    labels = [0] * 100 + [1] * 5
    assert (
        object_sizes.compute_small_object_size(
            make_dataset([80] * 100 + [10] * 5, labels=labels), 1000, 4000
        )
        == 10
    )
    assert (
        object_sizes.compute_small_object_size(
            make_dataset([80] * 100 + [1], labels=labels[:101]), 1000, 4000
        )
        == 80
    )


def test_scale_ratio_matches_source_to_target_sizes():
    source, target = (
        object_sizes.compute_object_sizes(make_dataset(side), 500, 2000) for side in (90, 30)
    )
    assert object_sizes.compute_scale_ratio(source, target) == pytest.approx(1 / 3)
    assert object_sizes.compute_scale_ratio(source, {}) is None


def test_anchors_extend_to_small_objects_and_keep_largest_size():
    standard = ((32,), (64,), (128,), (256,), (512,))
    assert object_sizes.extend_anchors_to_small_objects(standard, 30) is None
    assert object_sizes.extend_anchors_to_small_objects(standard, 12) == [
        [12],
        [31],
        [78],
        [200],
        [512],
    ]
