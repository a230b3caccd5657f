"""Opening large datasets, compared with pycocotools.

Each opening runs in a new process, so that its peak memory can be read. `seconds` and
`megabytes`, printed and kept in `extra_info`, exclude the start of that process and its imports.
"""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.synthetic_data import generate_coco_labels

BOXES_PER_IMAGE = 7.5
CITYSCAPES_IMAGE_COUNT = 3000

_SCRIPT_TEMPLATE = """
import re, sys, time
from daod.data import open_dataset
from pycocotools.coco import COCO

def read_kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

path, before, start = sys.argv[1], read_kilobytes("VmRSS"), time.perf_counter()
opened = {}
print(time.perf_counter() - start, (read_kilobytes("VmHWM") - before) / 1000)
"""


@pytest.fixture
def measure_opening(benchmark, tmp_path_factory, capsys, request):
    """The cache lasts for the session and starts empty, so `cold` must run before `warm`."""
    cache_directory = tmp_path_factory.getbasetemp() / "cache"

    def measure_expression(expression, path, *, cached=False, rounds=3):
        results = []

        def run_script():
            output = subprocess.run(
                [sys.executable, "-c", _SCRIPT_TEMPLATE.format(expression), path],
                env=os.environ | {"DAOD_CACHE": str(cache_directory)},
                check=True,
                capture_output=True,
            )
            results.append([float(value) for value in output.stdout.split()[-2:]])

        benchmark.pedantic(run_script, rounds=rounds, warmup_rounds=int(cached))
        seconds, megabytes = np.median(results[-rounds:], axis=0).tolist()
        benchmark.extra_info.update(seconds=seconds, megabytes=megabytes)
        with capsys.disabled():
            print(f"\n{request.node.name}: {seconds:.2f} s, {megabytes:.0f} MB")

    return measure_expression


def write_coco(path, image_count):
    """Write boxes only. pycocotools decodes polygons, so they would slow it more than daod."""
    rng, classes = np.random.default_rng(0), [f"class {i}" for i in range(1, 81)]
    content = generate_coco_labels(
        rng, image_count, 640, 480, boxes_per_image=BOXES_PER_IMAGE, classes=classes
    )
    path.write_text(json.dumps(content))
    return path


def encode_image(image, file_format):
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()


def write_copies(paths, content):
    """Write `content` to each path, with 1,000 hard links per file to save disk space."""
    for index, path in enumerate(paths):
        if index % 1000 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        else:
            path.hardlink_to(paths[index - index % 1000])


@pytest.fixture(scope="module")
def coco_files(tmp_path_factory):
    return {
        image_count: write_coco(tmp_path_factory.mktemp("coco") / "labels.json", image_count)
        for image_count in (12_000, 120_000)
    }


@pytest.fixture(scope="module")
def coco_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    content = encode_image(Image.new("RGB", (640, 480)), "JPEG")
    write_copies([directory / f"{i:012}.jpg" for i in range(120_000)], content)
    return directory


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    """Full-size maps of 30 background shapes and 20 instances, with ragged outlines."""
    root, rng = tmp_path_factory.mktemp("cityscapes"), np.random.default_rng(0)
    instances = Image.new("I", (2048, 1024), 7)
    for index, value in enumerate([*rng.integers(8, 24, 30), *range(26000, 26020)]):
        angles = np.linspace(0, 2 * np.pi, 60)
        radii = rng.uniform(0.6, 1, 60) * (350 if index < 30 else 100)
        points = rng.uniform(0, (2048, 1024)) + (radii * [np.cos(angles), np.sin(angles)]).T
        ImageDraw.Draw(instances).polygon(points.ravel().tolist(), int(value))
    for directory, suffix, image in (
        ("gtFine", "gtFine_instanceIds", Image.fromarray(np.array(instances, np.uint16))),
        ("leftImg8bit", "leftImg8bit", Image.new("RGB", (2048, 1024))),
    ):
        paths = [
            root / directory / "train" / "ulm" / f"ulm_{i}_{suffix}.png"
            for i in range(CITYSCAPES_IMAGE_COUNT)
        ]
        write_copies(paths, encode_image(image, "PNG"))
    return root


@pytest.mark.benchmark(group="open COCO")
@pytest.mark.parametrize("image_count", [12_000, 120_000])
@pytest.mark.parametrize("reader", ["daod", "pycocotools"])
def test_open_coco_labels(measure_opening, coco_files, reader, image_count):
    expression = "open_dataset(path, role='all', images=False)"
    measure_opening(expression if reader == "daod" else "COCO(path)", coco_files[image_count])


@pytest.mark.benchmark(group="open COCO")
@pytest.mark.parametrize("cached", [False, True], ids=["cold", "warm"])
def test_open_coco_with_image_validation(measure_opening, coco_files, coco_images, cached):
    spec = f"{coco_files[120_000]},images={coco_images}"
    measure_opening(
        "open_dataset(path, role='all')", spec, cached=cached, rounds=3 if cached else 1
    )


@pytest.mark.benchmark(group="open Cityscapes")
@pytest.mark.parametrize("cached", [False, True], ids=["cold", "warm"])
def test_open_cityscapes(measure_opening, cityscapes, cached):
    measure_opening(
        "open_dataset(path, role='train')", cityscapes, cached=cached, rounds=3 if cached else 1
    )
