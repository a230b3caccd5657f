"""Loading 2048x1024 PNGs from the disk cache, after the first epoch.

The cache file is in the operating system's page cache, so a cold disk is not measured.
"""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from benchmarks.measure import measure_seconds
from benchmarks.synthetic_data import write_coco_dataset
from daod.data import open_dataset
from daod.dataloading import image_cache
from daod.dataloading.sampler import iterate_batches
from daod.engine.trainer import Trainer
from daod.pipelines.config_resolution import finalize_config, resolve_config
from daod.pipelines.samplers import build_phase_samplers
from daod.pipelines.training import add_style_domain, build_method

IMAGE_COUNT, STEP_COUNT = 4, 12

pytestmark = pytest.mark.headline


@pytest.fixture(scope="module")
def labels_file(tmp_path_factory):
    return str(
        write_coco_dataset(
            tmp_path_factory.mktemp("png") / "dataset", IMAGE_COUNT, 2048, 1024, ".png"
        )
    )


@pytest.fixture(autouse=True)
def disable_memory_cache(monkeypatch):
    monkeypatch.setattr(image_cache, "MEMORY_BYTES", 0)


def test_read_cached_png(compare, labels_file):
    dataset = open_dataset(labels_file, role="all")
    cache = image_cache.ImageCache(dataset)

    def read_from_cache():
        for index in range(IMAGE_COUNT):
            cache.get(index, (2048, 1024))

    def decode_with_pillow():
        for path in dataset.paths:
            with Image.open(path) as image:
                np.asarray(image)

    compare(read_from_cache, pillow=decode_with_pillow)


@pytest.mark.parametrize("method", ["daf", "teacher"])
def test_loader_wait_time(add_note, labels_file, method):
    """The `fast` preset has the shortest step, and so the least time in which to load."""
    overrides = {
        "src": labels_file,
        "tgt": labels_file,
        "method": method,
        "preset": "fast",
        "weights": "random",
    }
    settings = resolve_config(overrides, None)
    device, precision = settings.device, settings.precision
    config, domains = finalize_config(settings)
    module = build_method(config, domains.classes).to(device)
    module.detector.backbone.freeze_early_layers()
    trainer = Trainer(module=module, config=config, precision=precision)
    samplers = build_phase_samplers(config, add_style_domain(domains.datasets))
    batches, wait_times, step_times = [], [], []

    def time_step(step):
        return measure_seconds(lambda: float(trainer.step(step, batches[step])["grad_norm"]))

    with closing(iterate_batches(samplers, config.batch, range(config.steps))) as loader:
        for step in range(IMAGE_COUNT + STEP_COUNT):
            wait_times.append(measure_seconds(lambda: batches.append(next(loader)[0].to(device))))
            step_times.append(time_step(step))
    wait_seconds = sum(wait_times[IMAGE_COUNT:])  # after the first epoch
    total_seconds = wait_seconds + sum(step_times[IMAGE_COUNT:])
    preloaded_seconds = sum(map(time_step, range(IMAGE_COUNT, IMAGE_COUNT + STEP_COUNT)))
    add_note(
        f"waits for {wait_seconds / total_seconds:.1%} of a "
        f"{1e3 * total_seconds / STEP_COUNT:.0f} ms step, which takes "
        f"{1e3 * preloaded_seconds / STEP_COUNT:.0f} ms on preloaded batches"
    )
