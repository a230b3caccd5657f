"""Domain discriminators, and the gradient reversal before them.

B is the number of images, S of boxes per image, C of feature channels and D of outputs: one for the
probability of domain 1 against domain 0, or one per domain.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from daod import ops
from daod.detector import Features
from daod.detector.layers import Linear, init_normal
from daod.runtime import distributed

Normalize = Literal["always", "pyramids", "never"]


def should_normalize(setting: Normalize, strides: Sequence[int]) -> bool:
    return setting == "always" or (setting == "pyramids" and len(strides) > 1)


def fork_features(features: Features, reversal: Tensor) -> tuple[Features, Features]:
    """Return `features` for the detector, and behind gradient reversal for a discriminator."""
    forks = [ops.grad_fork(feature_map, reversal) for feature_map in features.maps]
    maps, reversed_maps = map(list, zip(*forks, strict=True))
    return features._replace(maps=maps), features._replace(maps=reversed_maps)


class _RMSNorm(torch.autograd.Function):
    """Normalizes the last axis to a root mean square of 1, saving only its output for backward.

    Under gradient reversal the backbone maximizes a cross-entropy, which it can do without bound by
    growing its features. That is impossible if the discriminator sees only their direction.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.to(torch.float32, copy=True)
        inverse_rms = math.sqrt(y.shape[-1]) / y.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        ctx.save_for_backward(y.mul_(inverse_rms), inverse_rms)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, inverse_rms = ctx.saved_tensors
        buffer = grad * y
        projection = buffer.mean(-1, keepdim=True)
        return torch.addcmul(grad, y, projection, value=-1, out=buffer).mul_(inverse_rms)


class ImageDiscriminator(nn.Module):
    """Two 1x1 convolutions that classify each location's domain, shared by all pyramid levels."""

    def __init__(
        self, *, channels: int, width: int, output_count: int, normalize: bool, bias: bool = True
    ) -> None:
        super().__init__()
        self.normalize = normalize
        self.hidden = Linear(channels, width, bias)
        self.output = nn.Linear(width, output_count, bias)
        if not normalize:
            init_normal(self.hidden, 0.001)
            init_normal(self.output, 0.001)

    def forward(self, features: Features, domains: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean cross-entropy, and each image's mean probabilities [B, D]."""
        level_outputs = []
        for level, feature_map in enumerate(features.maps):
            x = feature_map.permute(0, 2, 3, 1)
            hidden = self.hidden(_RMSNorm.apply(x) if self.normalize else x).permute(0, 3, 1, 2)
            map_sizes = features.compute_map_sizes(level)
            loss, probability = ops.patch_domain_loss(
                hidden, self.output.weight, self.output.bias, domains, map_sizes
            )
            level_outputs.append((loss, probability, map_sizes.prod(1, keepdim=True)))
        # [levels], [levels, B, D] and [levels, B, 1]
        losses, probabilities, location_counts = map(torch.stack, zip(*level_outputs, strict=True))
        loss_sum = (losses * location_counts.sum((1, 2))).sum()
        mean_loss = loss_sum / distributed.compute_loss_normalizer(location_counts.sum())
        return mean_loss, (probabilities * location_counts).sum(0) / location_counts.sum(0)


class InstanceDiscriminator(nn.Module):
    """Three linear layers that classify each box's domain."""

    def __init__(self, *, channels: int, width: int, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.first = Linear(channels, width)
        self.second = Linear(width, width)
        self.output = nn.Linear(width, 1)

    def forward(self, features: Tensor, mask: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean cross-entropy over `mask` [B, S], and the probabilities [B, S]."""
        x = self.first(_RMSNorm.apply(features) if self.normalize else features, relu=True)
        x = self.second(distributed.apply_dropout(x, 0.5, self.training))
        # The last ReLU is in the loss kernel. It commutes with the dropout before it.
        hidden = distributed.apply_dropout(x, 0.5, self.training).flatten(0, 1)
        loss, probabilities = ops.patch_domain_loss(
            hidden[..., None, None],  # each box is a 1x1 feature map, or 0x0 if it is padding
            self.output.weight,
            self.output.bias,
            domains[:, None].expand_as(mask).flatten(),
            mask.long().view(-1, 1).repeat(1, 2),
        )
        box_count = mask.sum()
        mean_loss = loss * box_count / distributed.compute_loss_normalizer(box_count)
        return mean_loss, probabilities.view_as(mask)
