"""`load_image` in docs/export.md, given the exported metadata, matches `daod predict` exactly."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from daod.data import read_image
from daod.data.intensity import IntensityMapping, Window
from daod.exporters.onnx_model import build_metadata
from tests.data.test_bit_depth import make_scene, write_image
from tests.exporters.support import build_random_detector

MAPPINGS = {
    "none": (),
    "stable": (IntensityMapping(window=Window(low=7390, high=7470, median=7402)),),
    "drifting": (IntensityMapping(window=Window(low=7390, high=7470, median=7400, drifts=True)),),
    "band windows": (
        IntensityMapping(
            band_count=3,
            window=Window(low=0, high=4095),
            band_windows=tuple(Window(low=700, high=high) for high in (3600, 2100, 1000)),
        ),
    ),
    "two domains": (
        IntensityMapping(window=Window(low=7390, high=7470)),
        IntensityMapping(band_count=3, window=Window(low=0, high=4095)),
        IntensityMapping(band_count=5, bands=(5, 1), window=Window(low=500, high=4000)),
    ),
}


@pytest.fixture(scope="module")
def load_image():
    markdown = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", markdown, re.DOTALL)[1], namespace)
    return namespace["load_image"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    value_ranges = [
        (7400, 7460),
        (7440, 7500),
        (9000, 9060),
        (800, 3500),
        (7400, 7400),
        (0, 0),
        (9, 200),
    ]
    scenes = [
        make_scene(*value_range, noise=noise * bool(value_range[0]))
        for value_range in value_ranges
        for noise in (0, 2)
    ]
    scenes += [
        make_scene(*value_range, np.float32) for value_range in [(0.2, 0.9), (-22, -3), (-5, -5)]
    ]
    for fill_value in (0, 65535, -9999, np.nan):
        scenes.append(make_scene(7400, 7460, np.float32, noise=2))
        scenes[-1][:10] = fill_value
    scenes += [make_scene(90, 120, np.uint8), np.tile(make_scene(7400, 7460, noise=3), (6, 6))]
    scenes.append(np.dstack([make_scene(800, max_value) for max_value in (3500, 2000, 900)]))
    paths = [write_image(directory / f"{i}.tif", values) for i, values in enumerate(scenes)]
    integer_scenes = [values for values in scenes if values.dtype.kind == "u"]
    paths += [
        write_image(directory / f"{i}.png", values) for i, values in enumerate(integer_scenes)
    ]
    bands = np.stack([make_scene(800, 1000 + 600 * band) for band in range(5)])
    for layout in ("contig", "separate", None):
        values = np.moveaxis(bands, 0, 2) if layout == "contig" else bands
        options = {"photometric": "minisblack", "planarconfig": layout}
        paths.append(write_image(directory / f"{layout}.tif", values, **options))
    uint16_scenes = [scenes[1], scenes[-1]]
    paths += [write_image(directory / f"{i}.jp2", values) for i, values in enumerate(uint16_scenes)]
    paths += [write_image(directory / f"{i}.ppm", values) for i, values in enumerate(uint16_scenes)]
    paths.append(write_image(directory / "rows.tif", np.moveaxis(bands, 0, 2)))
    stack = bands[:4].reshape(2, 2, 48, 64)
    paths.append(write_image(directory / "ij.tif", stack, imagej=True, metadata={"axes": "ZCYX"}))
    paths.append(write_image(directory / "ome.tif", stack, ome=True, metadata={"axes": "CZYX"}))
    return paths


@pytest.mark.parametrize("name", MAPPINGS)
def test_documented_load_image_matches_read_image(load_image, paths, name):
    model = build_random_detector()
    model.intensity = MAPPINGS[name]
    mappings = json.loads(build_metadata(model).get("intensity", "[]"))
    for path in paths:
        expected = read_image(path, intensity=model.intensity)
        np.testing.assert_array_equal(load_image(path, mappings), expected, err_msg=path.name)
