"""The supported transformers architectures, and how they differ."""

from typing import Literal, NamedTuple

from daod.utils.errors import UserError


class Architecture(NamedTuple):
    """The properties of a transformers `model_type`.

    Attributes:
        class_loss: the classification loss, which also determines the matcher. "softmax" has a
            background output after the classes. The others have one sigmoid per class.
        backbone_path: the name of the backbone in the `...ForObjectDetection` module.
        masks_padding: whether the model masks a batch's padding. Its boxes are then relative to
            each image's size, and otherwise to the padded size.
        has_detection_tokens: whether the backbone is a ViT that also computes the queries.
    """

    class_loss: Literal["softmax", "focal", "varifocal"]
    backbone_path: str = "model.backbone.model"
    masks_padding: bool = True
    has_detection_tokens: bool = False


_NESTED_BACKBONE_PATH = "model.backbone.conv_encoder.model"

ARCHITECTURES = {
    "conditional_detr": Architecture("focal"),
    "d_fine": Architecture("varifocal", masks_padding=False),
    "dab-detr": Architecture("focal", _NESTED_BACKBONE_PATH),
    "deformable_detr": Architecture("focal"),
    "detr": Architecture("softmax"),
    "rt_detr": Architecture("varifocal", masks_padding=False),
    "rt_detr_v2": Architecture("varifocal", masks_padding=False),
    "table-transformer": Architecture("softmax", _NESTED_BACKBONE_PATH),
    "yolos": Architecture("softmax", "vit", masks_padding=False, has_detection_tokens=True),
}


def get_architecture(model_type: object, model_id: str) -> Architecture:
    """Return the architecture of `model_type`, or raise `UserError` if it is not supported."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise UserError(
            f"hf:{model_id} has the model_type {model_type!r}, which is not a supported object "
            f"detector. Choose a model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
