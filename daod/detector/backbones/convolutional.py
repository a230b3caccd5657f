"""The VGG16 and ResNet-FPN backbones."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone
from daod.detector.backbones.pyramid import build_pyramid_convs, run_top_down, subsample_map
from daod.detector.layers import Conv, ResidualBlock, fold_batch_norms


class VGG16(Backbone):
    """The convolutions of a timm VGG16, up to conv5_3."""

    channels = 512
    strides = (16,)
    pretrained_modules = ("body",)

    def __init__(self, *, layers: nn.Sequential) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for layer in list(layers)[:-1]:
            if isinstance(layer, nn.Conv2d):
                conv = Conv(layer.in_channels, layer.out_channels, 3)
                conv.load_state_dict(layer.state_dict())
                layer = conv
            self.body.append(layer)

    def freeze_early_layers(self) -> None:
        self.body[:10].requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images
        for layer in self.body:
            if isinstance(layer, Conv):
                x = layer(x, relu=True)
            elif isinstance(layer, nn.MaxPool2d):
                x = layer(x)
        return [x]


class ResNetFPN(Backbone):
    """A feature pyramid network on a ResNet with frozen batch norms.

    Args:
        resnet: a timm or torchvision ResNet, which is modified in place.
        widths: the output channels of its four stages.
        levels: the number of stages, from the last, that the pyramid uses.
        channels: of every output map.
        has_p6: whether to append a subsampled copy of the last map (P6).
    """

    pretrained_modules = ("stem", "stages")

    def __init__(
        self, *, resnet: Any, widths: list[int], levels: int, channels: int, has_p6: bool
    ) -> None:
        super().__init__()
        fold_batch_norms(resnet)
        self.stem = resnet.conv1
        self.stages = nn.ModuleList(
            nn.Sequential(*map(ResidualBlock, getattr(resnet, f"layer{i}"))) for i in range(1, 5)
        )
        self.lateral, self.output = build_pyramid_convs(widths[-levels:], channels)
        self.channels = channels
        self.has_p6 = has_p6
        self.strides = (4, 8, 16, 32)[-levels:] + ((64,) if has_p6 else ())

    def freeze_early_layers(self) -> None:
        self.stem.requires_grad_(False)
        self.stages[0].requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        # ReLU commutes with max pooling, which leaves it a quarter of the elements.
        x = F.max_pool2d(self.stem(images), 3, 2, 1).relu_()
        stage_outputs = []
        for stage in self.stages:
            x = stage(x)
            stage_outputs.append(x)
        maps = run_top_down(self.lateral, self.output, stage_outputs[-len(self.lateral) :])
        return [*maps, subsample_map(maps[-1])] if self.has_p6 else maps
