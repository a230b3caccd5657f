"""The losses of each method's first training steps, from a fixed seed and a fixed batch.

They are compared with loss_snapshots.json, within a tolerance that covers the differences between
CPU instruction sets. The environment variable DAOD_SNAPSHOT changes that:

- `update` rewrites the file. Use it after an intended change, and without pytest-xdist.
- `exact` compares bit for bit. To check a refactoring, run `update` before it and `exact` after it,
  on one machine.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from daod.dataloading.batch import Batch
from daod.engine.trainer import Trainer
from daod.methods import METHODS
from daod.methods.translation import TRANSLATORS, ImageTranslator
from daod.pipelines.config import ShiftConfig, resolve_settings
from daod.pipelines.presets import SHIFT_PRESETS
from daod.pipelines.training import build_method
from daod.utils.settings import merge_settings, parse_settings

SNAPSHOT_FILE = Path(__file__).with_name("loss_snapshots.json")
RELATIVE_TOLERANCES = {"": 1e-3, "exact": 0, "update": 0}
STEP_COUNT = 3
SETTINGS = {
    "src": "source",
    "tgt": "target",
    "model": "tiny-fpn",
    "size": 64,
    "steps": STEP_COUNT,
    # With few proposals, a rounding difference rarely changes their order and hence the ROI sample.
    "detector": {"rpn": {"train_proposals": 8}},
}
CASES = {method: {"method": method} for method in METHODS} | {
    "teacher-distillation": {"method": "teacher", "adapt": {"labeller": "average", "erase": True}},
    "divmatch-accumulate": {"method": "divmatch", "accumulate": True},
}


def make_batch(domains, unlabelled_domains, images_per_domain, height, width):
    """Noise images with two objects each, except in domains that have no labels."""
    generator = torch.Generator().manual_seed(0)
    image_count = len(domains) * images_per_domain
    pixels = torch.randint(256, (image_count, height, width, 3), generator=generator)
    boxes, labels = torch.zeros(image_count, 4, 4), torch.zeros(image_count, 4, dtype=torch.int64)
    for index in range(image_count):
        if domains[index // images_per_domain] not in unlabelled_domains:
            boxes[index, :2] = torch.tensor([[3.0, 6, 25, 39], [31, 11, 78, 50]]) + index
            labels[index, :2] = torch.tensor([1, 2])
    sizes = torch.tensor([[height, width]] * image_count)
    return Batch(pixels.permute(0, 3, 1, 2) / 255, sizes, boxes, labels, domains)


def run_steps(trainer, batch):
    """The losses and the gradient norm of each step."""
    results = [trainer.step(step, batch.map_tensors(torch.clone)) for step in range(STEP_COUNT)]
    return {name: [result[name].item() for result in results] for name in sorted(results[0])}


def assert_matches_snapshot(name, actual):
    mode = os.environ.get("DAOD_SNAPSHOT", "")
    snapshots = json.loads(SNAPSHOT_FILE.read_text())
    if mode == "update":
        snapshots[name] = actual
        SNAPSHOT_FILE.write_text(json.dumps(snapshots, indent=1, sort_keys=True) + "\n")
    tolerance = RELATIVE_TOLERANCES[mode]
    assert actual == {
        loss: pytest.approx(values, rel=tolerance, abs=tolerance / 1000)
        for loss, values in snapshots[name].items()
    }


@pytest.fixture(autouse=True)
def _use_one_thread():
    """The thread count changes the order in which torch sums."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("name", CASES)
def test_method_losses_match_snapshot(name):
    config = resolve_settings(merge_settings(SETTINGS, CASES[name]), gpu=False).with_input_size(64)
    trainer = Trainer(module=build_method(config, ("a", "b")), config=config, precision="fp32")
    unlabelled = {"look"} if name == "teacher" else {"look", "tgt"}  # a teacher has pseudo-labels
    _, domains = max(config.get_phases().items())
    batch = make_batch(domains, unlabelled, config.batch, 64, 96)
    assert_matches_snapshot(name, run_steps(trainer, batch))


@pytest.mark.parametrize("name", TRANSLATORS)
def test_translator_losses_match_snapshot(name):
    config = parse_settings(ShiftConfig, SHIFT_PRESETS["fast"] | {"steps": STEP_COUNT, "crop": 32})
    torch.manual_seed(0)
    translator = ImageTranslator(
        constraints=TRANSLATORS[name], options=config.network, crop_size=config.crop
    )
    trainer = Trainer(module=translator, config=config, precision="fp32")
    batch = make_batch(("src", "tgt"), {"src", "tgt"}, config.batch, config.crop, config.crop)
    assert_matches_snapshot(f"shifter-{name}", run_steps(trainer, batch))
