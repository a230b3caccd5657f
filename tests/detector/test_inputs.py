"""The image types that `detector.predict` accepts, and the intensity mapping that it applies."""

import imagecodecs
import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import daod
from daod.data.intensity import IntensityMapping, Window
from daod.detector.serialization import save_detector
from daod.inference.predictor import predict_files
from daod.runtime.tensor_io import read_tensors
from tests.exporters import support

PIXELS = np.random.default_rng(0).integers(40, 200, (5, 7, 3), np.uint8).repeat(9, 0).repeat(9, 1)
THERMAL = IntensityMapping(band_count=3, window=Window(low=7000, high=7000 + 2 * 255))


@pytest.fixture
def detector():
    return support.build_random_detector()


def test_predict_matches_predict_files_for_every_input_type(detector, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    [expected] = predict_files(detector, [path])
    assert len(expected.detections.scores) > 0
    tensor = torch.tensor(PIXELS).permute(2, 0, 1)
    for image in (
        path,
        str(path),
        Image.fromarray(PIXELS),
        tensor,
        PIXELS,
        PIXELS / 255,
        PIXELS / 1,
    ):
        for images in ([image], image):
            [actual] = detector.predict(images)
            np.testing.assert_allclose(actual["boxes"], expected.detections.boxes, atol=1e-3)


@pytest.mark.parametrize(("scale", "offset"), [(255, 0), (4.4, -2), (60, 7400), (1, np.nan)])
def test_predict_rejects_float_tensors_outside_unit_range(detector, scale, offset):
    with pytest.raises(ValueError, match=r"in 0\.\.1, but one has values from .* by 255"):
        detector.predict([torch.rand(3, 40, 40) * scale + offset])


def test_predict_accepts_slight_range_overshoot(detector):
    assert len(detector.predict([torch.rand(3, 40, 40) * 1.2 - 0.1])[0]["scores"]) > 0


@pytest.mark.parametrize("shape", [(3, 40, 40), (0, 40, 3), (40,)])
def test_predict_rejects_invalid_array_shapes(detector, shape):
    with pytest.raises(ValueError, match=r"\[height, width, bands\]"):
        detector.predict([np.zeros(shape, np.uint8)])


def test_stored_intensity_applies_only_to_high_bit_depth_images(detector, tmp_path):
    expected = detector.predict([PIXELS])
    detector.intensity = (THERMAL,)
    save_detector(detector, tmp_path / "model.safetensors")
    loaded = daod.load(tmp_path / "model.safetensors")
    raw_values = 7000 + 2 * PIXELS.astype(np.uint16)
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(raw_values))
    with Image.open(path) as undecoded:
        for image in (PIXELS, path, undecoded, raw_values, raw_values.astype(np.float32)):
            assert_close(loaded.predict([image]), expected, atol=0, rtol=0)
    [from_file] = predict_files(loaded, [path])
    np.testing.assert_array_equal(from_file.image, PIXELS)


def test_model_file_omits_empty_intensity(detector, tmp_path):
    save_detector(detector, tmp_path / "model.safetensors")
    metadata = read_tensors(tmp_path / "model.safetensors")[1]
    assert list(metadata) == ["format", "classes", "detector"]
    assert metadata["detector"].keys() == msgspec.to_builtins(detector.config).keys()
