"""A training step, from a batch on the device to updated weights, against reference steps.

DAOD_BENCHMARK_COMPILE=1 adds a reference under `torch.compile`, and DAOD_BENCHMARK_BATCH sets the
images per domain.
"""

import itertools
import os
from functools import partial

import pytest
import torch

from benchmarks.measure import PRECISION, USE_LARGE_INPUTS, measure_peak_tensor_bytes
from benchmarks.profiling import profile_step
from benchmarks.reference_distillation import ReferenceDistillationStep
from benchmarks.reference_training import (
    ReferenceDAFStep,
    ReferenceDivMatchStep,
    get_reference_variants,
)
from benchmarks.synthetic_data import CLASSES
from daod.dataloading.batch import Batch
from daod.engine.trainer import Trainer
from daod.pipelines.config import resolve_settings
from daod.pipelines.training import build_method
from daod.runtime.device import DTYPES, resolve_precision

OBJECTS_PER_IMAGE = 16
MODELS = {  # preset, images per domain, height, width
    "r18-fpn": ("fast", 2, 512, 704) if USE_LARGE_INPUTS else ("fast", 2, 256, 352),
    "r50-fpn": ("accurate", 1, 512, 1024) if USE_LARGE_INPUTS else ("accurate", 1, 320, 640),
    "vgg16": ("paper", 1, 512, 1024) if USE_LARGE_INPUTS else ("paper", 1, 256, 512),
}
REFERENCE_STEPS = {
    "daf": ReferenceDAFStep,
    "divmatch": ReferenceDivMatchStep,
    "teacher": ReferenceDistillationStep,
}
ALDI_OPTIONS = {"labeller": "average", "imitate": 0, "mosaics": False, "erase": True}
CASES = [*(("daf", model) for model in MODELS), ("divmatch", "vgg16"), ("teacher", "r18-fpn")]

pytestmark = pytest.mark.headline


def make_random_batch(image_count, labelled_count, height, width, domains, device):
    torch.manual_seed(0)
    pixels = torch.rand(image_count, height, width, 3).permute(0, 3, 1, 2)
    corners = torch.rand(image_count, OBJECTS_PER_IMAGE, 2) * 0.7 * torch.tensor([width, height])
    sides = (0.05 + 0.25 * torch.rand(image_count, OBJECTS_PER_IMAGE, 2)) * height
    labels = torch.randint(1, len(CLASSES) + 1, (image_count, OBJECTS_PER_IMAGE))
    labels[labelled_count:] = 0
    sizes = torch.tensor([[height, width]] * image_count)
    boxes = torch.cat([corners, corners + sides], 2)
    return Batch(*(part.to(device) for part in (pixels, sizes, boxes, labels)), domains)


def add_finite_check(step):
    """Wrap `step` to assert a finite result, because a diverged step could skip work."""

    def run_checked_step():
        assert step().isfinite()

    return run_checked_step


@pytest.mark.parametrize(("method", "model"), CASES)
def test_step(compare, add_note, device, method, model):
    preset, batch_size, height, width = MODELS[model]
    batch_size = int(os.environ.get("DAOD_BENCHMARK_BATCH", batch_size))
    if method == "divmatch" and device.type == "cpu":  # five domains, where the others have two
        height, width = height * 3 // 4, width * 3 // 4
    overrides = {"src": "-", "tgt": "-", "preset": preset, "batch": batch_size, "augment": "flip"}
    # Random weights need no download. A small learning rate keeps them finite.
    overrides |= {"weights": "random", "optimizer": {"lr": 1e-6}, "adapt": {"normalize": "always"}}
    if method == "teacher":
        overrides |= {"augment": "strong", "adapt": ALDI_OPTIONS}
    config = resolve_settings(overrides | {"method": method}, gpu=False).with_input_size(height)
    precision = resolve_precision(PRECISION, device)

    labelled_count = batch_size * (len(config.get_phases()[0]) - 1)
    batch = make_random_batch(
        labelled_count + batch_size, labelled_count, height, width, config.get_phases()[0], device
    )
    targets = [{"boxes": batch.boxes[i], "labels": batch.labels[i]} for i in range(labelled_count)]
    module = build_method(config, CLASSES).to(device)
    module.detector.backbone.freeze_early_layers()  # as in the reference
    trainer = Trainer(module=module, config=config, precision=precision)
    steps, dtype = itertools.count(), DTYPES[precision]

    def run_step():
        return trainer.step(next(steps), batch)["grad_norm"]

    references = {
        name: partial(
            REFERENCE_STEPS[method](config, len(CLASSES), device, variant, dtype),
            batch.images,
            targets,
        )
        for name, variant in get_reference_variants().items()
    }
    results = compare(run_step, **references)["references"]
    fastest = min(results.keys() - {"default"}, key=lambda name: results[name]["seconds"])

    # The reference's state has the same shapes.
    state_bytes = sum(x.nbytes for x in trainer.state_dict().values())
    gradient_bytes = sum(p.nbytes for p in trainer.optimizer.parameters.values())
    step_bytes, reference_step_bytes = (
        measure_peak_tensor_bytes(add_finite_check(step), device)
        for step in (run_step, references[fastest])
    )
    add_note(f"{labelled_count + batch_size} images of {height}x{width} in {precision}")
    peak_bytes, reference_peak_bytes = state_bytes + step_bytes, state_bytes + reference_step_bytes
    add_note(
        f"tensors peak at {peak_bytes / 1e6:.0f} MB, "
        f"{peak_bytes / reference_peak_bytes:.2f} of {fastest}'s; weights, state and gradients are "
        f"{(state_bytes + gradient_bytes) / reference_peak_bytes:.2f}"
    )
    if device.type == "cpu":
        add_note(profile_step(run_step, dtype))
