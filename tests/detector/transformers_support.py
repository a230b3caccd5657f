"""Small random transformers detectors, saved as `save_pretrained` writes them."""

import copy
from pathlib import Path
from typing import Any

import torch

LABELS = ("N/A", "person", "car", "truck")
QUERY_COUNT = 10

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_RESNET |= {"layer_type": "basic", "out_indices": [2, 3, 4]}
_TRANSFORMER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": QUERY_COUNT,
}
_DETR = _TRANSFORMER | {"backbone_config": _RESNET | {"model_type": "resnet"}, "init_std": 0.2}
_RT_DETR = _TRANSFORMER | {
    "backbone_config": _RESNET | {"model_type": "rt_detr_resnet"},
    "encoder_in_channels": [8, 16, 16],
    "encoder_hidden_dim": 16,
    "decoder_in_channels": [16, 16, 16],
    "num_denoising": 6,
    "initializer_range": 0.2,
}
_HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 8, 16],
    "stage_mid_channels": [8, 8, 8, 8],
    "stage_out_channels": [8, 8, 16, 16],
    "hidden_sizes": [8, 8, 16, 16],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
_TIMM = {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [1, 2, 3, 4]}

# By test ID: the model type, the prefix of its image processor's class, and its config.
VARIANTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "detr": ("detr", "Detr", _DETR | {"backbone_config": _TIMM, "auxiliary_loss": True}),
    "table-transformer": ("table-transformer", "Detr", _DETR),
    "conditional_detr": ("conditional_detr", "ConditionalDetr", _DETR | {"auxiliary_loss": True}),
    "dab-detr": ("dab-detr", "ConditionalDetr", _DETR | {"hidden_size": 32}),
    "deformable_detr": ("deformable_detr", "DeformableDetr", _DETR),
    "two_stage": (
        "deformable_detr",
        "DeformableDetr",
        _DETR
        | {"two_stage": True, "with_box_refine": True, "auxiliary_loss": True}
        | {"two_stage_num_proposals": QUERY_COUNT, "dropout": 0.0},
    ),
    "rt_detr": ("rt_detr", "RTDetr", _RT_DETR),
    "rt_detr_v2": ("rt_detr_v2", "RTDetr", _RT_DETR),
    "d_fine": ("d_fine", "RTDetr", _RT_DETR | {"backbone_config": _HGNET}),
    "yolos": (
        "yolos",
        "Yolos",
        {
            "hidden_size": 16,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "intermediate_size": 16,
            "image_size": [64, 96],
            "num_detection_tokens": QUERY_COUNT,
            "initializer_range": 0.2,
        },
    ),
}


def save_random_model(
    variant: str, directory: Path, labels: tuple[str, ...] = LABELS
) -> tuple[Any, Any]:
    """Save a model of `VARIANTS` and its image processor in `directory`, and return both."""
    import transformers

    model_type, processor_prefix, values = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(
        model_type, id2label=dict(enumerate(labels)), **copy.deepcopy(values)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    with torch.no_grad():  # some heads start at 0, which would hide a wrong connection
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    size = {"shortest_edge": 70, "longest_edge": 100}
    if processor_prefix == "RTDetr":
        size = {"height": 64, "width": 96}
    processor = getattr(transformers, f"{processor_prefix}ImageProcessorPil")(size=size)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor
