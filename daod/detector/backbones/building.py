"""Building a named backbone from timm's classifier, with ImageNet, local or random weights."""

from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch

from daod.detector.backbones.base import Backbone
from daod.detector.backbones.convolutional import VGG16, ResNetFPN
from daod.detector.backbones.dinov2 import TIMM_OPTIONS, DINOv2
from daod.detector.backbones.timm_registry import TIMM_PREFIX, get_pretrained_config
from daod.detector.backbones.weights import (
    get_hub_repository,
    get_timm_name,
    is_safetensors_file,
    resolve_weights,
)
from daod.utils.errors import UserError, build_unknown_name_error


class FPNConfig(NamedTuple):
    """The arguments of `ResNetFPN`."""

    widths: list[int]
    levels: int
    channels: int
    has_p6: bool = False


FPN_CONFIGS = {
    "resnet50": FPNConfig([256, 512, 1024, 2048], levels=4, channels=256, has_p6=True),
    "resnet18": FPNConfig([64, 128, 256, 512], levels=3, channels=64),
    "tiny": FPNConfig([16, 32, 64, 64], levels=3, channels=32),
}
BACKBONE_NAMES = ("vgg16", "dinov2", *FPN_CONFIGS)


def build_backbone(name: str, classifier: Any) -> Backbone:
    """Build the backbone `name` from the layers of `classifier`, from `create_classifier`."""
    if name == "vgg16":
        return VGG16(layers=classifier.features)
    if name == "dinov2":
        return DINOv2(vit=classifier)
    return ResNetFPN(resnet=classifier, **FPN_CONFIGS[name]._asdict())


def create_classifier(backbone: str, weights: str, **options: Any) -> Any:
    """Return timm's classifier for `backbone`.

    Args:
        backbone: one of `BACKBONE_NAMES`, or `timm:NAME`.
        weights: "imagenet", "random" or a file path.
        options: further arguments of `timm.create_model`.
    """
    import timm

    if backbone.startswith(TIMM_PREFIX):
        get_pretrained_config(get_timm_name(backbone))  # rejects a name that is not registered
    elif backbone not in BACKBONE_NAMES:
        raise build_unknown_name_error("backbone", backbone, BACKBONE_NAMES)
    if backbone == "tiny" and weights == "random":
        return timm.create_model(
            "resnet18",
            layers=(1, 1, 1, 1),
            channels=FPN_CONFIGS[backbone].widths,
            stem_type="deep",
            stem_width=8,
            zero_init_last=False,
        )

    name = get_timm_name(backbone)
    if backbone == "dinov2":
        options = TIMM_OPTIONS | options
    if weights == "random":
        classifier: Any = timm.create_model(name, **options)
        for module in classifier.modules():
            if backbone in FPN_CONFIGS and hasattr(module, "zero_init_last"):
                # timm zero-initializes a residual branch's last norm, and a frozen norm stays at 0.
                last_norm = module.bn3 if hasattr(module, "bn3") else module.bn2
                last_norm.weight.data.fill_(0.2)
        return classifier
    _, file = resolve_weights(backbone, weights)
    try:
        return _load_classifier(name, file, options)
    except Exception as error:  # the file loaders share no error type
        repository = get_hub_repository(backbone)
        url = f" from https://huggingface.co/{repository}" if repository else ""
        raise UserError(
            f"{file} does not hold the weights of a {backbone} ({type(error).__name__}). Download "
            f"model.safetensors{url} and pass it as --weights FILE, or for the teacher as "
            "--set adapt.labeller_weights=FILE."
        ) from error


def _load_classifier(name: str, file: Path, options: dict[str, Any]) -> Any:
    """Return timm's model `name` with the weights in `file`, which may have any class count."""
    import timm

    if is_safetensors_file(file):  # timm tests the suffix
        state = timm.models.clean_state_dict(safetensors.torch.load_file(file))
    else:
        state = timm.models.load_state_dict(str(file), weights_only=True)
    # timm would download its own weights in place of an empty `state` with no `file`.
    overlay: dict[str, Any] = {"file": str(file), "state_dict": state}
    pretrained_config = get_pretrained_config(name)
    head_weight = state.get(f"{pretrained_config.classifier}.weight")
    if head_weight is not None and not pretrained_config.label_offset:
        overlay["num_classes"] = len(head_weight)
    file_values = {value.flatten()[0].item() for value in state.values() if value.numel()}
    classifier = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    # Some timm models ignore missing keys, and would keep their random initialization.
    weights = [parameter for parameter in classifier.parameters() if parameter.ndim > 1]
    loaded_count = sum(weight.flatten()[0].item() in file_values for weight in weights)
    if loaded_count < len(weights) / 2:
        raise KeyError(f"only {loaded_count} of {len(weights)} weight tensors were loaded")
    return classifier
