"""ONNX export: a model that maps uint8 images to the detections of `daod predict`.

The detector is traced on a resized and padded batch, and the preprocessing graph is prepended.
Shape letters are those of `daod.detector.structures`.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxscript.optimizer
import torch
from onnx import ModelProto
from onnxscript import ir
from torch import Tensor, nn

import daod
from daod.detector import Detector
from daod.detector.boxes import gather_rows, rescale_boxes
from daod.detector.config import BaseDetectorConfig
from daod.exporters.metadata import get_optional_metadata
from daod.exporters.onnx_preprocessing import preprocess_images
from daod.exporters.onnx_tracing import silence_exporter, trace_module
from daod.utils.errors import UserError
from daod.utils.geometry import compute_padded_length

_IR_VERSION = 8  # the oldest with opset 18, for older runtimes
_MAX_WEIGHT_BYTES = 2_000_000_000  # a protobuf message holds 2 GiB
_COMMON_INPUT_SIZES = [(480, 640), (640, 480), (640, 640), (1080, 1920), (1920, 1080), (375, 1242)]
_OUTPUT_DESCRIPTIONS = {
    "boxes": "xyxy in input pixels",
    "scores": "in descending order",
    "labels": "1-based class indices",
    "counts": "the number of detections before the zero padding",
}


class _ExportedDetector(nn.Module):
    """A detector with the outputs of the ONNX model: thresholded, and in the input's pixels."""

    min_scores: Tensor

    def __init__(self, detector: Detector, thresholds: Sequence[float], is_batched: bool) -> None:
        super().__init__()
        self.detector = detector
        self.is_batched = is_batched
        self.score_threshold = min(detector.config.get_score_threshold(), *thresholds)
        self.register_buffer("min_scores", torch.tensor([0.0, *thresholds]))  # by label

    def forward(
        self, blocks: Tensor, image_sizes: Tensor, original_sizes: Tensor
    ) -> tuple[Tensor, ...]:
        """Takes the outputs of `preprocess_images`."""
        images = blocks.flatten(4).flatten(2, 3)
        detections = self.detector.predict_padded(
            self.detector.extract_features(images, image_sizes),
            score_threshold=self.score_threshold,
            max_detections=self.detector.get_detection_limit(),
        )
        boxes = rescale_boxes(detections.boxes, image_sizes, original_sizes)
        scores, labels = detections.scores, detections.labels
        is_kept = detections.compute_valid_mask() & (scores >= self.min_scores[labels])
        if not self.is_batched:
            indices = is_kept[0].nonzero()[:, 0]
            return tuple(values[0].index_select(0, indices) for values in (boxes, scores, labels))
        limit = scores.shape[1]
        priorities, order = (is_kept * torch.arange(limit, 0, -1.0)).topk(limit)
        is_detection = priorities > 0
        return (
            torch.where(is_detection[..., None], gather_rows(boxes, order), 0.0),
            torch.where(is_detection, scores.gather(1, order), 0.0),
            torch.where(is_detection, labels.gather(1, order), 0),
            is_detection.long().sum(1),
        )


def build_onnx_model(
    detector: Detector,
    *,
    score_threshold: float | None = None,
    input_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
) -> ModelProto:
    """Build an ONNX model of `detector` that includes resizing, normalization and NMS.

    Args:
        detector: on the CPU. It is set to eval mode.
        score_threshold: replaces the calibrated thresholds and the config's.
        input_size: the (height, width) of the input images, or None for any size.
        batch_size: the number of input images, whose outputs are padded. With None, the input and
            the outputs have no batch dimension.

    Raises:
        UserError: if `detector` is too large for an ONNX file, or cannot be traced.
    """
    weight_bytes = sum(tensor.nbytes for tensor in detector.state_dict().values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"The detector has {weight_bytes / 1e9:.1f} GB of weights, but an ONNX file holds at "
            f"most {_MAX_WEIGHT_BYTES / 1e9:.0f} GB. Train with a smaller --model."
        )
    config = detector.config
    thresholds = detector.get_class_thresholds(score_threshold, config.get_score_threshold())
    module = _ExportedDetector(detector, thresholds, is_batched=batch_size is not None).eval()
    padded_sizes = _list_padded_sizes(config, input_size)
    with silence_exporter():
        model = trace_module(module, padded_sizes, batch_size or 1)
        batch_shape = [] if batch_size is None else [batch_size]
        image_shape = [*batch_shape, *(input_size or ("height", "width")), 3]
        _prepend_preprocessing(model, image_shape, config.size, config.max_size)
        onnxscript.optimizer.optimize_ir(model, should_fold=_should_fold)
    _convert_float64_to_float32(model.graph)
    _clean_graph(model.graph, is_batched=batch_size is not None)
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = "daod", daod.__version__
    model.metadata_props.update(build_metadata(detector, score_threshold))
    return ir.to_proto(model)


