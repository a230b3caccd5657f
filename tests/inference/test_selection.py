"""The ranking of unlabelled images."""

import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from daod.evaluation.detections import EMPTY_DETECTIONS
from daod.inference.selection import ImageSummary, rank_images
from tests.inference.support import make_detections


def make_image(seed, brightness=128):
    noise = np.random.default_rng(seed).integers(-40, 40, (12, 16, 3))
    image = Image.fromarray((brightness + noise).astype(np.uint8))
    return image.resize((320, 240), Image.Resampling.BICUBIC)


def summarize(image, scores=(0.5,), label=0):
    rows = [(10, 10, 50, 50, score, label) for score in scores]
    return ImageSummary.from_image(image, make_detections(*rows) if rows else EMPTY_DETECTIONS)


def rank_indices(images, count, labelled=()):
    return [image.image_index for image in rank_images(images, 2, count, labelled)]


def test_uncertain_image_outranks_confident_and_empty_ones():
    scores = [(0.99, 0.99), (), (0.5, 0.6), (0.99, 0.98)]
    images = [summarize(make_image(seed), values) for seed, values in enumerate(scores)]
    assert rank_indices(images, 1) == [2]


def test_selection_covers_a_small_cluster():
    bright = [summarize(make_image(seed, 200)) for seed in range(30)]
    dark = [summarize(make_image(seed, 50), (0.75,)) for seed in range(30, 36)]
    assert [index >= 30 for index in rank_indices(bright + dark, 2)] == [False, True]
    assert rank_indices(bright[1:] + dark, 1, labelled=bright[:1])[0] >= 29


def test_near_duplicates_come_last_and_identical_images_never():
    original, buffer = make_image(0), io.BytesIO()
    original.save(buffer, "JPEG", quality=40)
    variants = [
        original,
        original.copy(),
        Image.open(buffer),
        original.crop((4, 3, 320, 240)),
        ImageEnhance.Brightness(original).enhance(0.6),
    ]
    images = [summarize(image, (0.5,) * 9) for image in variants]
    images += [summarize(make_image(seed), (0.99,)) for seed in (1, 2)]
    ranked = rank_images(images, 2, 10)
    assert [image.is_near_duplicate for image in ranked] == [False] * 3 + [True] * 3
    assert {image.image_index for image in ranked[1:3]} == {5, 6}


@pytest.mark.filterwarnings("error")
def test_blank_images_without_detections_are_ranked():
    images = [summarize(Image.new("RGB", (8, 8), (value,) * 3), ()) for value in (0, 0, 90)]
    assert sorted(rank_indices(images, 3)) == [0, 2]
    assert rank_indices(images[:1], 3) == [0]
