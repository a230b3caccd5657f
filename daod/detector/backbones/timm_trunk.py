"""The feature maps of any timm model, at power-of-two strides and for any padded input size."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.backbones import timm_layers
from daod.detector.backbones.interpolation import MatrixInterpolationMode
from daod.utils.errors import UserError
from daod.utils.geometry import PAD_MULTIPLE

_PROBE_SIZE = (3 * PAD_MULTIPLE, 5 * PAD_MULTIPLE)  # not square, and odd multiples of the padding


def get_dynamic_size_options(name: str) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` that let the model `name` take any input size."""
    from timm.models import is_model_in_modules

    if is_model_in_modules(
        name, ["vision_transformer", "vision_transformer_hybrid", "deit", "eva"]
    ):
        return {"dynamic_img_size": True}
    if is_model_in_modules(
        name, ["swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"]
    ):
        return {"strict_img_size": False}
    return {}


class TimmTrunk(nn.Module):
    """Maps images [B, 3, H, W] to timm's feature maps [B, C, H / stride, W / stride].

    If the model's own strides are not powers of two, as with 14 px patches, its input is resized.
    If it takes only one input size, it runs on non-overlapping windows of the image.

    Attributes:
        strides: of each feature map, finest first.
        channels: of each feature map.
        window_size: the (height, width) of the windows, or None if the model takes any size.
    """

    def __init__(self, *, model: Any, strides: Sequence[int]) -> None:
        """Select, for each of `strides`, the last feature map of `model` at the nearest stride.

        `model` is a timm classifier, which is modified in place.
        """
        super().__init__()
        name = model.pretrained_cfg["architecture"]
        reductions = _get_reductions(model)
        index_by_stride = {
            stride: index
            for index, reduction in enumerate(reductions)
            if (stride := 2 ** round(math.log2(reduction))) <= PAD_MULTIPLE
        }
        if not index_by_stride:
            raise UserError(
                f"timm's {name} has no feature maps with a stride of at most {PAD_MULTIPLE}, so it "
                "cannot be a backbone. Pass another --model, such as timm:convnext_tiny."
            )
        self.strides = sorted({find_nearest_stride(index_by_stride, stride) for stride in strides})
        self._indices = [index_by_stride[stride] for stride in self.strides]
        self._last_reduction = reductions[self._indices[-1]]
        self._is_plain = len(set(reductions)) == 1
        self._native_size = tuple(model.pretrained_cfg["input_size"][1:])
        self.window_size: tuple[int, ...] | None = None
        self.model = model
        try:
            model.prune_intermediate_layers(self._indices, prune_norm=not self._is_plain)
            timm_layers.use_fast_layers(model)
            self.to(memory_format=torch.channels_last).train()
            with torch.enable_grad():
                maps = self._probe_input_sizes()
        except Exception as error:  # timm's models share no error type
            raise UserError(
                f"timm's {name} does not return 2-D feature maps ({type(error).__name__}: {error})."
                " Pass another --model, such as timm:convnext_tiny."
            ) from error
        self.channels = [feature_map.shape[1] for feature_map in maps]
        timm_layers.freeze_unused_parameters(model, maps)

    def train(self, mode: bool = True) -> Self:
        """Keep the model in eval mode, so that an image's features do not depend on its batch."""
        self.training = mode
        timm_layers.set_deterministic_mode(self.model)
        return self

    def calibrate_batch_norms(self) -> None:
        """Fit the running statistics of a randomly initialized model, on a noise image."""
        size = self.window_size or _PROBE_SIZE
        timm_layers.calibrate_batch_norms(self.model, lambda: self(torch.randn(1, 3, *size)))

    def freeze_early_layers(self) -> None:
        """Freeze the stem, with any position embedding, and the batch norms."""
        from timm.models import group_parameters

        matcher = self.model.group_matcher(coarse=True)
        groups = group_parameters(self.model, matcher, return_values=True)
        for parameter in groups[0] if len(groups) > 1 else ():
            parameter.requires_grad_(False)
        for norm in timm_layers.get_batch_norms(self.model):
            norm.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.window_size is not None:
            return self._forward_windows(images, *self.window_size)
        if self._last_reduction != self.strides[-1]:
            size = [side // self.strides[-1] * self._last_reduction for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        return self._forward_model(images)

    def _forward_model(self, images: Tensor) -> list[Tensor]:
        with MatrixInterpolationMode() if torch.compiler.is_exporting() else nullcontext():
            return self.model.forward_intermediates(
                images,
                indices=self._indices,
                norm=self._is_plain,
                stop_early=True,
                output_fmt="NCHW",
                intermediates_only=True,
            )

    def _forward_windows(
        self, images: Tensor, window_height: int, window_width: int
    ) -> list[Tensor]:
        image_count, _, height, width = images.shape
        row_count = (height + window_height - 1) // window_height
        column_count = (width + window_width - 1) // window_width
        padding = 0, column_count * window_width - width, 0, row_count * window_height - height
        windows = F.pad(images, padding).reshape(
            image_count, 3, row_count, window_height, column_count, window_width
        )
        windows = windows.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, window_height, window_width)
        maps = self._forward_model(_resize(windows, self._native_size))
        merged_maps = []
        for x, stride in zip(maps, self.strides, strict=True):
            x = _resize(x, (window_height // stride, window_width // stride))
            x = x.unflatten(0, (image_count, row_count, column_count)).permute(0, 3, 1, 4, 2, 5)
            x = x.flatten(4).flatten(2, 3)
            merged_maps.append(x.narrow(2, 0, height // stride).narrow(3, 0, width // stride))
        return merged_maps

    def _probe_input_sizes(self) -> list[Tensor]:
        """Set `window_size` unless the model takes any size. Return the maps of a blank image."""
        height, width = _PROBE_SIZE
        expected_sizes = [(height // stride, width // stride) for stride in self.strides]
        try:
            maps = self(torch.zeros(1, 3, height, width))
            if [feature_map.shape[2:] for feature_map in maps] == expected_sizes:
                return maps
        except (AssertionError, RuntimeError, ValueError, IndexError):
            pass  # a model that fails at its native size too raises the error below
        scale = self.strides[-1] / self._last_reduction
        self.window_size = tuple(
            round(side * scale / PAD_MULTIPLE) * PAD_MULTIPLE for side in self._native_size
        )
        return self(torch.zeros(1, 3, *self.window_size))


def find_nearest_stride(strides: Iterable[int], target_stride: int) -> int:
    return min(strides, key=lambda stride: abs(math.log2(stride / target_stride)))


def _get_reductions(model: Any) -> list[int]:
    """Return timm's stride of each feature map of `model`, or [] if it has none."""
    feature_info = getattr(model, "feature_info", [])
    return [stage["reduction"] for stage in getattr(feature_info, "info", feature_info)]


def _resize(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode="bilinear")
