"""Benchmarks DINOv2 against timm, and DETR against transformers, with random weights."""

import copy
from functools import partial

import pytest
import timm
import torch
from transformers import DetrConfig, DetrForObjectDetection

from daod.detector.backbones.vit import run_frozen_block
from daod.detector.huggingface.config import TransformersDetectorConfig
from daod.detector.huggingface.model import TransformersDetector
from daod.runtime.device import configure_malloc

# Model size, batch size, image height, image width.
VIT_CASES = [
    ("small", 1, 112, 112),
    ("small", 16, 112, 112),
    ("small", 1, 518, 518),
    ("base", 8, 112, 112),
    ("base", 1, 252, 336),
]
DETR_SIZES = [(448, 608), (800, 1056)]


@pytest.fixture(autouse=True)
def _run_in_inference_mode():
    configure_malloc()
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def build_references(model, images):
    """Return `model` in fp32, and in bf16 unless the CPU would emulate it, which is slower."""
    model.to(memory_format=torch.channels_last)
    references = {"fp32": partial(model, images)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        references["bf16"] = partial(copy.deepcopy(model).bfloat16(), images.bfloat16())
    return references


def create_images(batch_size, height, width):
    return torch.rand(batch_size, height, width, 3).permute(0, 3, 1, 2)


@pytest.mark.parametrize("case", VIT_CASES, ids=lambda case: "{}-{}x{}x{}".format(*case))
def test_dinov2(compare, case):
    model_size, batch_size, *size = case
    vit = timm.create_model(f"vit_{model_size}_patch14_dinov2", img_size=size).eval()
    images = create_images(batch_size, *size)

    def compute_features():
        tokens = vit._pos_embed(vit.patch_embed(images))
        for block in vit.blocks:
            tokens = run_frozen_block(block, tokens)
        return vit.forward_head(vit.norm(tokens))

    compare(compute_features, **build_references(vit, images))


@pytest.mark.parametrize("size", DETR_SIZES, ids=lambda size: "{}x{}".format(*size))
def test_detr(compare, size):
    network = DetrForObjectDetection(DetrConfig()).eval()
    config = TransformersDetectorConfig(
        backbone="hf:detr", architecture=network.config.to_json_string()
    )
    classes = list(network.config.id2label.values())
    detector = TransformersDetector(config=config, classes=classes, network=copy.deepcopy(network))
    detector.to(memory_format=torch.channels_last).eval()
    images, image_sizes = create_images(1, *size), torch.tensor([size])
    compare(
        lambda: detector.predict_queries(detector.extract_features(images, image_sizes)),
        **build_references(network, images),
    )
