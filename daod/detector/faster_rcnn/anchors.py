"""Anchor generation. Anchors are ordered by level, row, column, aspect ratio and size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from daod.detector.structures import Features
from daod.utils.settings import PositiveFloat, Settings


class AnchorConfig(Settings, frozen=True, kw_only=True):
    sizes: tuple[tuple[PositiveFloat, ...], ...]  # per level, the square roots of the areas
    aspect_ratios: tuple[PositiveFloat, ...] = (0.5, 1.0, 2.0)  # height over width
    offset: float = 0.0  # of the anchor centres from their cell's corner, in strides

    def __post_init__(self) -> None:
        if len({len(level) for level in self.sizes}) != 1 or not self.anchors_per_cell:
            raise ValueError("every level needs the same number of anchors, and at least one")

    @property
    def anchors_per_cell(self) -> int:
        """The number of anchors at each cell of a feature map."""
        return len(self.sizes[0]) * len(self.aspect_ratios)


class Anchors(NamedTuple):
    boxes: Tensor  # [A, 4]
    level_offsets: Tensor  # [levels], the index of each level's first anchor
    grid_sizes: Tensor  # [levels, 2], each level's (width, height)
    anchors_per_cell: int

    def unravel_indices(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the level [N], cell (x, y) [N, 2] and index within the cell [N] of `indices`."""
        levels = (indices[:, None] >= self.level_offsets).sum(1) - 1
        level_indices = indices - self.level_offsets[levels]
        cell_indices = level_indices // self.anchors_per_cell
        widths = self.grid_sizes[levels, 0]
        cells = torch.stack([cell_indices % widths, cell_indices // widths], 1)
        return levels, cells, level_indices % self.anchors_per_cell


def get_anchors_for_features(config: AnchorConfig, features: Features) -> Anchors:
    grid_sizes = tuple((level.shape[3], level.shape[2]) for level in features.maps)
    is_captured = features.image_sizes.is_cuda and torch.cuda.is_current_stream_capturing()
    get_anchors: Callable[..., Anchors] = generate_anchors
    if is_captured:
        get_anchors = _get_persistent_anchors
    elif torch.compiler.is_exporting():  # symbolic sizes and traced tensors must not be cached
        get_anchors = generate_anchors.__wrapped__
    return get_anchors(config, grid_sizes, features.padded_size, features.image_sizes.device)


@functools.lru_cache(maxsize=16)
def generate_anchors(
    config: AnchorConfig,
    grid_sizes: tuple[tuple[int, int], ...],
    padded_size: tuple[int, int],
    device: torch.device,
) -> Anchors:
    """Generate the anchors of all levels.

    Args:
        grid_sizes: each feature map's (width, height).
        padded_size: the batch's (height, width).
    """
    height_ratios = torch.tensor(config.aspect_ratios, dtype=torch.float32).sqrt()
    unit_sizes = torch.stack([1 / height_ratios, height_ratios], 1)
    level_boxes, level_offsets = [], [0]
    for sizes, (width, height) in zip(config.sizes, grid_sizes, strict=True):
        half_sizes = unit_sizes[:, None] * torch.tensor(sizes, dtype=torch.float32)[:, None] / 2
        half_sizes = half_sizes.reshape(-1, 2).round()
        # torchvision's spacing, which is below the stride if that does not divide the padded size.
        x = (torch.arange(width) + config.offset) * (padded_size[1] // width)
        y = (torch.arange(height) + config.offset) * (padded_size[0] // height)
        centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).reshape(-1, 1, 2)
        boxes = torch.cat([centres - half_sizes, centres + half_sizes], -1).reshape(-1, 4)
        level_boxes.append(boxes)
        level_offsets.append(level_offsets[-1] + boxes.shape[0])
    return Anchors(
        boxes=torch.cat(level_boxes).to(device, torch.float32),
        level_offsets=torch.tensor(level_offsets[:-1]).to(device),
        grid_sizes=torch.tensor(grid_sizes).to(device),
        anchors_per_cell=config.anchors_per_cell,
    )


# A CUDA graph reads the anchors at their addresses, so they must never be evicted.
_get_persistent_anchors = functools.cache(generate_anchors)
