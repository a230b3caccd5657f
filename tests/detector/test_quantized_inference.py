"""Tests the CPU inference path of transformers detectors against their original modules."""

import copy

import pytest
import timm
import torch
from torch import nn
from transformers import DetrConfig
from transformers.models.detr.modeling_detr import DetrEncoder, replace_batch_norm

from daod.detector.huggingface.attention import enable_quantized_attention
from daod.detector.huggingface.resnet import is_fusable_resnet, run_resnet
from daod.detector.quantized_layers import enable_quantized_layers
from daod.ops._library import native

pytestmark = pytest.mark.skipif(native.instruction_set() == "baseline", reason="needs AVX2")


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def assert_approximates(actual, expected):
    """A difference of 0 would mean that the quantized ops did not run."""
    assert 0 < (actual - expected).norm() < 1e-3 * expected.norm()


@torch.no_grad()
def create_resnet(name, **options):
    model = timm.create_model(
        name,
        features_only=True,
        out_indices=(2, 4),
        layers=(2, 1, 1, 1),
        channels=(32, 32, 32, 32),
        **options,
    )
    replace_batch_norm(model)
    for buffer in model.buffers():
        buffer.uniform_(0.2, 0.6)
    return model


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_fused_resnet_matches_timm(name):
    model, images = create_resnet(name), torch.randn(2, 3, 45, 62)
    assert is_fusable_resnet(model)
    for _ in range(2):
        with torch.no_grad():
            for actual, expected in zip(run_resnet(model, images), model(images), strict=True):
                assert_approximates(actual, expected)
            model.bn1.running_var *= 2

    gradients = [
        torch.autograd.grad(outputs[-1].square().sum(), model.conv1.weight)[0]
        for outputs in (run_resnet(model, images), model(images))
    ]
    assert_approximates(*gradients)


@pytest.mark.parametrize(
    "options",
    [
        {"output_stride": 8},
        {"avg_down": True},
        {"stem_type": "deep"},
        {"act_layer": nn.SiLU},
        {"cardinality": 2},
        {"block_args": {"attn_layer": "se"}},
    ],
    ids=str,
)
def test_other_resnets_are_not_fused(options):
    assert not is_fusable_resnet(create_resnet("resnet50", **options))


def test_quantizing_layers_keep_state_dict_and_training_results():
    original = nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Conv2d(32, 64, 3, stride=2),
        nn.Conv2d(64, 64, 3, dilation=2, padding=2),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 40),
    )
    model = copy.deepcopy(original)
    enable_quantized_layers(model)
    images = torch.randn(2, 9, 10, 32).permute(0, 3, 1, 2)
    assert list(model.state_dict()) == list(original.state_dict())
    assert torch.equal(model(images), original(images))
    with torch.no_grad():
        assert_approximates(model(images), original(images))


@pytest.mark.parametrize("padded_count", [0, 4])
def test_quantized_attention_matches_transformers(padded_count):
    config = DetrConfig(
        d_model=64,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=8,
        init_std=0.2,
        attn_implementation="sdpa",
    )
    original = DetrEncoder(config).eval()
    encoder = copy.deepcopy(original)
    enable_quantized_attention(encoder)
    tokens, mask = torch.randn(2, 11, 64), torch.ones(2, 11)
    mask[1, :padded_count] = 0
    assert torch.equal(encoder(tokens, mask)[0], original(tokens, mask)[0])
    with torch.no_grad():
        assert_approximates(encoder(tokens, mask)[0], original(tokens, mask)[0])
