"""`--model timm:NAME`, against timm's own feature extractors."""

import copy

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import daod
from daod.detector import build_detector, get_model_config
from daod.detector.backbones.interpolation import MatrixInterpolationMode
from daod.detector.backbones.timm_fpn import PyramidConfig, TimmFPN
from daod.detector.backbones.timm_layers import use_fast_layers
from daod.detector.backbones.timm_trunk import TimmTrunk, get_dynamic_size_options
from daod.detector.serialization import load_detector, save_detector

STRIDES = (8, 16, 32)
SMALL_RESNET = {"layers": (1, 1, 1, 1), "channels": (32, 32, 32, 32)}
SMALL_SWIN = {"embed_dim": 12, "depths": (2, 2, 2, 1), "num_heads": (1, 1, 2, 2)}
SMALL_VIT = {"embed_dim": 64, "depth": 2, "num_heads": 2}
SMALL_LEVIT = {"embed_dim": (32, 32, 32), "depth": (1, 1, 1), "num_heads": (2, 2, 2)}
HIERARCHICAL_MODELS = {
    "resnet18d": SMALL_RESNET,
    "seresnext26d_32x4d": SMALL_RESNET | {"cardinality": 8, "base_width": 8},
    "test_efficientnet": {},
    "tf_mobilenetv3_small_075": {},  # with asymmetric padding
    "test_nfnet": {},  # with weight standardization
    "test_convnext": {},
    "test_mambaout": {},  # NHWC
    "swin_tiny_patch4_window7_224": SMALL_SWIN,  # NHWC, with stochastic depth
}


def create_model(name, **options):
    """Return a timm model with perturbed tensors, so that no layer is zero or the identity."""
    torch.manual_seed(0)
    model = timm.create_model(name, **get_dynamic_size_options(name), **options).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(torch.rand_like(tensor) / 4)
    return model


def assert_close_to_scale(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def build_timm_detector(name, weights="random", **overrides):
    torch.manual_seed(0)
    config = get_model_config(f"timm:{name}").with_overrides(overrides)
    return build_detector(config, ["a", "b"], str(weights))


@pytest.mark.parametrize("name", HIERARCHICAL_MODELS)
def test_trunk_matches_timm_features_and_gradients_in_training_mode(name):
    options = HIERARCHICAL_MODELS[name]
    classifier = create_model(name, **options)
    extractor = create_model(name, features_only=True, out_indices=(-3, -2, -1), **options)
    # The extractor renames the tensors, and lacks the last ones, which are the head's.
    extractor.load_state_dict(
        dict(zip(extractor.state_dict(), classifier.state_dict().values(), strict=False))
    )
    trunk = TimmTrunk(model=classifier, strides=STRIDES).train()

    images = torch.randn(2, 3, 64, 96, requires_grad=True)
    actual_maps, expected_maps = trunk(images), extractor(images)
    if getattr(extractor, "output_fmt", "NCHW") == "NHWC":
        expected_maps = [x.permute(0, 3, 1, 2) for x in expected_maps]
    assert trunk.window_size is None
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert_close_to_scale(actual, expected)
    gradients = [
        torch.autograd.grad(sum(x.square().sum() for x in maps), images)[0]
        for maps in (actual_maps, expected_maps)
    ]
    assert_close_to_scale(*gradients)


@pytest.mark.parametrize(("patch_size", "stride"), [(8, 8), (14, 16), (16, 16), (32, 32)])
def test_vit_trunk_matches_timm_tokens_for_any_patch_size(patch_size, stride):
    options = SMALL_VIT | {"patch_size": patch_size, "img_size": 4 * patch_size, "reg_tokens": 2}
    vit = create_model("vit_tiny_patch16_224", **options)
    backbone = TimmFPN(classifier=copy.deepcopy(vit), config=PyramidConfig())

    images = torch.randn(2, 3, 64, 96)
    grid_size = 64 // stride, 96 // stride
    resized = F.interpolate(images, [side * patch_size for side in grid_size], mode="bilinear")
    expected = vit.forward_features(resized)[:, 3:].unflatten(1, grid_size).permute(0, 3, 1, 2)
    assert_close_to_scale(backbone.trunk(images)[0], expected)
    assert [x.shape[2:] for x in backbone(images)] == [(8, 12), (4, 6), (2, 3)]


def test_fixed_size_model_runs_on_windows():
    model = create_model("gmixer_12_224")
    model.blocks = model.blocks[:1]
    model.feature_info = model.feature_info[:1]
    trunk = TimmTrunk(model=copy.deepcopy(model), strides=STRIDES)
    images = torch.randn(2, 3, 256, 320)
    (actual,) = trunk(images)

    assert actual.shape[2:] == (16, 20)
    for top, left in ((0, 0), (0, 224), (224, 0), (224, 224)):
        window = F.pad(images, (0, 224, 0, 224))[..., top : top + 224, left : left + 224]
        expected = model.forward_features(window).unflatten(1, (14, 14)).permute(0, 3, 1, 2)
        region = actual[..., top // 16 : top // 16 + 14, left // 16 : left // 16 + 14]
        assert_close_to_scale(region, expected[..., : region.shape[2], : region.shape[3]])


def test_trunk_does_not_cache_attention_biases():
    trunk = TimmTrunk(model=create_model("levit_128s", **SMALL_LEVIT), strides=STRIDES).eval()
    images = torch.randn(1, 3, 64, 64)
    initial_map = trunk(images)[0]
    for name, tensor in trunk.state_dict().items():
        if name.endswith("attention_biases"):
            tensor.normal_(std=10)
    assert not torch.equal(trunk(images)[0], initial_map)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"dilation": 2},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": (0, 1)},
        {"stride": (1, 2)},
        {"kernel_size": (1, 3)},
        {"kernel_size": 4, "stride": 4},
        {"kernel_size": 1, "stride": 2, "padding": 1},
    ],
)
def test_fast_layers_preserve_convolution(options):
    conv = nn.Conv2d(64, 32, **{"kernel_size": 3} | options)
    x = torch.randn(1, 64, 9, 11)
    expected = conv(x)
    use_fast_layers(conv)
    assert_close_to_scale(conv(x), expected)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_byobnet", "test_vit"])
