"""An attention function for transformers' registry that uses daod's op for inference on a CPU."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from daod import ops

_IMPLEMENTATION_NAME = "daod"
_MIN_HEAD_SIZE = 32


def enable_quantized_attention(model: nn.Module) -> None:
    """Make the attention modules of `model` that use SDPA call `_compute_attention` instead.

    They get a copy of the config, so that the other modules still create SDPA's masks.
    """
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION_NAME, _compute_attention)
    configs: dict[int, Any] = {}
    module: Any
    for module in model.modules():
        config = getattr(module, "config", None)
        is_sdpa = getattr(config, "_attn_implementation", None) == "sdpa"
        if is_sdpa and type(module).__name__.endswith("Attention"):
            module.config = copy.deepcopy(config, configs)  # one copy for all modules
            module.config._attn_implementation = _IMPLEMENTATION_NAME


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Return the attention [B, Q, heads, head size] of inputs [B, heads, tokens, head size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if (
        not ops.can_quantize(query)
        or options.get("dropout")
        or options.get("is_causal", getattr(module, "is_causal", True))
        or query.shape[3] < _MIN_HEAD_SIZE
        or key.shape != value.shape
        or not (attention_mask is None or _is_key_mask(attention_mask))
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    key_bias = None
    if attention_mask is not None:
        key_bias = torch.where(attention_mask[:, 0, 0], 0.0, -torch.inf).expand(len(query), -1)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return ops.quantized_attention(query, key, value, key_bias, options.get("scaling")), None


def _is_key_mask(mask: Tensor) -> bool:
    """Return whether `mask` is boolean, and the same for all heads and queries."""
    return (
        mask.dtype == torch.bool
        and mask.dim() == 4
        and mask.shape[1] == 1
        and (mask.stride(2) == 0 or torch.equal(mask, mask[:, :, :1].expand_as(mask)))
    )
