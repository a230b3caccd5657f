"""The interface of a backbone."""

from torch import Tensor, nn


class Backbone(nn.Module):
    """Maps normalized images [B, 3, H, W] to a list of feature maps, finest first.

    Attributes:
        channels: of every feature map.
        strides: of each feature map.
        pretrained_modules: the names of the submodules that pretrained weights initialize.
        has_frozen_trunk: whether `forward` is `forward_neck` after a `forward_trunk` that never
            trains, so that the trunk's output can be cached.
        tta_scale: the scale of the flipped view in a teacher's test-time augmentation.
    """

    channels: int
    strides: tuple[int, ...]
    pretrained_modules: tuple[str, ...] = ()
    has_frozen_trunk = False
    tta_scale = 1.25

    def freeze_early_layers(self) -> None:
        """Freeze the layers that are not fine-tuned from pretrained weights."""

    def forward_trunk(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward_neck(self, trunk_features: Tensor) -> list[Tensor]:
        raise NotImplementedError
