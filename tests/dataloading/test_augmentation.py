"""Geometric and photometric augmentation."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as tv

from daod.dataloading.batch import Example
from daod.dataloading.geometric import build_mosaic, resize_crop_flip
from daod.dataloading.photometric import (
    apply_photometric_augmentation,
    erase_random_rectangles,
    mask_random_blocks,
    sample_photometric_parameters,
    transfer_style,
)
from tests import support


@pytest.mark.parametrize("scale", [0.6, 1.0, 1.25])
def test_resize_crop_flip_keeps_boxes_on_objects(scale):
    pixels = np.zeros((100, 150, 3), np.uint8)
    pixels[20:70, 10:60] = 255
    example = Example(pixels, np.array([[10.0, 20, 60, 70]]), np.array([2]))
    is_on_left = []
    for seed in range(20):
        augmented = resize_crop_flip(example, (120, 80), scale, np.random.default_rng(seed))
        rows, columns = np.nonzero(augmented.pixels[..., 0] > 127)
        extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(augmented.boxes[0], extent, atol=0.51)
        assert augmented.pixels.shape[:2] == (round(80 * min(scale, 1)), round(120 * min(scale, 1)))
        is_on_left.append(extent[0] < augmented.pixels.shape[1] / 4)
    assert 0 < sum(is_on_left) < 20


def test_resize_crop_flip_ignores_truncated_and_drops_cropped_objects():
    example = Example(np.zeros((10, 100, 3), np.uint8), np.array([[0.0, 0, 20, 10]]), np.array([1]))
    outcomes = {
        tuple(resize_crop_flip(example, (100, 10), 1.4, np.random.default_rng(seed)).labels)
        for seed in range(50)
    }
    assert outcomes == {(1,), (-1,), ()}


def test_photometric_augmentation_matches_torchvision():
    batch = support.make_batch(3)
    batch = batch._replace(images=0.3 + 0.3 * batch.images)
    for image, (height, width) in zip(batch.images, batch.image_sizes, strict=True):
        image[:, height:], image[:, :, width:] = 0, 0
    parameters = torch.tensor([[1.2, 0.7, 1.3, 0], [0.8, 1.3, 0, 0], [1, 1, 1, 1.2]])
    actual = apply_photometric_augmentation(batch, parameters).images
    for index, (brightness, contrast, saturation, _) in enumerate(parameters[:2].tolist()):
        height, width = batch.image_sizes[index]
        expected = tv.adjust_saturation(batch.images[index, :, :height, :width], saturation)
        expected = tv.adjust_brightness(tv.adjust_contrast(expected, contrast), brightness)
        assert_close(actual[index, :, :height, :width], expected, atol=2e-4, rtol=0)
    blurred = tv.gaussian_blur(batch.images[2], 9, 1.2)
    assert_close(actual[2, :, 4:86, 4:62], blurred[:, 4:86, 4:62])


def test_photometric_augmentation_excludes_padding():
    batch = support.make_batch()
    batch.images.zero_()[1, :, :70, :100] = 0.5
    actual = apply_photometric_augmentation(batch, torch.tensor([[1, 0.6, 1, 1.5]] * 2)).images
    assert_close(actual[1, :, :70, :100], torch.full((3, 70, 100), 0.5))


def test_photometric_parameters_have_expected_probabilities():
    torch.manual_seed(0)
    brightness, _, saturation, sigma = sample_photometric_parameters(5000, torch.device("cpu")).T
    frequencies = torch.stack([brightness != 1, saturation == 0, sigma > 0]).float().mean(1)
    assert_close(frequencies, torch.tensor([0.8, 0.2, 0.5]), atol=0.03, rtol=0)


@pytest.mark.parametrize("tile_size", [(96, 64), (70, 50), (31, 22)])
def test_build_mosaic_keeps_boxes_on_objects(tile_size):
    pixels = np.zeros((100, 150, 3), np.uint8)
    pixels[20:70, 10:60] = 255
    example = Example(pixels, np.array([[10.0, 20, 60, 70]]), np.array([2]))
    rng = np.random.default_rng(0)
    result = build_mosaic(
        (96, 64), tile_size, lambda size: resize_crop_flip(example, tile_size, 1.0, rng, size)
    )
    box_mask = np.zeros((64, 96), bool)
    for x1, y1, x2, y2 in result.boxes.round().astype(int):
        box_mask[y1:y2, x1:x2] = True
    object_mask = result.pixels[..., 0] > 127
    assert (box_mask & object_mask).sum() / (box_mask | object_mask).sum() > 0.9
    assert (result.labels == 2).sum() >= (96 // tile_size[0]) * (64 // tile_size[1])


def test_build_mosaic_ignores_tiny_objects():
    tile = Example(np.zeros((8, 8, 3), np.uint8), np.array([[0.0, 0, 4, 4], [0, 0, 8, 8]]), [1, 2])
    assert build_mosaic((8, 8), (8, 8), lambda size: tile).labels.tolist() == [-1, 2]


def test_crops_oversample_rare_classes():
    boxes = np.array([[0.0, 0, 10, 10]] * 30 + [[380, 380, 390, 390]])
    example = Example(np.zeros((400, 400, 3), np.uint8), boxes, np.array([1] * 30 + [2]))
    rng = np.random.default_rng(0)
    has_rare_class = [
        2 in resize_crop_flip(example, (400, 400), 1.0, rng, (40, 40)).labels for _ in range(200)
    ]
    assert 0.3 < np.mean(has_rare_class) < 0.5


def test_transfer_style_changes_mean_and_contrast_but_not_content():
    torch.manual_seed(0)
    image, style_content = torch.rand(2, 1, 3, 128, 128)
    fog = 0.3 * style_content + torch.tensor([0.6, 0.5, 0.4])[:, None, None]
    assert_close(transfer_style(image, fog, torch.zeros(1)), image)
    result = transfer_style(image, fog, torch.ones(1))
    assert_close(result.mean((2, 3)), fog.mean((2, 3)), atol=0.005, rtol=0)
    assert_close(result.std((2, 3)), fog.std((2, 3)), atol=0.005, rtol=0)
    correlations = torch.corrcoef(
        torch.stack([x[0, 0].flatten() for x in (result, image, style_content)])
    )[0]
    assert correlations[1] > 0.99
    assert correlations[2].abs() < 0.05


def test_erasing_and_masking_cover_expected_fractions():
    torch.manual_seed(0)
    images, sizes = torch.full((300, 3, 64, 96), 2.0), torch.tensor([[64, 48]] * 300)
    erased = erase_random_rectangles(images, sizes) < 2
    assert not erased[..., 48:].any()
    assert 0.12 < erased[..., :48].float().mean() < 0.18  # 0.175, minus overlap and clipping
    blocks = mask_random_blocks(images).unfold(2, 2, 2).unfold(3, 2, 2).mean((-1, -2))
    assert set(blocks.unique().tolist()) == {0, 2}
    assert blocks.mean() == pytest.approx(1, abs=0.08)
