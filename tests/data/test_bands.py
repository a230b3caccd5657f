"""Multi-band images as scientific software saves them, read with default settings."""

import numpy as np
import pytest

from daod.data import open_dataset, read_image
from daod.data.intensity import IntensityMapping, Window
from tests.data.test_bit_depth import make_scene, write_image


def read_colors(directory):
    """Return the median RGB of the background and of the object in the only image."""
    dataset = open_dataset(directory, role="all")
    pixels = np.asarray(read_image(dataset[0].path, intensity=dataset.intensity))
    assert (dataset[0].height, dataset[0].width) == pixels.shape[:2] == (48, 64)
    return [np.median(x, (0, 1)).tolist() for x in (pixels[36:, 40:], pixels[16:32, 16:32])]


@pytest.mark.parametrize("band_count", [2, 5, 13])
@pytest.mark.parametrize("scene", [make_scene(800, 3500), make_scene(50, 218, np.uint8)])
def test_read_image_keeps_shape_with_trailing_band_axis(tmp_path, band_count, scene):
    write_image(tmp_path / "a.tif", np.dstack([scene] * band_count))
    assert read_colors(tmp_path) == [[50] * 3, [218] * 3]


@pytest.mark.parametrize(
    ("variant", "axes"), [("imagej", "ZCYX"), ("ome", "ZCYX"), ("ome", "CZYX")]
)
def test_read_image_selects_stack_channels(tmp_path, variant, axes):
    stack = np.full((2, 2, 48, 64), 800, np.uint16)
    stack[(0, 1) if axes == "ZCYX" else (1, 0)] = make_scene(800, 3500)
    write_image(tmp_path / "a.tif", stack, metadata={"axes": axes}, **{variant: True})
    assert read_colors(tmp_path) == [[50] * 3, [50, 218, 50]]


def test_estimate_intensity_gives_weak_band_separate_window(tmp_path):
    bands = [make_scene(30000, 20000), make_scene(110, 200), make_scene(0, 0)]
    write_image(tmp_path / "a.tif", np.dstack(bands))
    assert read_colors(tmp_path) == [[255, 0, 0], [0, 255, 0]]


@pytest.mark.parametrize(("alpha", "background"), [((60, 140), 50), ((0, 255), 255)])
def test_read_image_treats_alpha_as_transparency_only_if_binary(tmp_path, alpha, background):
    bands = [make_scene(50, 218, np.uint8)] * 3 + [make_scene(*alpha, np.uint8)]
    path = write_image(tmp_path / "a.tif", np.dstack(bands))
    assert read_colors(tmp_path) == [[background] * 3, [218] * 3]
    assert read_image(path).getpixel((0, 0))[0] > 200, "a model without a mapping is unaffected"


def test_read_image_ignores_source_band_windows_for_target(tmp_path):
    path = write_image(tmp_path / "a.tif", np.dstack([make_scene(800, 3500)] * 3))
    target = IntensityMapping(band_count=3, window=Window(low=0, high=4095))
    window = Window(low=800, high=3500)
    source = IntensityMapping(band_count=3, window=window, band_windows=(window,) * 3)
    assert read_image(path, intensity=[target, source]).getpixel((0, 0)) == (50, 50, 50)
