"""Inference on the blocks of a frozen timm vision transformer, with quantized ops on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from daod import ops

# Batches are split so that a block's intermediate tensors stay in the last-level cache.
CHUNK_TOKENS_PER_THREAD = 384


class _QuantizedBlock(NamedTuple):
    """A block's linear layers, with the layer norms' parameters and the LayerScales folded in."""

    qkv: ops.QuantizedLayer
    projection: ops.QuantizedLayer
    fc1: ops.QuantizedLayer
    fc2: ops.QuantizedLayer


_QUANTIZED_BLOCKS = ops.WeightCache[_QuantizedBlock]()


def run_frozen_block(block: Any, tokens: Tensor) -> Tensor:
    """Return `block(tokens)` for a timm `Block` and `tokens` [B, N, C].

    If `ops.can_quantize(tokens)` and the block has DINOv2's structure, the products are in int16.
    """
    if not ops.can_quantize(tokens) or not tokens.numel() or not _is_supported(block):
        return block(tokens)
    layers = _QUANTIZED_BLOCKS.get_value(block, block.parameters(), lambda: _quantize_block(block))
    chunk_size = max(1, CHUNK_TOKENS_PER_THREAD * torch.get_num_threads() // tokens.shape[1])
    outputs = [_run_quantized_block(block, layers, chunk) for chunk in tokens.split(chunk_size)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _run_quantized_block(block: Any, layers: _QuantizedBlock, tokens: Tensor) -> Tensor:
    qkv = ops.quantized_linear(tokens, layers.qkv, norm_epsilon=block.norm1.eps)
    query, key, value = qkv.unflatten(2, (3, block.attn.num_heads, -1)).unbind(2)
    attended = ops.quantized_attention(query, key, value).flatten(2)
    tokens = ops.quantized_linear(attended, layers.projection, residual=tokens)
    hidden = ops.quantized_linear(
        tokens, layers.fc1, norm_epsilon=block.norm2.eps, activation="gelu"
    )
    return ops.quantized_linear(hidden, layers.fc2, residual=tokens)


def _is_supported(block: Any) -> bool:
    """Return whether `_run_quantized_block` computes the same function as `block`."""
    from timm import layers
    from timm.models.vision_transformer import Block

    norms = nn.LayerNorm, layers.LayerNorm
    types_by_name: dict[str, tuple[type, ...]] = {
        "": (Block,),
        "attn": (layers.Attention,),
        "mlp": (layers.Mlp,),
        "mlp.act": (nn.GELU, layers.GELU),
        **dict.fromkeys(("norm1", "norm2"), norms),
        **dict.fromkeys(("ls1", "ls2"), (layers.LayerScale, nn.Identity)),
        **dict.fromkeys(("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"), (nn.Linear,)),
    }
    for name, module in block.named_modules():
        if isinstance(module, nn.Dropout | layers.DropPath):
            probability = module.p if isinstance(module, nn.Dropout) else module.drop_prob
            if module.training and probability:
                return False
        elif type(module) not in types_by_name.get(name, (nn.Identity,)):
            return False
        if module._forward_hooks or module._forward_pre_hooks:
            return False
    return (
        getattr(block.mlp.act, "approximate", "none") == "none"
        and block.norm1.weight is not None
        and block.attn.qkv.weight.dtype == torch.float32
    )


def _fold_norm(norm: nn.LayerNorm, linear: nn.Linear) -> ops.QuantizedLayer:
    bias: Tensor | None = linear.bias
    if norm.bias is not None:
        # The order of a matrix-vector product's sums could depend on the thread count.
        shift = (linear.weight * norm.bias).sum(1)
        bias = shift if bias is None else bias + shift
    return ops.quantize_layer(linear.weight * norm.weight, bias)


def _fold_layer_scale(linear: nn.Linear, layer_scale: Any) -> ops.QuantizedLayer:
    if isinstance(layer_scale, nn.Identity):
        return ops.quantize_layer(linear.weight, linear.bias)
    bias = None if linear.bias is None else linear.bias * layer_scale.gamma
    return ops.quantize_layer(linear.weight * layer_scale.gamma[:, None], bias)


def _quantize_block(block: Any) -> _QuantizedBlock:
    return _QuantizedBlock(
        _fold_norm(block.norm1, block.attn.qkv),
        _fold_layer_scale(block.attn.proj, block.ls1),
        _fold_norm(block.norm2, block.mlp.fc1),
        _fold_layer_scale(block.mlp.fc2, block.ls2),
    )
