"""Decoding images as oriented 8-bit RGB, with boxes that stay aligned."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from daod import UserError
from daod.data import find_images, open_dataset, read_image
from daod.data.drawing import draw_boxes
from tests.data import exports
from tests.data.exports import Scene, write_file, write_random_image

RAMP = np.arange(256).reshape(16, 16)


def write_marked_image(path, orientation=1):
    """Write a black image, stored as 40x30, with a white box from (4, 6) to (20, 12)."""
    image = Image.new("RGB", (40, 30))
    image.paste("white", (4, 6, 20, 12))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path


def write_label(path, size, box):
    write_file(
        path.with_suffix(".xml"), exports.build_voc_xml(Scene(path.stem, *size, (("car", *box),)))
    )


def find_white_box(image):
    return list(image.convert("L").point(lambda value: 255 * (value > 127)).getbbox())


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    path = write_marked_image(tmp_path / f"a{suffix}", orientation)
    with Image.open(write_marked_image(tmp_path / ".reference.png", orientation)) as reference:
        expected = ImageOps.exif_transpose(reference)
    write_label(path, expected.size, find_white_box(expected))
    [record], image = open_dataset(tmp_path, role="all"), read_image(path)
    assert image.size == expected.size == (record.width, record.height)
    assert find_white_box(image) == find_white_box(expected) == record.boxes[0].tolist()
    assert image.getexif().get(0x0112, 1) == 1


def test_open_dataset_rotates_boxes_that_ignore_exif(tmp_path):
    for orientation in range(1, 9):
        write_label(
            write_marked_image(tmp_path / f"{orientation}.jpg", orientation),
            (40, 30),
            (4, 6, 20, 12),
        )
    dataset = open_dataset(tmp_path, role="all")
    assert [record.boxes[0].tolist() for record in dataset] == [
        find_white_box(read_image(record.path)) for record in dataset
    ]
    assert "boxes rotated: 7" in dataset.notes[0]


def test_open_dataset_keeps_oriented_boxes_with_stored_size(tmp_path):
    write_label(write_marked_image(tmp_path / "a.jpg", 8), (40, 30), (6, 20, 12, 36))
    [record] = open_dataset(tmp_path, role="all")
    assert record.boxes[0].tolist() == find_white_box(read_image(record.path))


@pytest.mark.parametrize("size", [(0, 0), ("", ""), (30, 40), (41, 31), (10, 10), ("40.0", 30)])
def test_open_dataset_replaces_incorrect_declared_size(tmp_path, size):
    write_label(write_marked_image(tmp_path / "a.jpg"), size, (4, 6, 36, 12))
    [record] = open_dataset(tmp_path, role="all")
    assert (record.width, record.height, record.boxes.tolist()) == (40, 30, [[4, 6, 36, 12]])


def test_sizes_option_resolves_downscaled_image(tmp_path):
    write_label(write_marked_image(tmp_path / "a.jpg"), (160, 120), (16, 24, 80, 48))
    with pytest.raises(UserError, match=r"a.jpg is 40x30, .* stated 160x120.*,sizes=stated"):
        open_dataset(tmp_path, role="all")
    for sizes, box in (("stated", [4, 6, 20, 12]), ("actual", [16, 24, 40, 30])):
        assert open_dataset(f"{tmp_path},sizes={sizes}", role="all").boxes.tolist() == [box]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", ".png"), ("P", ".png"), ("RGBA", ".png"), ("CMYK", ".jpg")]
)
def test_read_image_converts_color_modes(tmp_path, mode, suffix):
    color = (102, 102, 102) if mode == "L" else (204, 51, 102)
    Image.new("RGB", (16, 16), color).convert(mode).save(tmp_path / f"a{suffix}")
    image = read_image(tmp_path / f"a{suffix}")
    assert image.mode == "RGB"
    np.testing.assert_allclose(image.getpixel((8, 8)), color, atol=2)


@pytest.mark.parametrize(
    ("pixels", "suffix"),
    [
        ((RAMP * 257).astype(np.uint16), ".png"),
        ((RAMP * 257).astype(">u2"), ".tif"),
        (np.rint(RAMP * 4095 / 255).astype(np.uint16), ".png"),
        (RAMP.astype(np.uint16), ".png"),
        ((RAMP / 255).astype(np.float32), ".tif"),
    ],
)
def test_read_image_keeps_full_scale_range(tmp_path, pixels, suffix):
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}"), np.dstack([RAMP] * 3))


def test_read_image_composites_partial_transparency_on_white(tmp_path):
    image = Image.new("RGBA", (2, 1), (9, 99, 9, 0))
    image.save(tmp_path / "render.png")
    image.putpixel((0, 0), (200, 0, 0, 255))
    image.save(tmp_path / "sticker.png")
    assert np.array(read_image(tmp_path / "sticker.png")).tolist() == [[[200, 0, 0], [255] * 3]]
    assert read_image(tmp_path / "render.png").getpixel((1, 0)) == (9, 99, 9)


def test_read_image_min_size_applies_after_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_random_image(tmp_path / "a.jpg", 320, 80, exif=exif)
    assert read_image(path, min_size=(20, 80)).size == (20, 80)
    assert read_image(path, min_size=(21, 80)).size == (40, 160)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif", ".webp"])
def test_read_image_rejects_truncated_image(tmp_path, suffix):
    path = write_random_image(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UserError, match=f"a{suffix}: cannot read the image"):
        read_image(path)


def test_open_dataset_accepts_trailing_bytes_and_wrong_extension(tmp_path):
    (tmp_path / "a.png").write_bytes(
        write_random_image(tmp_path / "b.jpg").read_bytes() + b"a video"
    )
    assert open_dataset(tmp_path, role="all").sizes.tolist() == [[40, 30]] * 2


def test_read_image_rejects_postscript(tmp_path):
    write_random_image(tmp_path / "a.jpg", format="EPS")
    with pytest.raises(UserError, match="unknown type"):
        read_image(tmp_path / "a.jpg")


def test_find_images_sorts_and_skips_hidden_files(tmp_path):
    for name in ("b.JPG", "a/z.png", "._b.jpg", ".cache/c.jpg", "notes.txt", "odd.name"):
        write_file(tmp_path / name, "")
    paths = find_images([tmp_path / "odd.name", tmp_path])
    assert [str(path.relative_to(tmp_path)) for path in paths] == ["odd.name", "a/z.png", "b.JPG"]
    with pytest.raises(UserError, match="no such image"):
        list(find_images([tmp_path / "gone"]))


def test_draw_boxes_draws_outlines_on_copy():
    image = Image.new("RGB", (100, 100))
    drawn = draw_boxes(image, [[10, 30, 50, 70], [60, 30, 90, 70]], ["", ""], [0, 1])
    assert (image.getbbox(), drawn.getbbox()) == (None, (10, 30, 90, 70))
    assert drawn.getpixel((30, 50)) == (0, 0, 0)
    assert drawn.getpixel((10, 50)) != drawn.getpixel((60, 50))
    assert draw_boxes(image, [[10, 30, 50, 70]], ["猫\n0.9"], [0]).getbbox()[1] < 30
