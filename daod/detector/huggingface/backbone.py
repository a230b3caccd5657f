"""Running a network's backbone separately from its head, so that methods can align its features."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone
from daod.detector.huggingface.architectures import Architecture
from daod.detector.huggingface.resnet import is_fusable_resnet, run_resnet

_DEFAULT_STRIDE = 32
# The stem and the first stage, in timm's and transformers' names.
_EARLY_LAYERS = re.compile(
    r"(_backbone\.)?(conv1|bn1|layer1|stem\w*|embedder|(embeddings\.)?patch_embed\w*"
    r"|(encoder\.)?stages[._]0)\."
)


class PrecomputedPixels(NamedTuple):
    """Replaces the network's `pixel_values`, of which its head reads only these attributes."""

    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype
    backbone_outputs: Sequence[Tensor]


class _BackboneReplacement(nn.Module):
    """Returns the outputs in `PrecomputedPixels`, in the type of the backbone that it replaces."""

    def __init__(self, has_detection_tokens: bool) -> None:
        super().__init__()
        self.has_detection_tokens = has_detection_tokens

    def forward(self, pixels: PrecomputedPixels, **options: Any) -> Any:
        from transformers.modeling_outputs import BackboneOutput, BaseModelOutput

        outputs: Any = tuple(pixels.backbone_outputs)
        if self.has_detection_tokens:
            return BaseModelOutput(last_hidden_state=outputs[0])
        return BackboneOutput(feature_maps=outputs)


class TransformersBackbone(Backbone):
    """The backbone of `network`, which then takes `PrecomputedPixels` in place of images.

    Its one feature map is the coarsest, since the domain discriminators take one channel count.
    """

    pretrained_modules = ("model",)

    def __init__(self, network: Any, architecture: Architecture) -> None:
        super().__init__()
        self.has_detection_tokens = architecture.has_detection_tokens
        self.model = network.get_submodule(architecture.backbone_path).requires_grad_()
        self.is_fusable_resnet = is_fusable_resnet(self.model)
        network.set_submodule(
            architecture.backbone_path, _BackboneReplacement(self.has_detection_tokens)
        )
        if self.has_detection_tokens:
            self.channels, self.strides = network.config.hidden_size, (network.config.patch_size,)
        else:
            encoder = network.get_submodule(architecture.backbone_path.rpartition(".")[0])
            stride = getattr(network.config.backbone_config, "output_stride", None)
            self.channels = encoder.intermediate_channel_sizes[-1]
            self.strides = (stride or _DEFAULT_STRIDE,)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.select_maps(self.compute_outputs(images), images)

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the head's inputs: the feature maps, or a ViT's tokens [B, N, C]."""
        if self.is_fusable_resnet and images.is_cpu and not torch.compiler.is_compiling():
            return tuple(run_resnet(self.model, images))
        outputs = self.model(images)
        if self.has_detection_tokens:
            return (outputs.last_hidden_state,)
        return tuple(outputs["feature_maps"] if isinstance(outputs, dict) else outputs)

    def select_maps(self, outputs: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        """Return the result of `forward`, given the `outputs` of `compute_outputs(images)`."""
        if not self.has_detection_tokens:
            return [outputs[-1]]
        height, width = (length // self.strides[0] for length in images.shape[2:])
        patch_tokens = outputs[0][:, 1 : 1 + height * width]  # after the class token
        return [patch_tokens.unflatten(1, (height, width)).permute(0, 3, 1, 2)]

    def freeze_early_layers(self) -> None:
        for name, parameter in self.model.named_parameters():
            if _EARLY_LAYERS.match(name):
                parameter.requires_grad_(False)