def build_metadata(detector: Detector, score_threshold: float | None = None) -> dict[str, str]:
    """Return the ONNX model's metadata, whose values are JSON."""
    metadata = {"classes": detector.classes} | get_optional_metadata(detector, score_threshold)
    return {key: json.dumps(value) for key, value in metadata.items()}


def _list_padded_sizes(
    config: BaseDetectorConfig, input_size: tuple[int, int] | None
) -> list[tuple[int, int]]:
    """Return the padded (height, width) of `input_size`, or else those of common aspect ratios."""
    input_sizes = [input_size] if input_size else _COMMON_INPUT_SIZES
    resized_sizes = [config.compute_input_size(width, height) for height, width in input_sizes]
    return [
        (compute_padded_length(height), compute_padded_length(width))
        for width, height in resized_sizes
    ]


def _prepend_preprocessing(
    model: Any, image_shape: Sequence[int | str], size: int, max_size: int
) -> None:
    """Replace the inputs of `model`, in place, by `preprocess_images` of one new input."""
    graph = model.graph
    image = ir.Value(name="image", type=ir.TensorType(ir.DataType.UINT8), doc_string="RGB")
    image.shape = ir.Shape(image_shape)
    limits = [
        ir.node("Constant", [], {"value": ir.tensor(np.array([limit], np.int64))})
        for limit in (size, max_size)
    ]
    for function in (
        preprocess_images,
        *preprocess_images.function_ir.get_called_functions().values(),
    ):
        function_ir = ir.from_proto(function.to_function_proto())
        model.functions[function_ir.identifier()] = function_ir
    domain = preprocess_images.opset.domain
    model.opset_imports[domain] = 1
    inputs = [image, *(node.outputs[0] for node in limits)]
    call = ir.node(preprocess_images.name, inputs, domain=domain, num_outputs=len(graph.inputs))
    graph.insert_before(graph.node(0), [*limits, call])
    for old_input, output in zip(graph.inputs, call.outputs, strict=True):
        output.shape, output.type = old_input.shape, old_input.type
        old_input.replace_all_uses_with(output)
    graph.inputs.clear()
    graph.inputs.append(image)


def _should_fold(node: Any) -> bool | None:
    """Fold a frozen batch norm's scale into weights of any size. None is the default rule."""
    return True if node.op_type == "Mul" else None


def _convert_float64_to_float32(graph: Any) -> None:
    """Remove float64, which TensorRT lacks. transformers computes position embeddings in it."""
    values = list(graph.initializers.values())
    for node in graph.all_nodes():
        values += node.outputs
        if node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.DOUBLE:
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            tensor = _convert_tensor_to_float32(node.attributes["value"].value)
            node.attributes["value"] = ir.AttrTensor("value", tensor)
    for value in values:
        if value.const_value is not None:
            value.const_value = _convert_tensor_to_float32(value.const_value)
        if value.dtype == ir.DataType.DOUBLE:
            value.type = ir.TensorType(ir.DataType.FLOAT)


def _convert_tensor_to_float32(tensor: Any) -> Any:
    if tensor.dtype != ir.DataType.DOUBLE:
        return tensor
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _clean_graph(graph: Any, is_batched: bool) -> None:
    """Name the outputs, and remove the stack traces and the symbolic shapes of the trace."""
    graph.metadata_props.clear()
    for value in graph.initializers.values():
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = None
    for value, (name, description) in zip(
        graph.outputs, _OUTPUT_DESCRIPTIONS.items(), strict=False
    ):
        value.name, value.doc_string = name, description
        if not is_batched:
            value.shape = ir.Shape(["detections", *value.shape[1:]])
