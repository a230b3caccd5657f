"""Scale selection, with a simulated detector that fails outside the object sizes it trained on."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from daod.data import Dataset, Record
from daod.evaluation import Detections
from daod.evaluation.detections import EMPTY_DETECTIONS
from daod.pipelines.config import resolve_settings
from daod.pipelines.samplers import build_phase_samplers
from daod.pipelines.scale_selection import (
    estimate_teacher_size,
    select_detector_size,
)
from tests import support

IMAGE_SIZE = 256


def build_dataset(directory, object_size):
    """Return 6 images, each with one centred square object."""
    path = Path(directory, f"{object_size}.png")
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white").save(path)
    box = IMAGE_SIZE / 2 + np.array([[-1, -1, 1, 1]]) * object_size / 2
    labels, kinds = np.zeros(1, np.int64), np.zeros(1, np.uint8)
    records = [
        Record(path, index, IMAGE_SIZE, IMAGE_SIZE, box, labels, kinds) for index in range(6)
    ]
    return Dataset.from_records(records, ["a"])


def simulate_detector(monkeypatch, target, min_size, max_size):
    """Return a detector that misses smaller objects, and splits larger ones into fragments."""
    box = target.boxes[:1]

    def detect_pixels(detector, images, *_):
        object_size = (box[0, 2] - box[0, 0]) * len(images[0]) / IMAGE_SIZE
        if object_size < min_size:
            return [EMPTY_DETECTIONS] * len(images)
        boxes = box
        if object_size > max_size:
            corners = box[:, :2] + np.array([[0, 0], [2, 0], [0, 2], [2, 2]]) * np.ptp(box) / 3
            boxes = np.hstack([corners, corners + np.ptp(box) / 3])
        labels = np.zeros(len(boxes), np.int64)
        return [Detections(boxes, np.full(len(boxes), 0.9), labels)] * len(images)

    monkeypatch.setattr("daod.inference.predictor.predict_resized", detect_pixels)
    detector = support.build_test_detector(classes=["a"])
    detector.config = detector.config.with_size(IMAGE_SIZE)
    return detector


@pytest.mark.parametrize("scale", [0.4, 0.5, 1, 1.3, 2])
def test_teacher_size_stays_within_trained_scales(tmp_path, monkeypatch, scale):
    source, target = build_dataset(tmp_path, 60), build_dataset(tmp_path, 60 * scale)
    detector = simulate_detector(monkeypatch, target, min_size=24, max_size=75)
    size = estimate_teacher_size(
        detector,
        source=source,
        source_size_limits=(IMAGE_SIZE, 4 * IMAGE_SIZE),
        source_scale_range=(0.4, 1.25),
        target=target,
        crop=320,
        precision="fp32",
    )
    assert 28 <= 60 * scale * size / IMAGE_SIZE <= 75


@pytest.mark.parametrize(("object_size", "expected"), [(30, 512), (60, 256), (120, 128)])
def test_detector_size_maximises_agreement_with_pseudo_labels(
    tmp_path, monkeypatch, object_size, expected
):
    target = build_dataset(tmp_path, object_size)
    detector = simulate_detector(monkeypatch, target, min_size=50, max_size=70)
    assert select_detector_size(detector, target, "fp32") == expected


@pytest.mark.parametrize("mosaics", [False, True])
def test_sampler_tiles_images_only_with_mosaics(tmp_path, mosaics):
    settings = {"src": "a", "tgt": "b", "crop": 512, "adapt": {"mosaics": mosaics}}
    config = resolve_settings(settings, gpu=False).with_input_size(IMAGE_SIZE)
    datasets = dict.fromkeys(config.list_domains(), build_dataset(tmp_path, 40))
    for sampler in build_phase_samplers(config, datasets)[0][:2]:
        examples = [sampler(position)[0] for position in range(8)]
        assert {example.pixels.shape for example in examples} == {(512, 512, 3)}
        assert all((len(example.boxes) > 1) == mosaics for example in examples)


@pytest.mark.parametrize(("target_size", "expected"), [(256, 256), (352, 352), (1024, 448)])
def test_final_phase_crops_cover_input_size(tmp_path, target_size, expected):
    config = resolve_settings(
        {"src": "a", "tgt": "b", "target_size": target_size}, gpu=False
    ).with_input_size(256)
    phases = build_phase_samplers(
        config, dict.fromkeys(config.list_domains(), build_dataset(tmp_path, 40))
    )
    assert list(phases) == [0, 300]
    assert {sampler(0)[0].pixels.shape[:2] for sampler in phases[0]} == {(256, 256)}
    assert {sampler(0)[0].pixels.shape[:2] for sampler in phases[300]} == {(expected, expected)}


def test_detector_size_ignores_small_objects_without_pseudo_labels(tmp_path, monkeypatch):
    target = build_dataset(tmp_path, 60)

    def detect_pixels(detector, images, *_):
        boxes = np.array([target.boxes[0], [0, 0, 20, 20], [236, 0, 256, 20]])
        detections = Detections(boxes, np.array([0.8, 0.9, 0.9]), np.zeros(3, np.int64))
        return [detections.select(slice(3 if len(images[0]) == IMAGE_SIZE else 1))] * len(images)

    detector = simulate_detector(monkeypatch, target, min_size=0, max_size=IMAGE_SIZE)
    monkeypatch.setattr("daod.inference.predictor.predict_resized", detect_pixels)
    assert select_detector_size(detector, target, "fp32") == IMAGE_SIZE
