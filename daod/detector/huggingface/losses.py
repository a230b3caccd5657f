"""transformers' own losses, extended with ignore regions and incomplete classes.

transformers trains every unmatched query as background. Where that is not known to be right, the
query's logits are replaced by a certain background prediction, which has no loss and no gradient.
That only raises the matching costs of unmatched queries, so the matching stays the same.

Q is the number of queries. The other shape letters are those of `daod.detector.structures`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from daod import ops
from daod.detector.huggingface.architectures import Architecture
from daod.detector.huggingface.class_outputs import DISABLED_LOGIT
from daod.detector.structures import GroundTruth
from daod.runtime import distributed

Labels = list[dict[str, Tensor]]  # each image's "class_labels" [N] from 0, and "boxes" [N, 4]

# The arguments of transformers' loss functions: the last layer's, all layers' and the encoder's.
_PREDICTION_KEYS = {
    "logits": "pred_boxes",
    "outputs_class": "outputs_coord",
    "enc_topk_logits": "enc_topk_bboxes",
}
_TERM_NAMES = {"ce": "class", "vfl": "class", "bbox": "box"}
_UNREACHABLE_IOU = 2.0


def collect_predictions(
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Tensor | None = None,
    outputs_coord: Tensor | None = None,
    **other_predictions: Any,
) -> tuple[None, dict[str, Any], None]:
    """Replace a network's `loss_function`, and return its arguments as the `loss_dict`."""
    predictions = {
        "logits": logits,
        "pred_boxes": pred_boxes,
        "outputs_class": outputs_class,
        "outputs_coord": outputs_coord,
    }
    return None, predictions | other_predictions, None


def convert_to_labels(targets: GroundTruth) -> Labels:
    """Return the objects of `targets`, whose boxes are in 0..1, in transformers' format."""
    boxes = box_convert(targets.boxes, "xyxy", "cxcywh")
    return [
        {"class_labels": labels[labels > 0] - 1, "boxes": image_boxes[labels > 0]}
        for image_boxes, labels in zip(boxes, targets.labels, strict=True)
    ]


