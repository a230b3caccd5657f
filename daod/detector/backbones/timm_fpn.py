"""A feature pyramid on any timm model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone
from daod.detector.backbones.pyramid import build_pyramid_convs, run_top_down, subsample_map
from daod.detector.backbones.timm_trunk import TimmTrunk, find_nearest_stride
from daod.detector.layers import Conv
from daod.utils.settings import PositiveInt, Settings

_STRIDES = (4, 8, 16, 32, 64)
_P6_STRIDE = 64


class PyramidConfig(Settings, frozen=True, kw_only=True):
    """The [detector.fpn] table."""

    channels: PositiveInt = 64
    strides: tuple[int, ...] = (8, 16, 32)

    def __post_init__(self) -> None:
        consecutive_strides = [_STRIDES[start:stop] for start in range(4) for stop in (4, 5)]
        if self.strides not in consecutive_strides:
            raise ValueError(f"strides must be consecutive values of {_STRIDES} that include 32")


class _LevelInput(nn.Module):
    """Normalizes a trunk's feature map over its channels, and resamples it to a level's stride."""

    def __init__(self, *, channels: int, input_stride: int, stride: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.pooling_factor = max(stride // input_stride, 1)
        self.upsample: nn.Module = nn.Identity()
        self.out_channels = channels
        if (factor := input_stride // stride) > 1:  # a transposed convolution with that stride
            conv = Conv(channels, factor**2 * width, 1)
            self.upsample = nn.Sequential(conv, nn.GELU(), nn.PixelShuffle(factor))
            self.out_channels = width

    def forward(self, x: Tensor) -> Tensor:
        if self.pooling_factor > 1:
            x = F.max_pool2d(x, self.pooling_factor)
        return self.upsample(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


class TimmFPN(Backbone):
    """An FPN on a hierarchical model, or ViTDet's simple feature pyramid on a single-scale one.

    ViTDet is by Li, Mao, Girshick and He (ECCV 2022).

    Args:
        classifier: a timm model, which is modified in place.
    """

    pretrained_modules = ("trunk",)

    def __init__(self, *, classifier: Any, config: PyramidConfig) -> None:
        super().__init__()
        self.channels, self.strides = config.channels, config.strides
        level_strides = [stride for stride in self.strides if stride != _P6_STRIDE]
        self.trunk = trunk = TimmTrunk(model=classifier, strides=level_strides)
        self._map_indices = [
            trunk.strides.index(find_nearest_stride(trunk.strides, stride))
            for stride in level_strides
        ]
        inputs = [
            _LevelInput(
                channels=trunk.channels[index],
                input_stride=trunk.strides[index],
                stride=stride,
                width=self.channels,
            )
            for index, stride in zip(self._map_indices, level_strides, strict=True)
        ]
        self.inputs = nn.ModuleList(inputs)
        widths = [level_input.out_channels for level_input in inputs]
        self.lateral, self.output = build_pyramid_convs(widths, self.channels)

    def freeze_early_layers(self) -> None:
        self.trunk.freeze_early_layers()

    def forward(self, images: Tensor) -> list[Tensor]:
        trunk_maps = self.trunk(images)
        maps = [
            level_input(trunk_maps[index])
            for level_input, index in zip(self.inputs, self._map_indices, strict=True)
        ]
        if len(trunk_maps) > 1:
            maps = run_top_down(self.lateral, self.output, maps)
        else:
            levels = zip(self.lateral, self.output, maps, strict=True)
            maps = [output(lateral(x)) for lateral, output, x in levels]
        return [*maps, subsample_map(maps[-1])] if _P6_STRIDE in self.strides else maps
