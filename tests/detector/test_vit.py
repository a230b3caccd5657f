"""Tests `run_frozen_block` against timm's blocks."""

from functools import partial

import pytest
import torch
from timm.layers import RmsNorm, SwiGLUPacked
from timm.models.vision_transformer import Block
from torch import nn

from daod.detector.backbones.vit import run_frozen_block
from daod.ops._library import native

needs_simd = pytest.mark.skipif(native.instruction_set() == "baseline", reason="needs AVX2")


def make_block(**options):
    torch.manual_seed(0)
    block = Block(48, 3, **options).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.15 if parameter.dim() == 2 else 0.7)
    return block


@needs_simd
@pytest.mark.parametrize("options", [{"qkv_bias": True, "init_values": 1.0}, {"proj_bias": False}])
@torch.no_grad()
def test_quantized_block_matches_timm_after_weight_updates(options):
    block, tokens = make_block(**options), torch.randn(30, 17, 48)
    names = list(block.state_dict())
    for _ in range(2):
        actual, expected = run_frozen_block(block, tokens), block(tokens)
        assert 0 < (actual - expected).norm() < 5e-4 * expected.norm()
        assert torch.equal(run_frozen_block(block, tokens[25:26]), actual[25:26])
        block.norm2.weight.mul_(2)
    assert list(block.state_dict()) == names


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True},
        {"act_layer": nn.ReLU},
        {"act_layer": partial(nn.GELU, approximate="tanh")},
        {"norm_layer": RmsNorm},
        {"mlp_layer": SwiGLUPacked},
        {"proj_drop": 0.5},
        {"drop_path": 0.5},
    ],
)
@torch.no_grad()
def test_other_architectures_use_timm(options):
    block, tokens = make_block(**options), torch.randn(4, 5, 48)
    torch.manual_seed(0)
    expected = block(tokens)
    torch.manual_seed(0)
    assert torch.equal(run_frozen_block(block, tokens), expected)


def test_autograd_autocast_hooks_and_environment_variable_disable_quantization(monkeypatch):
    block, tokens = make_block(), torch.randn(2, 5, 48)

    def uses_timm():
        return torch.equal(run_frozen_block(block, tokens), block(tokens))

    assert uses_timm()
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert uses_timm()
        with block.mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output):
            assert uses_timm()
        monkeypatch.setenv("DAOD_QUANTIZE", "0")
        assert uses_timm()
