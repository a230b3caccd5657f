"""Images of more than 8 bits, and multi-band and multi-page TIFFs."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from daod import UserError
from daod.data import read_image
from daod.data.images import read_image_header
from daod.data.intensity import (
    IntensityMapping,
    Window,
    compute_statistics,
    estimate_window,
    map_to_uint8,
)


def make_scene(background, foreground, dtype=np.uint16, noise=0.0, seed=0):
    """Return [48, 64] with an object in rows and columns 16 to 31."""
    values = np.full((48, 64), float(background))
    values[16:32, 16:32] = foreground
    values += np.random.default_rng(seed).normal(0, noise, values.shape)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def get_levels(image):
    """Return the median output of the background and of the object."""
    pixels = np.asarray(image)
    return np.median(pixels[36:, 40:]), np.median(pixels[16:32, 16:32])


def write_image(path, values, **options):
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **options)
    elif path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    elif path.suffix == ".jp2":
        path.write_bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(values)))
    else:
        header = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} 65535\n"
        path.write_bytes(header.encode() + values.astype(">u2").tobytes())
    return path


def map_scene(values, *windows):
    return map_to_uint8(values[..., None], windows)


def estimate_from_scenes(scenes):
    return estimate_window([compute_statistics(values[..., None]) for values in scenes])


@pytest.mark.parametrize(
    ("background", "foreground", "dtype", "expected"),
    [
        (7400, 7460, np.uint16, (0, 255)),
        (800, 3500, np.uint16, (50, 218)),
        (800, 3500, ">u2", (50, 218)),
        (0.2, 0.9, np.float32, (51, 230)),
        (0.2, 0.9, np.float64, (51, 230)),
        (293.1, 293.4, np.float32, (0, 255)),
        (1e-6, 3e-6, np.float32, (0, 255)),
        (-22, -3, np.float32, (0, 255)),
        (-22, -3, np.float16, (0, 255)),
        (-1000, 400, np.int16, (0, 255)),
        (-100, 50, np.int8, (0, 255)),
        (3_000_000_000, 3_000_000_060, np.uint32, (0, 255)),
    ],
)
def test_read_image_keeps_contrast_for_any_dtype(tmp_path, background, foreground, dtype, expected):
    path = write_image(tmp_path / "a.tif", make_scene(background, foreground, dtype))
    assert get_levels(read_image(path)) == pytest.approx(expected, abs=0.5)
    assert read_image_header(str(path)) == (64, 48, 1)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jp2", ".ppm"])
def test_read_image_keeps_color_bit_depth(tmp_path, suffix):
    gray = make_scene(7400, 7460)
    expected = read_image(write_image(tmp_path / f"grey{suffix}", gray))
    assert get_levels(expected) == (0, 255)
    assert read_image(write_image(tmp_path / f"rgb{suffix}", np.dstack([gray] * 3))) == expected
    color = np.dstack([make_scene(800, level) for level in (3500, 800, 2048)])
    actual = read_image(write_image(tmp_path / f"colour{suffix}", color))
    assert actual.getpixel((20, 20)) == (218, 50, 128)


@pytest.mark.parametrize(("dtype", "hot"), [(np.uint16, 65535), (np.float32, 1e9)])
@pytest.mark.parametrize("levels", [(800, 3500), (7400, 7460)])
def test_mapping_ignores_defective_pixels_and_lines(levels, dtype, hot):
    clean = make_scene(*levels, dtype)
    defective, rng = clean.copy(), np.random.default_rng(0)
    defective[rng.random(clean.shape) < 0.01] = hot
    defective[rng.random(clean.shape) < 0.01] = 1
    defective[:, 50], defective[5] = hot - 1, 1
    is_intact = defective == clean
    assert np.array_equal(map_scene(defective)[is_intact], map_scene(clean)[is_intact])


@pytest.mark.parametrize("fill", [np.nan, np.inf, -np.inf, -9999, -3.4e38, 0, 65535])
def test_mapping_ignores_fill_regions(fill):
    values = make_scene(7400, 7460, np.float32, noise=1)
    expected = get_levels(map_scene(values))
    values[:, :12] = values[:12] = values[:34, 34:] = fill
    assert get_levels(map_scene(values)) == pytest.approx(expected, abs=4)


def test_read_image_maps_nodata_and_transparency_to_black(tmp_path):
    values = make_scene(7400, 7460)
    values[:8] = 50000
    alpha = np.where(values == 50000, 0, 65535).astype(np.uint16)
    for path in (
        write_image(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "50000")]),
        write_image(tmp_path / "b.tif", np.dstack([values] * 3 + [alpha])),
        write_image(tmp_path / "c.png", np.dstack([values, alpha])),
        write_image(tmp_path / "d.png", np.dstack([values] * 3 + [alpha])),
    ):
        image = read_image(path)
        assert (get_levels(image), image.getpixel((0, 0))) == ((0, 255), (0, 0, 0))


def test_mapping_separates_small_objects_from_noise():
    values = np.random.default_rng(0).normal(7400, 2, (512, 640))
    values[100:106, 100:106] += 60
    mapped = map_scene(values)
    assert mapped[100:106, 100:106].min() == 255
    assert mapped[200:].max() < 200


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (900, 1)])
@pytest.mark.parametrize(("value", "expected"), [(0, 0), (np.nan, 0), (7400, 128), (-5, 0)])
def test_mapping_handles_constant_images(shape, value, expected):
    assert (map_scene(np.full(shape, value, np.float32)) == expected).all()


def test_estimate_window_is_linear_for_stable_domain():
    scenes = [make_scene(7400 + 2 * index, 7500 - 10 * index) for index in range(8)]
    window = estimate_from_scenes(scenes)
    assert window == Window(low=7400, high=7500, median=7407)
    for values in (*scenes, make_scene(7420, 7420)):
        np.testing.assert_allclose(
            map_scene(values, window)[..., 0], (values - 7400) * 2.55, atol=0.51
        )


@pytest.mark.parametrize("training_drift", [0, 300])
@pytest.mark.parametrize("offset", [-2000, -45, 30, 55, 900])
def test_mapping_keeps_contrast_under_offset_drift(training_drift, offset):
    offsets = np.random.default_rng(0).uniform(-1, 1, 20) * training_drift
    window = estimate_from_scenes(make_scene(7400 + x, 7460 + x, noise=1) for x in offsets)
    values = make_scene(7400, 7460, noise=1)
    expected = get_levels(map_scene(values, window))
    assert expected[1] - expected[0] > 230
    actual = get_levels(map_scene(values.astype(int) + offset, window))
    assert actual == pytest.approx(expected, abs=5)


@pytest.mark.parametrize("offset", [-500, -30, 90, 500])
def test_mapping_keeps_brightness_of_drifted_low_contrast_image(offset):
    window = estimate_from_scenes(make_scene(7400, level) for level in (7430, 7460, 7500))
    expected = map_scene(make_scene(7400, 7430), window)
    assert np.array_equal(map_scene(make_scene(7400 + offset, 7430 + offset), window), expected)


def test_mapping_saturates_only_hot_region():
    scenes = [make_scene(7400, 7460, noise=1, seed=seed) for seed in range(20)]
    expected = get_levels(map_scene(scenes[0], estimate_from_scenes(scenes)))
    scenes[0][:10, :10] = 15000
    actual = get_levels(map_scene(scenes[0], estimate_from_scenes(scenes)))
    assert actual == pytest.approx(expected, abs=5)


def test_mapping_skips_incompatible_windows():
    thermal, microscope = Window(low=7400, high=7460), Window(low=0, high=3500)
    assert get_levels(map_scene(make_scene(700, 3500), thermal, microscope)) == (51, 255)
    for values in (make_scene(0.2, 0.9, np.float32), make_scene(20000, 60000)):
        assert np.array_equal(map_scene(values, thermal, microscope), map_scene(values))


@pytest.mark.parametrize("seed", range(20))
def test_mapping_is_monotonic_and_uses_most_of_range(seed):
    rng = np.random.default_rng(seed)
    ramp = np.linspace(0, 1, 120 * 90).reshape(90, 120)
    scale = 10 ** rng.uniform(-4, 6)
    mapped = map_scene(scale * (ramp + rng.uniform(-50, 50))).ravel().astype(int)
    assert (np.diff(mapped) >= 0).all()
    assert np.ptp(mapped) >= 127


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
@pytest.mark.parametrize("layout", ["contig", "separate", None])
def test_read_image_selects_bands(tmp_path, caplog, layout, compression, dtype):
    levels = 30 * np.arange(1, 9)
    bands = np.stack([make_scene(0, level, dtype) for level in levels], -(layout == "contig"))
    options = {"photometric": "minisblack", "planarconfig": layout, "compression": compression}
    path = write_image(tmp_path / "a.tif", bands, **options)
    assert read_image_header(str(path)) == (64, 48, 1)
    window = Window(low=0, high=255)
    for selected, expected in {
        (8, 2, 5): (240, 60, 150),
        (4,): (120,) * 3,
        (1, 2): (30, 60, 30),
    }.items():
        mapping = IntensityMapping(band_count=8, bands=selected, window=window)
        assert read_image(path, intensity=[mapping]).getpixel((20, 20)) == expected
    default = read_image(path, intensity=[IntensityMapping(band_count=8, window=window)])
    assert default.getpixel((20, 20)) == ((30, 60, 90) if layout else (30, 30, 30))
    assert not caplog.records
    with pytest.raises(UserError, match="band 9 is selected, but the image has 8"):
        read_image(path, intensity=[IntensityMapping(band_count=9, bands=(9,))])


def test_read_image_skips_tiff_overviews(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", bigtiff=True) as writer:
        writer.write(make_scene(7400, 7460), tile=(16, 16))
        writer.write(make_scene(7400, 7460)[::2, ::2], subfiletype=1)
        writer.write(make_scene(7460, 7400))
    second_page = IntensityMapping(band_count=2, bands=(2,))
    assert get_levels(read_image(tmp_path / "a.tif", intensity=[second_page])) == (255, 0)


@pytest.mark.parametrize("band_count", [1, 5])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_tiff_orientation(tmp_path, orientation, band_count):
    reference = Image.fromarray(make_scene(0, 255, np.uint8))
    reference.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(reference).convert("RGB")
    values = np.dstack([make_scene(7400, 7460)] * band_count).squeeze()
    options = {"photometric": "minisblack", "planarconfig": "contig" if band_count > 1 else None}
    path = write_image(
        tmp_path / "a.tif", values, extratags=[(274, "H", 1, orientation)], **options
    )
    np.testing.assert_array_equal(read_image(path), expected)
    assert read_image_header(str(path))[:2] == expected.size


def test_read_image_inverts_miniswhite(tmp_path):
    path = write_image(tmp_path / "a.tif", make_scene(7400, 7460), photometric="miniswhite")
    assert get_levels(read_image(path)) == (255, 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".png", ".tif", ".jp2", ".ppm"])
def test_read_image_rejects_truncated_files(tmp_path, suffix):
    values = np.dstack([make_scene(7400, 7460, noise=9)] * 3)
    path = write_image(tmp_path / f"a{suffix}", values, compression="zlib")
    content = path.read_bytes()
    for length in (4, 9, 40, 100, 200, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=f"a{suffix}: cannot read the image"):
            read_image(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_image_decodes_or_rejects_corrupt_tiffs(tmp_path):
    values = np.dstack([make_scene(7400, 7460)] * 5)
    options = {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}
    content = write_image(tmp_path / "a.tif", values, **options).read_bytes()
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(100):
        corrupt = bytearray(content)
        corrupt[rng.integers(4, 300)] = rng.integers(256)
        (tmp_path / "a.tif").write_bytes(corrupt)
        try:
            read_image(tmp_path / "a.tif")
        except UserError:
            error_count += 1
    assert 0 < error_count < 100


def test_read_image_ignores_mapping_and_extra_decoders_for_8bit(tmp_path):
    image = Image.fromarray(make_scene(100, 110, np.uint8)).convert("RGB")
    paths = [tmp_path / f"a{suffix}" for suffix in (".png", ".tif", ".jp2", ".ppm")]
    mappings = [IntensityMapping(window=Window(low=100, high=110))]
    mappings.append(IntensityMapping(band_count=5, bands=(5, 4, 3)))
    for path in paths:
        image.save(path)
        assert read_image(path, intensity=mappings) == image
    code = """
import sys
from daod.data import open_dataset, read_image
[read_image(record.path) for record in open_dataset(sys.argv[1], role="all")]
assert not {"tifffile", "imagecodecs"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
