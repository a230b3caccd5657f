"""The export of every detector family and backbone. It is opt-in, since tracing is slow."""

import os

import pytest
import torch

from daod.detector import MODELS, build_detector, get_model_config
from daod.detector.ensemble.building import Member, build_ensemble
from daod.detector.ensemble.crop_classifier import CropClassifier
from daod.exporters.onnx_model import build_onnx_model
from tests.detector.test_ensemble import CLASSIFIER
from tests.detector.transformers_support import VARIANTS, save_random_model
from tests.exporters.support import (
    RUNTIMES,
    assert_same_detections,
    assert_supported_types,
    build_random_detector,
    generate_image,
    load_onnx_model,
)

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("DAOD_SLOW_TESTS"), reason="set DAOD_SLOW_TESTS=1 to export every model"
    ),
    pytest.mark.usefixtures("disable_quantization"),
]


MODEL_NAMES = [
    *MODELS,
    *(f"timm:test_{name}" for name in ("resnet", "convnext", "vit")),
    *(f"hf:{variant}" for variant in VARIANTS),
    "ensemble",
]


def build_model(name, directory):
    torch.manual_seed(0)
    if name in MODELS:
        return build_random_detector(name)
    if name == "ensemble":
        members = [
            Member(member_name, build_model(member_name, directory), [[0], [1]], [1, weight])
            for member_name, weight in (("timm:test_resnet", 1), ("hf:detr", 0.5))
        ]
        classifier = CropClassifier(config=CLASSIFIER, class_count=2, weights="random")
        teacher = build_ensemble(members, ["car", "person"], classifier)
        student = members[0]._replace(uses_tta=False)
        return build_ensemble(
            [Member("teacher", teacher, [[0], [1]], [1, 1]), student], teacher.classes
        )
    overrides = {"size": 64, "max_size": 160}
    if name.startswith("hf:"):
        save_random_model(name.removeprefix("hf:"), directory)
        config = get_model_config(f"hf:{directory}").with_overrides(overrides)
        return build_detector(config, ["car", "person"], "imagenet").eval()
    config = get_model_config(name).with_overrides(overrides | {"rpn": {"test_proposals": 40}})
    detector = build_detector(config, ["car", "person"]).eval()
    for layer in (detector.rpn.conv, detector.rpn.objectness, detector.roi.logits):
        torch.nn.init.kaiming_normal_(layer.weight)  # separates the scores, to avoid ties
    return detector


@pytest.fixture(scope="module", params=MODEL_NAMES)
def detector(request, tmp_path_factory):
    return build_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_onnx_matches_detector_at_any_size(detector, dynamic_model, runtime):
    assert_supported_types(dynamic_model)
    run_model = load_onnx_model(dynamic_model, runtime)
    for size in [(171, 120), (30, 41), (64, 64), (400, 37)]:
        image = generate_image(*size)
        assert_same_detections(
            run_model(image), detector.predict(image, tile="off")[0], 1e-4 * max(size)
        )


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_static_onnx_matches_detector(detector, static_model, runtime):
    image = generate_image(171, 120)
    *outputs, [count] = load_onnx_model(static_model, runtime)(image[None])
    outputs = [output[0, :count] for output in outputs]
    assert_same_detections(outputs, detector.predict(image, tile="off")[0], 0.02)


@pytest.fixture(scope="module")
def dynamic_model(detector):
    return build_onnx_model(detector)


@pytest.fixture(scope="module")
def static_model(detector):
    return build_onnx_model(detector, input_size=(120, 171), batch_size=1)
