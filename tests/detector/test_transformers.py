"""transformers detectors, against transformers' own detections and losses."""

import copy
import json
import shutil
from typing import Any, NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision.ops import box_convert

import daod
from daod.detector import GroundTruth, build_detector, get_model_config, load_pretrained_detector
from daod.detector.huggingface.architectures import ARCHITECTURES
from daod.detector.initialization import copy_initial_weights
from daod.detector.serialization import load_detector, save_detector
from daod.utils.errors import UserError
from tests.detector.transformers_support import LABELS, QUERY_COUNT, VARIANTS, save_random_model

CLASSES = ("person", "car", "truck")
LOSS_VARIANTS = ["detr", "deformable_detr", "d_fine"]  # one of each classification loss


class SavedModel(NamedTuple):
    name: str
    model: Any
    processor: Any


@pytest.fixture(scope="module")
def get_saved_model(tmp_path_factory):
    models = {}

    def get_saved_model(variant, labels=CLASSES):
        if (variant, labels) not in models:
            directory = tmp_path_factory.mktemp("model")
            model, processor = save_random_model(variant, directory, labels)
            models[variant, labels] = SavedModel(f"hf:{directory}", model, processor)
        return models[variant, labels]

    return get_saved_model


def create_image(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def create_batch():
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    return images, torch.tensor([[64, 96], [64, 96]])


def create_targets():
    boxes = torch.tensor([[[10.0, 5, 50, 40], [40, 20, 90, 60]], [[5, 5, 30, 50], [0, 0, 0, 0]]])
    return GroundTruth(boxes, torch.tensor([[1, 3], [2, 0]]))


def compute_losses(detector, targets):
    torch.manual_seed(0)
    return detector.compute_losses(detector.extract_features(*create_batch()), targets).losses


def test_every_architecture_has_a_test_variant():
    assert {model_type for model_type, _, _ in VARIANTS.values()} == ARCHITECTURES.keys()


@pytest.mark.parametrize("variant", VARIANTS)
def test_detections_equal_those_of_transformers(variant, get_saved_model, tmp_path, monkeypatch):
    name, model, processor = get_saved_model(variant)
    images = [create_image(131, 75), create_image(60, 70)]
    save_detector(daod.load(name), tmp_path / "model.safetensors")
    detector = load_detector(tmp_path / "model.safetensors")

    assert detector.classes == CLASSES
    quantized = detector.predict(images[:1], score_threshold=0)
    monkeypatch.setenv("DAOD_QUANTIZE", "0")
    detections = detector.predict(images, score_threshold=0)
    torch.testing.assert_close(quantized[0]["scores"], detections[0]["scores"], atol=1e-3, rtol=0)
    for image, actual in zip(images, detections, strict=True):
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        [expected] = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        order = expected["scores"].argsort(descending=True)
        boxes = expected["boxes"][order].clamp(min=0).minimum(torch.tensor(image.size * 2))
        assert len(order) >= QUERY_COUNT
        torch.testing.assert_close(actual["scores"][: len(order)], expected["scores"][order])
        torch.testing.assert_close(actual["boxes"][: len(order)], boxes, atol=0.01, rtol=0)
        assert torch.equal(actual["labels"][: len(order)], expected["labels"][order] + 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_loss_equals_that_of_transformers(variant, get_saved_model):
    name, model, _ = get_saved_model(variant)
    detector = build_detector(get_model_config(name), CLASSES, "imagenet")
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    targets = create_targets()
    boxes = box_convert(targets.boxes / torch.tensor([96, 64, 96, 64]), "xyxy", "cxcywh")
    labels = [
        {"class_labels": torch.tensor([0, 2]), "boxes": boxes[0]},
        {"class_labels": torch.tensor([1]), "boxes": boxes[1, :1]},
    ]
    torch.manual_seed(0)  # for dropout and the denoising queries
    expected = model(detector.normalize_images(*create_batch()), labels=labels).loss

    actual = sum(compute_losses(detector, targets).values())
    actual.backward()

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients = [p.grad for p in detector.backbone.parameters() if p.grad is not None]
    assert 0 < len(gradients) < len(list(detector.backbone.parameters()))  # early layers are frozen
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
def test_ignore_region_exempts_only_unmatched_queries(variant, get_saved_model):
    detector = build_detector(get_model_config(get_saved_model(variant).name), CLASSES, "imagenet")
    boxes, labels, *_ = create_targets()

    def add_region(labels, region):
        regions = torch.tensor(region).expand(2, 1, 4)
        return GroundTruth(
            torch.cat([boxes, regions], 1), torch.cat([labels, -torch.ones(2, 1).long()], 1)
        )

    plain = compute_losses(detector, GroundTruth(boxes, labels))
    everywhere = [-200.0, -200, 300, 300]
    ignored = compute_losses(detector, add_region(labels, everywhere))

    torch.testing.assert_close(
        compute_losses(detector, add_region(labels, [500.0, 0, 501, 1])), plain
    )
    assert 0 < ignored["class"] < plain["class"]
    torch.testing.assert_close(ignored["box"], plain["box"])  # the matching is the same
    assert compute_losses(detector, GroundTruth(boxes, 0 * labels))["class"] > 1e-3
    assert compute_losses(detector, add_region(0 * labels, everywhere))["class"] < 1e-6


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
def test_incomplete_class_is_not_trained_as_background(variant, get_saved_model):
    detector = build_detector(get_model_config(get_saved_model(variant).name), CLASSES, "imagenet")
    boxes, labels, *_ = create_targets()
    incomplete = torch.tensor([[False, True, False]] * 2)

    compute_losses(detector, GroundTruth(boxes, 0 * labels, incomplete))["class"].backward()

    biases = [
        detector.get_parameter(f"{name}.bias")
        for name in detector.class_layers
        if "denoising" not in name
    ]
    gradient = sum(bias.grad for bias in biases if bias.grad is not None)
    assert gradient[0] > 0
    assert gradient[2] > 0
    assert gradient[1] <= 0


@pytest.mark.parametrize("variant", ["detr", "deformable_detr"])
@pytest.mark.usefixtures("disable_quantization")
def test_classes_start_from_the_pretrained_outputs_of_their_names(variant, get_saved_model):
    name, model, _ = get_saved_model(variant, LABELS)
    class_map = {"car": "vehicle", "truck": "vehicle"}
    config = get_model_config(name).with_overrides({"class_map": class_map})
    detector = build_detector(config, ["vehicle", "Person"], "imagenet").eval()
    with torch.no_grad():
        logits = model(detector.normalize_images(*create_batch())).logits
        _, actual = detector.predict_queries(detector.extract_features(*create_batch()))

    probabilities = logits.softmax(2) if variant == "detr" else logits.sigmoid()
    vehicle = (
        probabilities[..., 2:4].sum(2) if variant == "detr" else probabilities[..., 2:4].amax(2)
    )
    torch.testing.assert_close(actual, torch.stack([vehicle, probabilities[..., 1]], 2))
    assert load_pretrained_detector(name).classes == CLASSES  # without "N/A"


@pytest.mark.parametrize("variant", ["detr", "rt_detr", "yolos"])
def test_initial_weights_keep_the_scores_of_reordered_new_classes(variant, get_saved_model):
    config = get_model_config(get_saved_model(variant).name)
    initial = build_detector(config, ["cell", "car", "platelet"], "imagenet").eval()
    detector = build_detector(config, ["platelet", "cell", "car"]).eval()

    copy_initial_weights(detector, initial)

    def predict_probabilities(model):
        return model.predict_queries(model.extract_features(*create_batch()))[1]

    expected = predict_probabilities(initial)[..., [2, 0, 1]]
    torch.testing.assert_close(predict_probabilities(detector), expected)
    detector.disable_class(2)
    assert predict_probabilities(detector)[..., 1].max() == 0


def test_nan_boxes_give_a_nan_loss_and_no_exception(get_saved_model):
    detector = build_detector(get_model_config(get_saved_model("detr").name), CLASSES, "imagenet")
    detector.network.bbox_predictor.layers[0].bias.data.fill_(torch.nan)
    assert sum(compute_losses(detector, create_targets()).values()).isnan()


def test_image_with_fewer_locations_than_queries_is_detected(get_saved_model):
    config = get_model_config(get_saved_model("rt_detr").name).with_model_files()
    architecture = json.dumps(json.loads(config.architecture) | {"num_queries": 50})
    config = config.with_overrides({"architecture": architecture, "size": 32})
    [detections] = build_detector(config, CLASSES).predict(create_image(8, 8), score_threshold=0)
    assert len(detections["scores"]) == 100


@pytest.mark.usefixtures("disable_quantization")
def test_forward_is_exportable(get_saved_model):
    detector = load_pretrained_detector(get_saved_model("detr").name)
    program = torch.export.export(detector, create_batch())
    images, _ = create_batch()
    inputs = images.flip(3), torch.tensor([[64, 60], [30, 96]])
    torch.testing.assert_close(tuple(program.module()(*inputs)), tuple(detector(*inputs)))


@pytest.fixture
def model_directory(get_saved_model, tmp_path):
    return shutil.copytree(get_saved_model("detr").name.removeprefix("hf:"), tmp_path / "model")


def update_config(directory, **values):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def test_code_references_in_the_config_are_dropped(model_directory):
    (model_directory / "custom.py").write_text("raise RuntimeError('imported')")
    update_config(
        model_directory,
        auto_map={"AutoConfig": "custom.Config", "AutoModelForObjectDetection": "custom.Model"},
        attn_implementation="custom/kernel",
    )
    assert "custom" not in load_pretrained_detector(f"hf:{model_directory}").config.architecture


def test_pickled_weights_are_rejected(model_directory):
    weights_file = model_directory / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights_file), model_directory / "pytorch_model.bin")
    weights_file.unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        load_pretrained_detector(f"hf:{model_directory}")
    (model_directory / "pytorch_model.bin").rename(weights_file)
    with pytest.raises(UserError, match="not a safetensors file"):
        load_pretrained_detector(f"hf:{model_directory}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "vit"}, "'vit', which is not a supported object detector.*rt_detr"),
        ({"decoder_layers": 3}, "tensors, such as model.decoder.layers.2.*are missing"),
        ({"num_queries": 7}, "query_position_embeddings.*another shape"),
        ({"d_model": "wide"}, "rejects the config.json"),
        ({"backbone_config": {"model_type": "timm_backbone", "backbone": "local-dir:x"}}, "timm"),
    ],
)
def test_invalid_model_is_rejected(values, message, model_directory):
    update_config(model_directory, **values)
    with pytest.raises(UserError, match=message):
        load_pretrained_detector(f"hf:{model_directory}")


def test_missing_model_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"has no config\.json"):
        load_pretrained_detector(f"hf:{tmp_path}")
    with pytest.raises(UserError, match="is not a local directory"):
        load_pretrained_detector(f"hf:{tmp_path / 'missing'}")
