"""The exported ONNX model, run by onnxruntime and OpenVINO and compared with the detector."""

import json

import numpy as np
import onnx
import pytest

import daod
from daod.exporters.onnx_model import build_onnx_model
from tests.exporters.support import (
    CLASSES,
    RUNTIMES,
    assert_same_detections,
    assert_supported_types,
    build_random_detector,
    export_shared_detector,
    generate_image,
    load_onnx_model,
)

SIZES = [(171, 120), (30, 41), (64, 64), (400, 37), (49, 98), (1, 1), (900, 2), (2000, 1500)]


@pytest.fixture(scope="module")
def static_export():
    """A calibrated detector with a limit above 100, and its model for two images of 120x171."""
    detector = build_random_detector(roi={"detections": 110})
    detector.calibrated_thresholds = {CLASSES[0]: 0.25, CLASSES[2]: 0.2}
    return detector, build_onnx_model(detector, input_size=(120, 171), batch_size=2)


def get_shapes(values):
    return {
        value.name: [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_onnx_matches_detector_at_any_size(runtime):
    detector, model = export_shared_detector()
    run_model = load_onnx_model(model, runtime)
    for size in SIZES:
        image = generate_image(*size)
        assert_same_detections(
            run_model(image), detector.predict(image, tile="off")[0], 1e-4 * max(size)
        )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", ["rpn.objectness.bias", "roi.logits.bias"])
def test_onnx_returns_empty_outputs_without_detections(runtime, name):
    model = onnx.ModelProto()
    model.CopyFrom(export_shared_detector()[1])
    [bias] = [tensor for tensor in model.graph.initializer if tensor.name.endswith(name)]
    values = onnx.numpy_helper.to_array(bias).copy()
    values[:] = np.nan if name.startswith("rpn") else [100, 0, 0, 0]
    bias.raw_data = values.tobytes()
    outputs = load_onnx_model(model, runtime)(generate_image(90, 70))
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def test_onnx_model_has_released_interface():
    _, model = export_shared_detector()
    assert get_shapes(model.graph.input) == {"image": ["height", "width", 3]}
    assert list(get_shapes(model.graph.output).items()) == [
        ("boxes", ["detections", 4]),
        ("scores", ["detections"]),
        ("labels", ["detections"]),
    ]
    [(key, value)] = [(entry.key, entry.value) for entry in model.metadata_props]
    assert (key, tuple(json.loads(value))) == ("classes", CLASSES)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert daod.__path__[0].encode() not in model.SerializeToString()


def test_onnx_models_use_only_types_that_tensorrt_supports(static_export):
    for _, model in (export_shared_detector(), static_export):
        assert_supported_types(model)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_static_model_matches_detector_with_calibrated_thresholds(static_export, runtime):
    detector, model = static_export
    images = np.stack([generate_image(171, 120), generate_image(171, 120)[::-1]])
    *outputs, counts = load_onnx_model(model, runtime)(images)
    for index, detections in enumerate(detector.predict(images, tile="off", score_threshold=0.05)):
        thresholds = np.array([0.25, 0.05, 0.2])[detections["labels"].numpy() - 1]
        is_kept = detections["scores"].numpy() >= thresholds
        assert 0 < is_kept.sum() < len(is_kept)
        expected = {name: values[is_kept] for name, values in detections.items()}
        count = counts[index]
        assert_same_detections([output[index, :count] for output in outputs], expected, 0.02)
        assert not any(output[index, count:].any() for output in outputs)


def test_static_model_declares_shapes_and_thresholds(static_export):
    _, model = static_export
    assert get_shapes([*model.graph.input, *model.graph.output]) == {
        "image": [2, 120, 171, 3],
        "boxes": [2, 110, 4],
        "scores": [2, 110],
        "labels": [2, 110],
        "counts": [2],
    }
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["score_thresholds"] == [0.25, 0.05, 0.2]
