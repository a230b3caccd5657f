"""The last layer of a patch-wise domain discriminator, fused with its loss.

Shapes: B images, C channels, H x W patches, D outputs.
"""

from typing import Any

import torch
from torch import Tensor

from daod.ops._shared import (
    check_same_device,
    forbid_second_derivative,
    get_accumulation_dtype,
    is_channels_last,
    make_empty_feature_map,
)


def patch_domain_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    domains: Tensor,
    sizes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Applies a ReLU and a 1x1 convolution, then the cross-entropy with each image's domain.

    Args:
        hidden: [B, C, H, W], before the ReLU.
        weight: [D, C]. D = 1 gives the logit of domain 1 for binary cross-entropy; D > 1 gives
            softmax logits.
        bias: [D].
        domains: [B] int64 domain labels. An out-of-range label makes the loss NaN.
        sizes: [B, 2] int64, the (height, width) of each image's unpadded top-left region.

    Returns:
        loss: the mean over the valid patches of all images, or 0 if there are none.
        mean_probability: [B, D], the mean over each image's valid patches, or 0 if there are none.

        Both are differentiable, and fp32 unless `hidden` is fp64.
    """
    if hidden.dim() != 4:
        raise ValueError(
            f"patch_domain_loss: hidden must have shape [B, C, H, W], not {list(hidden.shape)}"
        )
    dtype = get_accumulation_dtype(hidden)
    loss, mean_probability, _, _ = torch.ops.daod.patch_domain_loss.default(
        hidden,
        weight.to(dtype),
        None if bias is None else bias.to(dtype),
        domains,
        sizes,
        is_channels_last(hidden),
    )
    return loss, mean_probability


@torch.library.register_fake("daod::patch_domain_loss")
def _patch_domain_loss_fake(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    domains: Tensor,
    sizes: Tensor | None,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_same_device(hidden, weight, bias, domains, sizes)
    batch_size, _, height, width = hidden.shape
    output_count = weight.shape[0]
    return (
        weight.new_empty(()),
        weight.new_empty((batch_size, output_count)),
        weight.new_empty((batch_size, height, width, output_count)),
        domains.new_empty(()),
    )


@torch.library.register_fake("daod::patch_domain_loss_backward")
def _patch_domain_loss_backward_fake(
    grad_loss: Tensor,
    grad_mean_probability: Tensor,
    hidden: Tensor,
    weight: Tensor,
    *arguments: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        make_empty_feature_map(hidden, hidden.shape, channels_last=arguments[-1]),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[:1]),
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, _bias, domains, sizes, ctx.channels_last = inputs
    _loss, _mean_probability, probabilities, valid_count = output
    ctx.mark_non_differentiable(probabilities)
    ctx.save_for_backward(hidden, weight, domains, sizes, probabilities, valid_count)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    grad_hidden, grad_weight, grad_bias = torch.ops.daod.patch_domain_loss_backward.default(
        *grads[:2], *ctx.saved_tensors, ctx.channels_last
    )
    return (
        grad_hidden,
        grad_weight,
        grad_bias if ctx.needs_input_grad[2] else None,
        None,
        None,
        None,
    )


torch.library.register_autograd("daod::patch_domain_loss", _backward, setup_context=_setup_context)
forbid_second_derivative("daod::patch_domain_loss_backward")
