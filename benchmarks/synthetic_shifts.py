"""Synthetic domain pairs: half of a YOLO dataset's training images, and the rest transformed."""

import shutil

import numpy as np
from PIL import Image, ImageFilter


def simulate_night(image, rng):
    """Darken the image, tint it blue and add Gaussian noise."""
    pixels = (np.asarray(image) / 255) ** 2 * (50, 60, 90)
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


def blur_image(image, rng):
    return image.filter(ImageFilter.GaussianBlur(min(image.size) / 120))


def downscale_image(image, rng):
    """Halve the image's sides, and pad it to its original size with its median colour."""
    padded = Image.new("RGB", image.size, tuple(np.median(image, (0, 1)).astype(int)))
    padded.paste(image.reduce(2))
    return padded


SHIFTS = {  # image transforms, box scale
    "same": ((), 1),
    "night": ((simulate_night,), 1),
    "blur": ((blur_image,), 1),
    "far": ((downscale_image,), 0.5),
    "night-blur-far": ((blur_image, downscale_image, simulate_night), 0.5),
}


def write_domain_pair(original, shift, output_directory):
    """Return the source and target directories. Both derive `val` from that of `original`."""
    train, val = (sorted((original / "images" / split).iterdir()) for split in ("train", "val"))
    source, target = output_directory / shift / "source", output_directory / shift / "target"
    _write_dataset(original, {"train": train[::2], "val": val}, source, *SHIFTS["same"])
    _write_dataset(original, {"train": train[1::2], "val": val}, target, *SHIFTS[shift])
    return source, target


def _write_dataset(original, paths_by_split, directory, transforms, box_scale):
    if (directory / "data.yaml").exists():
        return
    rng = np.random.default_rng(0)
    for split, paths in paths_by_split.items():
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for path in paths:
            image = Image.open(path).convert("RGB")
            for transform in transforms:
                image = transform(image, rng)
            image.save(directory / "images" / split / f"{path.stem}.jpg", quality=95)
            label_file = f"labels/{split}/{path.stem}.txt"
            rows = np.array((original / label_file).read_text().split(), float).reshape(-1, 5)
            rows[:, 1:] *= box_scale
            np.savetxt(directory / label_file, rows, "%g")
    shutil.copyfile(original / "data.yaml", directory / "data.yaml")