class SetCriterion:
    """The loss of one architecture.

    Args:
        loss_function: the network's original one.
        network_config: with the detector's classes as its labels.
    """

    def __init__(
        self, *, loss_function: Callable[..., Any], network_config: Any, architecture: Architecture
    ) -> None:
        self.loss_function = loss_function
        self.config = network_config
        self.class_loss = architecture.class_loss

    def compute_losses(
        self,
        predictions: dict[str, Any],
        merge_logits: Callable[[Tensor], Tensor],
        targets: GroundTruth,
        labels: Labels,
    ) -> dict[str, Tensor]:
        """Return the weighted loss terms, each summed over the decoder's layers.

        Args:
            predictions: from `collect_predictions`.
            merge_logits: maps the network's logits to those of the detector's classes.
            targets: with boxes in 0..1.
            labels: `convert_to_labels(targets)`.
        """
        predictions = {
            key: value.float() if isinstance(value, Tensor) else value
            for key, value in predictions.items()
        }
        # transformers raises on a NaN box. A NaN loss makes the optimizer skip the step instead.
        zero_or_nan = 0 * predictions["pred_boxes"].detach().sum()
        has_exemptions = targets.incomplete is not None or bool((targets.labels < 0).any())
        denoising = predictions.get("denoising_meta_values")
        for logits_key, boxes_key in _PREDICTION_KEYS.items():
            if predictions.get(logits_key) is None:
                continue
            logits = merge_logits(predictions[logits_key])
            boxes = predictions[boxes_key].nan_to_num(0.5, 1, 0)
            if has_exemptions:
                is_encoder = logits_key == "enc_topk_logits"
                first_query = denoising["dn_num_split"][0] if denoising and not is_encoder else 0
                is_exempt = self._find_exemptions(logits, boxes, first_query, targets, labels)
                logits = self._merge_into_background(logits, is_exempt)
            predictions |= {logits_key: logits, boxes_key: boxes}
        _, terms, _ = self.loss_function(
            labels=labels, device=targets.boxes.device, config=self.config, **predictions
        )
        losses = self._sum_terms(terms, object_count=(targets.labels > 0).sum())
        return losses | {"box": losses["box"] + zero_or_nan}

    @torch.no_grad()
    def _find_exemptions(
        self, logits: Tensor, boxes: Tensor, first_query: int, targets: GroundTruth, labels: Labels
    ) -> Tensor:
        """Return [..., Q, K]: the classes that each query may predict without a loss.

        Args:
            logits: of one layer [B, Q, K], or with another dimension for the layers.
            boxes: likewise, as (centre, size) in 0..1.
            first_query: the number of denoising queries, whose targets are known.
        """
        if logits.ndim == 4:
            dimension = 1 if self.class_loss == "varifocal" else 0
            layers = zip(logits.unbind(dimension), boxes.unbind(dimension), strict=True)
            masks = [
                self._find_exemptions(*layer, first_query, targets, labels) for layer in layers
            ]
            return torch.stack(masks, dimension)

        is_exempt = logits.new_zeros((*logits.shape[:2], self.config.num_labels), dtype=torch.bool)
        query_mask = is_exempt[:, first_query:]
        logits, boxes = logits[:, first_query:], boxes[:, first_query:].clamp(0, 1)
        corners = box_convert(boxes, "cxcywh", "xyxy")
        region_matches = ops.match_boxes(
            corners, targets.boxes, targets.labels, _UNREACHABLE_IOU, _UNREACHABLE_IOU, False
        )
        query_mask |= (region_matches == ops.IGNORED)[..., None]
        if targets.incomplete is not None:
            query_mask |= targets.incomplete[:, None]
        matches = self._build_matcher()({"logits": logits, "pred_boxes": boxes}, labels)
        for image_mask, (matched_queries, _) in zip(query_mask, matches, strict=True):
            image_mask[matched_queries] = False
        return is_exempt

    def _build_matcher(self) -> Any:
        from transformers.loss.loss_deformable_detr import DeformableDetrHungarianMatcher
        from transformers.loss.loss_for_object_detection import HungarianMatcher
        from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

        config = self.config
        if self.class_loss == "varifocal":
            return RTDetrHungarianMatcher(config)
        is_softmax = self.class_loss == "softmax"
        matcher_class = HungarianMatcher if is_softmax else DeformableDetrHungarianMatcher
        return matcher_class(config.class_cost, config.bbox_cost, config.giou_cost)

    def _merge_into_background(self, logits: Tensor, is_exempt: Tensor) -> Tensor:
        """Move the probability of the classes `is_exempt` [..., K] to the background."""
        if self.class_loss != "softmax":
            return logits.masked_fill(is_exempt, DISABLED_LOGIT)
        class_logits, background = logits[..., :-1], logits[..., -1:]
        merged = torch.cat([class_logits.masked_fill(~is_exempt, DISABLED_LOGIT), background], -1)
        background = merged.logsumexp(-1, keepdim=True)
        return torch.cat([class_logits.masked_fill(is_exempt, DISABLED_LOGIT), background], -1)

    def _sum_terms(self, terms: dict[str, Tensor], object_count: Tensor) -> dict[str, Tensor]:
        """Weight and sum the terms "loss_NAME[_LAYER]", and normalize them over all ranks."""
        weights = {}
        if self.class_loss != "varifocal":  # whose terms are weighted already
            config = self.config
            weights = {"box": config.bbox_loss_coefficient, "giou": config.giou_loss_coefficient}
        # transformers divides by this rank's object count, except in these means over the queries.
        mean_terms = ("class",) if self.class_loss == "softmax" else ("ddf",)
        factor = object_count.clamp(min=1) / distributed.compute_loss_normalizer(object_count)
        losses: dict[str, Tensor] = {}
        for key, term in terms.items():
            prefix, name, *_ = key.split("_")
            if prefix == "loss":
                name = _TERM_NAMES.get(name, name)
                weighted_term = term * weights.get(name, 1) * (1 if name in mean_terms else factor)
                losses[name] = losses.get(name, 0) + weighted_term
        return losses
