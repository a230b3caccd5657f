"""The domain losses of DA Faster R-CNN, for the method `daf` and for other detectors.

B is the number of images, C of feature channels, R of boxes in all images, and F of instance
feature channels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from daod import ops
from daod.detector import Features
from daod.methods.discriminators import (
    ImageDiscriminator,
    InstanceDiscriminator,
    Normalize,
    should_normalize,
)
from daod.runtime import distributed
from daod.utils.settings import NonNegativeFloat, PositiveInt, Settings, parse_settings


class DAFOptions(Settings, frozen=True, kw_only=True):
    # The loss weights of equations 6, 7 and 8. A loss with weight 0 is not computed.
    image: NonNegativeFloat = 0.1
    instance: NonNegativeFloat = 0.1
    consistency: NonNegativeFloat = 0.1
    reversal: NonNegativeFloat = 0.1  # the gradient reversal coefficient
    normalize: Normalize = "always"  # when to normalize the discriminators' input
    image_width: PositiveInt = 512
    instance_width: PositiveInt = 1024


class Instances(NamedTuple):
    """Instance features in N groups of S boxes, each group from one image."""

    features: Tensor  # [N, S, F]
    mask: Tensor  # [N, S], False for padding
    image_indices: Tensor | slice = slice(None)  # [N], by default one group per image


class DomainLossesMixin(nn.Module):
    """Adds the discriminators `image` and `instance` to a module, and computes their losses.

    It is a mixin, not a submodule, because checkpoints store these names without a prefix.
    """

    image: ImageDiscriminator | None
    instance: InstanceDiscriminator | None
    reversal: Tensor

    def add_discriminators(
        self,
        options: DAFOptions,
        channels: int,
        strides: Sequence[int],
        instance_channels: int | None,
    ) -> None:
        """Add the required discriminators. Without `instance_channels`, only the image one."""
        names = ("image", "instance", "consistency") if instance_channels else ("image",)
        self.weights = {name: getattr(options, name) for name in names if getattr(options, name)}
        normalize = should_normalize(options.normalize, strides)
        self.image = self.instance = None
        if self.weights.keys() & {"image", "consistency"}:
            self.image = ImageDiscriminator(
                channels=channels, width=options.image_width, output_count=1, normalize=normalize
            )
        if instance_channels and self.weights.keys() & {"instance", "consistency"}:
            self.instance = InstanceDiscriminator(
                channels=instance_channels, width=options.instance_width, normalize=normalize
            )
        self.register_buffer("reversal", torch.tensor(options.reversal), persistent=False)

    def compute_domain_losses(
        self, reversed_features: Features, instances: Instances | None, domains: Tensor
    ) -> dict[str, Tensor]:
        """Compute the weighted losses.

        Args:
            reversed_features: the feature maps, after gradient reversal.
            instances: before gradient reversal. Required if there is an instance discriminator.
            domains: [B], 0 for a source image and 1 for a target image.
        """
        losses = {}
        if self.instance is not None:
            assert instances is not None
            reversed_instances = ops.grad_reverse(instances.features, self.reversal)
            losses["instance"], instance_probabilities = self.instance(
                reversed_instances, instances.mask, domains[instances.image_indices]
            )
        # Last, so that its backward pass runs first and frees its maps before the box head's peak.
        if self.image is not None:
            losses["image"], image_probabilities = self.image(reversed_features, domains)
        if instances is not None and "consistency" in self.weights:
            differences = instance_probabilities - image_probabilities[instances.image_indices]
            losses["consistency"] = distributed.compute_masked_mean(
                differences.abs(), instances.mask
            )
        return {name: weight * losses[name] for name, weight in self.weights.items()}


class DomainLosses(DomainLossesMixin):
    """Domain discriminators behind gradient reversal. Train them together with the detector.

    Args:
        channels: C, of every feature map.
        strides: of each feature map, finest first.
        embedding: F. Without it there is only the image-level loss, as for a one-stage detector.
        options: those of the method `daf`, such as `image=1.0` or `reversal=0.5`.
    """

    def __init__(
        self, *, channels: int, strides: Sequence[int], embedding: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.add_discriminators(parse_settings(DAFOptions, options), channels, strides, embedding)

    def forward(
        self,
        maps: Sequence[Tensor],
        domains: Tensor,
        embeddings: Tensor | None = None,
        owners: Tensor | None = None,
        *,
        sizes: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the weighted losses "image", "instance" and "consistency".

        Args:
            maps: [B, C, H, W] for each stride, of source and target images together.
            domains: [B] int64, 0 for a source image and 1 for a target image.
            embeddings: [R, F], the box head's features of each box.
            owners: [R] int64, each box's image index.
            sizes: [B, 2] int64, each image's (height, width) before padding, which is then excluded
                from the losses.
        """
        if len(maps) != len(self.strides):
            raise ValueError(f"There are {len(maps)} maps for {len(self.strides)} strides.")
        height, width = (length * self.strides[0] for length in maps[0].shape[2:])
        if sizes is None:
            sizes = torch.stack([torch.full_like(domains, length) for length in (height, width)], 1)
        reversed_maps = [ops.grad_reverse(feature_map, self.reversal) for feature_map in maps]
        reversed_features = Features(reversed_maps, self.strides, sizes, (height, width))

        instances = None
        if self.instance is not None:
            if embeddings is None or owners is None:
                raise ValueError("The instance and consistency losses need embeddings and owners.")
            mask = torch.ones_like(owners, dtype=torch.bool)[:, None]
            instances = Instances(embeddings[:, None], mask, owners)
        return self.compute_domain_losses(reversed_features, instances, domains)
