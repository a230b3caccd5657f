import functools

import msgspec
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from daod.detector import MODELS, DetectorConfig, build_detector
from daod.exporters import onnx_model
from daod.exporters.onnx_model import build_onnx_model
from daod.utils.settings import merge_settings, parse_settings

CLASSES = ("car", "véhicule lent", 'a "b"')
RUNTIMES = ("onnxruntime", "openvino")


def build_random_detector(model="tiny-fpn", **overrides):
    """Build a detector with random weights that are large enough to avoid tied scores."""
    torch.manual_seed(0)
    small_config = {
        "size": 64,
        "max_size": 160,
        "rpn": {"test_proposals": 40},
        "roi": {"width": 32},
    }
    config = parse_settings(
        DetectorConfig, merge_settings(msgspec.to_builtins(MODELS[model]), small_config, overrides)
    )
    with torch.device("meta"):  # skips the slow initialization of VGG16's classifier
        random_detector = build_detector(config, CLASSES)
    random_detector.to_empty(device="cpu")
    for name, tensor in random_detector.state_dict().items():
        if name.endswith("weight"):
            gain = 0.3 if "deltas" in name else 1.0
            tensor.copy_(torch.randn(tensor.shape) * gain / tensor[0].numel() ** 0.5)
        elif name in ("mean", "std"):
            tensor.copy_(torch.tensor(getattr(config, name)).view(3, 1, 1))
        elif name.endswith("scale"):
            tensor.uniform_(0.8, 1.2)
        else:
            tensor.normal_(0, 0.05)
    return random_detector.eval()


@functools.cache
def export_shared_detector():
    """Return a detector with non-default settings and its ONNX model, which is traced once."""
    anchors = {"sizes": [[9], [20], [50]], "aspect_ratios": [0.7, 1, 3], "offset": 0.5}
    detector = build_random_detector(
        rpn={"anchors": anchors, "test_candidates": 100, "nms_threshold": 0.6},
        roi={"canonical_size": 20, "resolution": 3, "box_weights": [4, 2]},
    )
    return detector, build_onnx_model(detector)


def stub_onnx_tracing(monkeypatch):
    """Make `daod.export` write the shared model, in tests that do not examine the graph."""
    monkeypatch.setattr(
        onnx_model, "build_onnx_model", lambda *_, **__: export_shared_detector()[1]
    )


def load_onnx_model(model, runtime):
    """Return a function from the input arrays of `model` to its output arrays, on `runtime`."""
    package = pytest.importorskip(runtime, reason=f"needs {runtime}")
    if runtime == "openvino":
        core = package.Core()
        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
        return lambda *inputs: compiled(list(inputs)).to_tuple()
    options = package.SessionOptions()
    options.intra_op_num_threads = 1
    session = package.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in model.graph.input]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def generate_image(width, height):
    """Return uint8 noise [height, width, 3] with saturated pixels, which can overflow a resize."""
    noise = np.random.default_rng(width).integers(0, 320, (height, width, 3))
    return noise.clip(max=255).astype(np.uint8)


def assert_same_detections(outputs, expected, tolerance):
    """Compare the ONNX `outputs` with those of `Detector.predict`, to `tolerance` pixels."""
    boxes, scores, labels = outputs
    assert len(expected["scores"]) > 0
    np.testing.assert_allclose(scores, expected["scores"].numpy(), atol=2e-5)
    # Compare as sets, because detections with nearly equal scores can change order.
    distances = np.abs(boxes[:, None] - expected["boxes"].numpy()).max(2)
    distances[labels[:, None] != expected["labels"].numpy()] = np.inf
    assert max(distances.min(0).max(), distances.min(1).max()) < tolerance


def assert_supported_types(model):
    """Assert that `model` is valid, and has none of the types that TensorRT excludes."""
    supported = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert set(types.values()) <= supported
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if "image" in node.input:
            assert node.op_type in ("Cast", "Shape")
        if node.op_type == "MatMul":
            assert types[node.output[0]] == TensorProto.FLOAT
        if node.op_type == "Conv":
            assert node.input[1] in constants
