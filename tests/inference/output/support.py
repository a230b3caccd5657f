import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import daod


def write_noise_image(name, size=(60, 40), **options):
    generator = np.random.default_rng(zlib.crc32(str(name).encode()))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pixels = generator.integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(name, **options)


def run_predict(images="photos", out="out", run="model.safetensors", **options):
    options = {"threshold": 0, "max_detections": 3, "device": "cpu", "quiet": True} | options
    return daod.predict(run, images, out=out, **options)


def read_results(directory):
    """Return the content of each file in an output directory, except those in `.predict`."""
    files = {path.relative_to(directory): path for path in Path(directory).rglob("*")}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in files.items()
        if path.is_file() and name.parts[0] != ".predict"
    }
