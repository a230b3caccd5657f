"""A transformers detector behind the `Detector` interface.

Q is the number of queries. The other shape letters are those of `daod.detector.structures`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from daod.data import NO_MATCH, match_class_names
from daod.detector.boxes import clip_boxes, gather_rows
from daod.detector.huggingface.architectures import get_architecture
from daod.detector.huggingface.attention import enable_quantized_attention
from daod.detector.huggingface.backbone import PrecomputedPixels, TransformersBackbone
from daod.detector.huggingface.class_outputs import DISABLED_LOGIT, ClassOutputs, MaskedLinear
from daod.detector.huggingface.config import TransformersDetectorConfig
from daod.detector.huggingface.losses import SetCriterion, collect_predictions, convert_to_labels
from daod.detector.huggingface.network import build_network, copy_with_label_names, get_label_names
from daod.detector.inputs import compute_pixel_mask
from daod.detector.protocol import Detector
from daod.detector.quantized_layers import enable_quantized_layers
from daod.detector.structures import DetectorOutput, Features, GroundTruth, PaddedDetections
from daod.utils.geometry import compute_padded_length

_CLASS_LAYERS = re.compile(
    r"network\.(class_labels_classifier(\.layers\.2)?|(model\.decoder\.)?class_embed(\.\d+)?"
    r"|model\.enc_score_head|model\.denoising_class_embed)"
)
_PRIOR_LOGIT = math.log(0.01 / 0.99)  # the initial bias of a sigmoid output, as in RetinaNet


class TransformersDetector(Detector):
    """A DETR-like detector: each of a fixed number of queries predicts one box.

    Args:
        network: a pretrained one that has an output for each class. By default it is random.
    """

    is_capturable = False  # the Hungarian matching runs on the host
    has_unused_parameters = True  # such as the denoising embedding, in a batch without objects
    config: TransformersDetectorConfig
    backbone: TransformersBackbone

    def __init__(
        self, *, config: TransformersDetectorConfig, classes: Sequence[str], network: Any = None
    ) -> None:
        network_config = config.parse_architecture()
        architecture = get_architecture(network_config.model_type, config.model_id)
        class_outputs = ClassOutputs(
            label_names=get_label_names(network_config),
            classes=classes,
            class_map=config.class_map,
            has_background=architecture.class_loss == "softmax",
        )
        is_random = network is None
        if is_random:
            network = build_network(copy_with_label_names(network_config, class_outputs.names))
        backbone = TransformersBackbone(network, architecture)
        super().__init__(config=config, classes=classes, backbone=backbone)
        self.architecture = architecture
        self.network: Any = network
        self.class_outputs = class_outputs
        self.pretrained_output_count: int = network_config.num_labels
        self.criterion = SetCriterion(
            loss_function=network.loss_function,
            network_config=copy_with_label_names(network_config, classes),
            architecture=architecture,
        )
        network.loss_function = collect_predictions
        self.replace_modules()
        self.class_layers = {
            name: 1
            for name, module in self.named_modules()
            if isinstance(module, nn.Linear | nn.Embedding) and _CLASS_LAYERS.fullmatch(name)
        }
        if is_random and not class_outputs.has_background:
            for layer in self._list_classifiers():
                nn.init.constant_(layer.bias, _PRIOR_LOGIT)
        self.train()

    def replace_modules(self) -> None:
        """Replace modules of `network` and `backbone.model` with the ones that daod runs.

        Every detector calls this once, before or after its weights are loaded, so a replacement
        must keep the names of the tensors.
        """
        _untie_parameters(self.network)
        model = getattr(self.network, "model", None)
        if model is not None and hasattr(model, "enc_score_head"):
            # Its top scores select the queries, and outputs without a class are never trained.
            model.enc_score_head = MaskedLinear(model.enc_score_head, self.class_outputs.is_used)
        enable_quantized_layers(self)
        enable_quantized_attention(self)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Batch norms keep their statistics, as a batch is a few images."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def extract_features(self, images: Tensor, image_sizes: Tensor) -> Features:
        images = self._pad_to_query_count(self.normalize_images(images, image_sizes))
        outputs = self.backbone.compute_outputs(images)
        maps = self.backbone.select_maps(outputs, images)
        padded_size = images.shape[2], images.shape[3]
        return Features(maps, self.backbone.strides, image_sizes, padded_size, outputs)

    def compute_losses(self, features: Features, targets: GroundTruth) -> DetectorOutput:
        targets = targets.select_labelled()
        features = features.select_images(slice(len(targets.boxes)))
        targets = targets._replace(boxes=targets.boxes / self._get_box_scales(features))
        labels = convert_to_labels(targets)
        first_outputs = self.class_outputs.padded_indices[:, 0]
        denoising_labels = [x | {"class_labels": first_outputs[x["class_labels"]]} for x in labels]
        predictions = self._run_head(features, labels=denoising_labels).loss_dict
        with torch.autocast(self.device.type, enabled=False):
            losses = self.criterion.compute_losses(predictions, self.class_outputs, targets, labels)
        return DetectorOutput(losses)

    def predict_queries(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return each query's box [B, Q, 4], clipped to its image, and probabilities [B, Q, K]."""
        outputs = self._run_head(features)
        boxes = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy")
        boxes = clip_boxes(boxes * self._get_box_scales(features), features.image_sizes)
        return boxes, self.class_outputs.compute_probabilities(outputs.logits)

    def predict_class_scores(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> tuple[Tensor, Tensor]:
        """Return all of the queries, whatever their scores."""
        return self.predict_queries(features)

    def predict_padded(
        self, features: Features, *, score_threshold: float, max_detections: int
    ) -> PaddedDetections:
        """As in transformers, a softmax gives one detection per query, and sigmoids K."""
        boxes, probabilities = self.predict_queries(features)
        if self.class_outputs.has_background:
            scores, class_indices = probabilities.max(2)
            scores, query_indices = scores.topk(min(max_detections, scores.shape[1]))
            class_indices = class_indices.gather(1, query_indices)
        else:
            scores = probabilities.flatten(1)
            scores, indices = scores.topk(min(max_detections, scores.shape[1]))
            query_indices, class_indices = indices // len(self.classes), indices % len(self.classes)
        counts = (scores > score_threshold).sum(1)
        return PaddedDetections(
            gather_rows(boxes, query_indices), scores, class_indices + 1, counts
        )

    def predict_batch(
        self, images: Tensor, image_sizes: Tensor, original_sizes: Tensor, **options: Any
    ) -> list[dict[str, Tensor]]:
        """Run the images of each padded size together, since padding changes all of the queries."""
        is_padded = not (
            self.config.processor_resize and self.architecture.class_loss != "varifocal"
        )
        indices_by_size = defaultdict(list)
        for index, size in enumerate(image_sizes.tolist()):
            indices_by_size[tuple(map(compute_padded_length, size) if is_padded else size)].append(
                index
            )
        results: dict[int, dict[str, Tensor]] = {}
        for (height, width), indices in indices_by_size.items():
            detections = super().predict_batch(
                images[indices, :, :height, :width],
                image_sizes[indices],
                original_sizes[indices],
                **options,
            )
            results.update(zip(indices, detections, strict=True))
        return [results[index] for index in range(len(images))]

    def is_pretrained_parameter(self, name: str) -> bool:
        return bool(self.pretrained_modules) and name.rpartition(".")[0] not in self.class_layers

    def match_class_rows(
        self, initial: Detector, row_count: int, initial_row_count: int
    ) -> dict[int, int]:
        """Match the pretrained outputs by index, those added for classes by name, and the last."""
        offset = self.pretrained_output_count
        names = self.class_outputs.names
        initial_names = cast(TransformersDetector, initial).class_outputs.names
        if names[:offset] != initial_names[:offset]:  # another checkpoint of the same architecture
            offset = 0
        rows = {row: row for row in range(offset)}
        for index, match in enumerate(match_class_names(names[offset:], initial_names[offset:])):
            if match != NO_MATCH:
                rows[offset + index] = offset + match
        if row_count > len(names):  # the background, or the denoising embedding's padding
            rows[row_count - 1] = initial_row_count - 1
        return rows

    @torch.no_grad()
    def disable_class(self, label: int) -> None:
        for layer in self._list_classifiers():
            layer.bias[self.class_outputs.class_indices[label - 1]] = DISABLED_LOGIT

    def _list_classifiers(self) -> list[nn.Linear]:
        layers = map(self.get_submodule, self.class_layers)
        return [layer for layer in layers if isinstance(layer, nn.Linear)]

    def _pad_to_query_count(self, images: Tensor) -> Tensor:
        """Pad tiny `images` for a network that selects its queries among the feature locations."""
        config = self.network.config
        if self.architecture.class_loss != "varifocal" or torch.compiler.is_exporting():
            return images
        locations_per_pixel = sum(stride**-2 for stride in config.feat_strides)
        height, width = images.shape[2:]
        min_width = compute_padded_length(
            math.ceil(config.num_queries / locations_per_pixel / height)
        )
        return F.pad(images, (0, min_width - width)) if width < min_width else images

    def _get_box_scales(self, features: Features) -> Tensor:
        """Return [B, 1, 4], the factors from the network's relative coordinates to pixels."""
        heights, widths = features.image_sizes.unbind(1)
        if not self.architecture.masks_padding:
            heights = torch.zeros_like(heights) + features.padded_size[0]
            widths = torch.zeros_like(widths) + features.padded_size[1]
        return torch.stack([widths, heights, widths, heights], 1)[:, None]

    def _run_head(self, features: Features, **inputs: Any) -> Any:
        """Return the network's output for the backbone's `features`."""
        shape = features.image_sizes.shape[0], 3, *features.padded_size
        pixels = PrecomputedPixels(shape, self.device, torch.float32, features.head_inputs)
        if self.architecture.masks_padding:
            inputs["pixel_mask"] = compute_pixel_mask(features.image_sizes, features.padded_size)
        return self.network(pixels, return_dict=True, **inputs)


def _untie_parameters(network: Any) -> None:
    """Give every parameter of `network` one name, as safetensors requires.

    transformers ties a checkpoint's layers only if their values are equal, so a network that is
    built from a config must not tie them.
    """
    decoder = getattr(getattr(network, "model", None), "decoder", None)
    for name in ("class_embed", "bbox_embed", "bbox_predictor"):
        decoder_head = getattr(decoder, name.replace("predictor", "embed"), None)
        if decoder_head is not None and hasattr(network, name):
            delattr(network, name)
            vars(network)[name] = decoder_head  # the same module, but not registered twice
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
