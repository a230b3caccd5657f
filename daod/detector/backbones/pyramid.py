"""The layers of a feature pyramid network (Lin and others, CVPR 2017)."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.layers import Conv


def build_pyramid_convs(
    widths: Sequence[int], channels: int
) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Return the lateral and output convolutions from maps of `widths` channels to `channels`."""
    lateral_convs = nn.ModuleList(Conv(width, channels, 1) for width in widths)
    output_convs = nn.ModuleList(Conv(channels, channels, 3) for _ in widths)
    for conv in (*lateral_convs, *output_convs):
        nn.init.kaiming_uniform_(conv.get_parameter("weight"), a=1)
        nn.init.zeros_(conv.get_parameter("bias"))
    return lateral_convs, output_convs


def run_top_down(
    lateral_convs: nn.ModuleList, output_convs: nn.ModuleList, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the pyramid of the feature maps `inputs`. All lists are finest first."""
    maps: list[Tensor] = []
    top_down = None
    for lateral, output, x in reversed(list(zip(lateral_convs, output_convs, inputs, strict=True))):
        upsampled = None if top_down is None else F.interpolate(top_down, size=x.shape[-2:])
        top_down = lateral(x, upsampled)
        maps.insert(0, output(top_down))
    return maps


def subsample_map(feature_map: Tensor) -> Tensor:
    """Return every second row and column of `feature_map`, which gives P6 from P5."""
    return F.max_pool2d(feature_map, 1, 2)
