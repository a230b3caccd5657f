"""A small feature pyramid on a frozen DINOv2 (Oquab and others, TMLR 2024)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone
from daod.detector.backbones.vit import run_frozen_block
from daod.detector.layers import Conv, Linear
from daod.runtime import distributed

# The patch embedding is resampled from 14 px, so that the strides match the other backbones'.
PATCH_SIZE = 16
TIMM_NAME = "vit_small_patch14_dinov2.lvd142m"
TIMM_OPTIONS: dict[str, Any] = {
    "patch_size": PATCH_SIZE,
    "img_size": 37 * PATCH_SIZE,
    "dynamic_img_size": True,
}
OUTPUT_BLOCK_INDICES = (6, 11)  # a middle block for localization, and the last for classification


class DINOv2(Backbone):
    channels = 64
    strides = (8, 16, 32)
    pretrained_modules = ("vit",)
    has_frozen_trunk = True
    tta_scale = 1 / 2**0.5

    def __init__(self, *, vit: Any) -> None:
        super().__init__()
        self.vit = vit.requires_grad_(False)
        token_channels = len(OUTPUT_BLOCK_INDICES) * vit.embed_dim
        self.fine = Linear(token_channels, 4 * self.channels)
        self.coarse = Linear(token_channels, self.channels)
        self.output = nn.ModuleList(Conv(self.channels, self.channels, 3) for _ in self.strides)

    @torch.no_grad()
    def forward_trunk(self, images: Tensor) -> Tensor:
        """Return the concatenated patch tokens [B, H / 16, W / 16, C] of the output blocks."""
        vit = self.vit
        patches = vit.patch_embed(images)
        grid_size = patches.shape[1:3]
        positions = vit.pos_embed[:, 1:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        positions = F.interpolate(positions, grid_size, mode="bicubic").permute(0, 2, 3, 1)
        class_tokens = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(images), -1, -1)
        x = torch.cat([class_tokens, (patches + positions).flatten(1, 2)], 1)
        block_outputs = []
        for index, block in enumerate(vit.blocks):
            x = run_frozen_block(block, x)
            if index in OUTPUT_BLOCK_INDICES:
                block_outputs.append(vit.norm(x[:, 1:]))
        return torch.cat(block_outputs, 2).unflatten(1, grid_size)

    def forward_neck(self, trunk_features: Tensor) -> list[Tensor]:
        tokens = distributed.apply_dropout(trunk_features, 0.1, self.training)
        fine = F.gelu(self.fine(tokens)).permute(0, 3, 1, 2)
        coarse = F.gelu(self.coarse(tokens)).permute(0, 3, 1, 2)
        levels = F.pixel_shuffle(fine, 2), coarse, F.avg_pool2d(coarse, 2)
        return [conv(level) for conv, level in zip(self.output, levels, strict=True)]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.forward_neck(self.forward_trunk(images))