def test_every_trainable_parameter_gets_a_gradient(name):
    backbone = build_timm_detector(name).backbone.train()
    sum(x.square().sum() for x in backbone(torch.randn(1, 3, 64, 64))).backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


def test_random_batch_norms_are_calibrated_and_trainable():
    trunk = build_timm_detector("mobilenetv3_small_050").backbone.trunk
    assert all(0.05 < x.std() < 20 for x in trunk(torch.randn(1, 3, 96, 96)))
    assert trunk.model.bn1.weight.requires_grad


def test_weights_file_with_another_class_count_loads_with_frozen_stem_and_norms(tmp_path):
    state = create_model("test_resnet", num_classes=3).state_dict()
    safetensors.torch.save_file(state, tmp_path / "weights")
    model = build_timm_detector("test_resnet", tmp_path / "weights").backbone.trunk.model

    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    trainable_names = {name for name, p in model.named_parameters() if p.requires_grad}
    assert trainable_names == {
        name for name, p in model.named_parameters() if name.startswith("layer") and p.ndim > 1
    } | {name for name, _ in model.named_parameters() if ".se." in name}


@pytest.mark.parametrize("name", ["test_convnext", "dla46_c"])  # timm loads DLA non-strictly
def test_weights_of_another_architecture_are_rejected(tmp_path, name):
    safetensors.torch.save_file(create_model("test_vit").state_dict(), tmp_path / "other")
    with pytest.raises(daod.UserError, match="other does not hold the weights"):
        build_timm_detector(name, tmp_path / "other")


def test_config_has_the_tag_and_normalization_of_the_pretrained_model():
    config = get_model_config("timm:vit_tiny_patch16_224")
    assert config.backbone == "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    assert config.mean == config.std == (0.5, 0.5, 0.5)
    assert config.has_pretrained_weights()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("convnext_tinny", "Did you mean convnext_tiny"),
        ("resnet18.tv_in1", r"Did you mean resnet18\.tv_in1k"),
        ("", "no model named"),
        ("hf-hub:timm/resnet18.a1_in1k", "is a path or a hub repository"),
        ("../resnet18", "is a path or a hub repository"),
    ],
)
def test_invalid_name_is_rejected(name, message):
    with pytest.raises(daod.UserError, match=message):
        get_model_config(f"timm:{name}")


def test_model_without_feature_maps_is_rejected():
    model = create_model("test_vit")
    del model.feature_info
    with pytest.raises(daod.UserError, match="test_vit has no feature maps"):
        TimmTrunk(model=model, strides=STRIDES)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_model_file_restores_a_five_level_pyramid(tmp_path, name):
    strides = [4, 8, 16, 32, 64]
    anchors = {"sizes": [[8 * stride] for stride in strides]}
    detector = build_timm_detector(name, fpn={"strides": strides}, rpn={"anchors": anchors}).eval()
    save_detector(detector, tmp_path / "model.safetensors")
    loaded = load_detector(tmp_path / "model.safetensors")

    images = torch.rand(1, 3, 64, 128)
    maps = loaded.backbone(images)
    assert [x.shape[3] for x in maps] == [128 // stride for stride in strides]
    assert_close(maps, detector.backbone(images), rtol=0, atol=0)
    assert loaded.config == detector.config


def test_pyramid_strides_must_be_consecutive():
    with pytest.raises(daod.UserError, match="strides must be consecutive"):
        build_timm_detector("test_vit", fpn={"strides": [8, 32]})


@pytest.mark.parametrize("size", [(1, 2), (5, 16), (11, 9), (30, 7)])
def test_matrix_interpolation_matches_torch(size):
    x = torch.randn(1, 3, 11, 9)
    expected = F.interpolate(x, size, mode="bicubic", antialias=True)
    with MatrixInterpolationMode():
        assert_close_to_scale(F.interpolate(x, size, mode="bicubic", antialias=True), expected)


def test_vit_traces_for_any_size_without_antialiased_resize():
    options = SMALL_VIT | {"depth": 1, "patch_size": 14}
    trunk = TimmTrunk(model=create_model("vit_tiny_patch16_224", **options), strides=STRIDES)
    rows, columns = torch.export.dims("rows", "columns", min=1)
    program = torch.export.export(
        trunk.eval(),
        (torch.zeros(1, 3, 96, 160),),
        dynamic_shapes=({2: 32 * rows, 3: 32 * columns},),
    )
    images = torch.randn(1, 3, 288, 64)
    assert_close_to_scale(program.module()(images)[0], trunk(images)[0])
    assert "bicubic" not in str(program.graph)
