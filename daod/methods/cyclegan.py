"""CycleGAN's networks (Zhu, Park, Isola and Efros, ICCV 2017), on images in -1..1."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod import ops
from daod.detector.layers import init_normal


class InstanceNorm(nn.GroupNorm):
    """One group per channel. Unlike InstanceNorm2d, this stays in channels-last order."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.requires_grad) or x.shape[2] * x.shape[3] == 1:
            return super().forward(x)
        # On a CPU the group norm's backward pass takes one channel at a time, and is 4x slower.
        return torch.cat([F.batch_norm(image, None, None, training=True) for image in x.split(1)])


def _build_conv_block(conv: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0.0) -> nn.Module:
    activation = nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)
    return nn.Sequential(conv, InstanceNorm(conv.out_channels), activation)


def _init_weights(network: nn.Module, norm: bool) -> None:
    """Apply CycleGAN's initialization or, without `norm`, replace each instance norm by a bias."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and norm:
                init_normal(layer, 0.02)
            elif isinstance(layer, nn.GroupNorm) and not norm:
                setattr(parent, name, Bias(layer.num_channels))


class Bias(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias.to(x.dtype)[:, None, None]


class Conv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride[0], int(self.padding[0]))


class UpsamplingConv(nn.ConvTranspose2d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, 2, 1, output_padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return ops.conv_transpose2d(x, self.weight, None, 2, 1, 1)


class ReflectionPaddedConv(nn.Conv2d):
    """A convolution with "same" reflection padding."""

    def forward(self, x: Tensor) -> Tensor:
        kernel_size = self.kernel_size[0]
        x = F.pad(x, [kernel_size // 2] * 4, "reflect")
        if self.out_channels > 3 or not x.is_cpu:
            return ops.conv2d(x, self.weight, self.bias)
        # So few output channels would waste most SIMD lanes, so each kernel row becomes a filter.
        row_filters = self.weight.permute(2, 0, 1, 3).flatten(0, 1)[:, :, None]
        row_outputs = ops.conv2d(x, row_filters).float()
        height = x.shape[2] - kernel_size + 1
        output = row_outputs.new_zeros(()) if self.bias is None else self.bias[:, None, None]
        for row, row_output in enumerate(row_outputs.chunk(kernel_size, 1)):
            output = output + row_output[:, :, row : row + height]
        return output


class ResidualBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (ReflectionPaddedConv(channels, channels, 3, bias=False) for _ in range(2))
        super().__init__(_build_conv_block(first), second, InstanceNorm(channels))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x)


class Generator(nn.Module):
    """The residual generator, for images of any size.

    With `skip` it predicts a residual and is initialized to the identity, so that a short schedule
    need not first learn to reconstruct the image. Its output may then be outside -1..1.
    """

    def __init__(self, *, width: int, block_count: int, skip: bool, norm: bool = True) -> None:
        super().__init__()
        self.skip = skip
        output = ReflectionPaddedConv(width, 3, 7)
        self.layers = nn.Sequential(
            _build_conv_block(ReflectionPaddedConv(3, width, 7, bias=False)),
            *(
                _build_conv_block(Conv(channels, 2 * channels, 3, 2, 1, bias=False))
                for channels in (width, 2 * width)
            ),
            *(ResidualBlock(4 * width) for _ in range(block_count)),
            *(
                _build_conv_block(UpsamplingConv(2 * channels, channels))
                for channels in (2 * width, width)
            ),
            output,
        )
        _init_weights(self, norm)
        if skip:
            init_normal(output, 0.0)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        # Two stride-2 layers need a multiple of 4, and reflection padding needs at least 8.
        padding = [max(-length % 4, 8 - length) for length in (width, height)]
        x = F.pad(images, (0, padding[0], 0, padding[1]), "replicate") if any(padding) else images
        x = self.layers(x)[..., :height, :width].float().tanh()
        return images + x if self.skip else x


class PatchDiscriminator(nn.Sequential):
    """The PatchGAN discriminator, with a receptive field of 70x70 pixels."""

    def __init__(self, *, width: int, norm: bool = True) -> None:
        super().__init__(
            Conv(3, width, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            *(
                _build_conv_block(Conv(channels, 2 * channels, 4, stride, 1, bias=False), 0.2)
                for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1))
            ),
            Conv(8 * width, 1, 4, 1, 1),
        )
        _init_weights(self, norm)


class ImagePool(nn.Module):
    """A history of generated images. Once full, it swaps each new one with probability 0.5."""

    images: Tensor
    count: Tensor

    def __init__(self, *, capacity: int, image_size: int) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, 3, image_size, image_size))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    @torch.no_grad()
    def forward(self, fakes: Tensor) -> Tensor:
        capacity, device = len(self.images), fakes.device
        outputs = []
        for fake in fakes.split(1):
            is_full = self.count >= capacity
            index = torch.where(is_full, torch.randint(capacity, (1,), device=device), self.count)
            is_swapped = is_full & (torch.rand(1, device=device) < 0.5)
            stored = self.images.index_select(0, index)
            self.images.index_copy_(0, index, torch.where(is_swapped | ~is_full, fake, stored))
            self.count += ~is_full
            outputs.append(torch.where(is_swapped, stored, fake))
        return torch.cat(outputs)
