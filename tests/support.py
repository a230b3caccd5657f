"""Small models, batches and runs for the tests."""

import msgspec
import torch

import daod
from daod.dataloading.batch import Batch
from daod.demo.scenes import write_scenes
from daod.detector import MODELS, build_detector

TINY = {"model": "tiny-fpn", "preset": "fast", "size": 64, "steps": 3, "device": "cpu"}
TINY_SHIFT = {
    "steps": 2,
    "size": 40,
    "crop": 32,
    "optimizer": {"lr": 0.05},  # so that two steps change the translated images
    "network": {"width": 4, "blocks": 1, "discriminator_width": 4, "pool": 3},
}


def build_test_detector(model="tiny-fpn", classes=("a", "b"), **roi):
    torch.manual_seed(0)
    config = MODELS[model]
    config = msgspec.structs.replace(config, roi=msgspec.structs.replace(config.roi, **roi))
    return build_detector(config, classes)


def make_batch(labelled=2, unlabelled=0, domains=None):
    """Return noise images of mixed sizes, padded to 96x128. A labelled one has two objects."""
    image_count = labelled + unlabelled
    images = torch.rand(image_count, 3, 96, 128, generator=torch.Generator().manual_seed(1))
    sizes = torch.tensor([[96, 128], [70, 100], [90, 66]] * image_count)[:image_count]
    boxes, labels = torch.zeros(image_count, 4, 4), torch.zeros(image_count, 4, dtype=torch.int64)
    boxes[:labelled, :2] = torch.tensor([[5.0, 8, 40, 50], [30, 20, 62, 66]])
    labels[:labelled, :2] = torch.tensor([1, 2])
    if domains is None:
        domains = ("src", "tgt") if unlabelled else ("src",)
    return Batch(images, sizes, boxes, labels, domains)


def write_test_scenes(root):
    write_scenes(root, train=6, val=4, size=(128, 64))
    return root


def train_tiny_run(root, out, **settings):
    settings = {"src": "cityscapes", "tgt": "foggy", "data_root": root, **TINY, **settings}
    settings = {"method": "daf", "report": False} | settings
    return daod.train(out=out, quiet=True, **settings)


def have_same_weights(first_run, second_run):
    first_state, second_state = (daod.load(run).state_dict() for run in (first_run, second_run))
    return all(torch.equal(tensor, second_state[name]) for name, tensor in first_state.items())
