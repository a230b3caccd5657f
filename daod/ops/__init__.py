"""Detection and domain adaptation ops, implemented as C++ and CUDA kernels.

Boxes are (x1, y1, x2, y2). `daod.ops.reference` has a pure PyTorch implementation of every op that
differs from the `torch.nn.functional` function of the same name.
"""

from daod.ops import reference
from daod.ops._conv import conv2d, conv_transpose2d, linear
from daod.ops._library import require_device
from daod.ops._match import BACKGROUND, IGNORED, match_boxes
from daod.ops._nms import batched_nms, nms, segmented_nms
from daod.ops._patch_loss import patch_domain_loss
from daod.ops._quantized import (
    QuantizedLayer,
    WeightCache,
    can_quantize,
    quantize_layer,
    quantized_attention,
    quantized_conv2d,
    quantized_linear,
)
from daod.ops._reversal import grad_fork, grad_reverse
from daod.ops._roi_align import multiscale_roi_align, roi_align

__all__ = [
    "BACKGROUND",
    "IGNORED",
    "QuantizedLayer",
    "WeightCache",
    "batched_nms",
    "can_quantize",
    "conv2d",
    "conv_transpose2d",
    "grad_fork",
    "grad_reverse",
    "linear",
    "match_boxes",
    "multiscale_roi_align",
    "nms",
    "patch_domain_loss",
    "quantize_layer",
    "quantized_attention",
    "quantized_conv2d",
    "quantized_linear",
    "reference",
    "require_device",
    "roi_align",
    "segmented_nms",
]
