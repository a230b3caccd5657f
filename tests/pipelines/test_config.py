import pytest

from daod import UserError
from daod.pipelines.config import resolve_settings


def build_config(gpu=False, **overrides):
    return resolve_settings({"src": "a", "tgt": "b", **overrides}, gpu=gpu)


def test_default_preset_depends_on_gpu():
    assert (build_config().preset, build_config().model) == ("fast", "r18-fpn")
    assert (build_config(gpu=True).preset, build_config(gpu=True).model) == ("accurate", "r50-fpn")
    assert build_config().batch % 2 == 0


def test_paper_preset_matches_daf_schedule():
    paper = build_config(preset="paper", method="daf")
    optimizer = paper.optimizer
    assert (paper.model, paper.steps, paper.batch, paper.augment) == ("vgg16", 70_000, 1, "flip")
    assert (optimizer.kind, optimizer.momentum, optimizer.weight_decay) == ("sgd", 0.9, 0.0005)
    learning_rates = [
        optimizer.get_learning_rate(step, paper.steps) for step in (0, 49_999, 50_000, 69_999)
    ]
    assert learning_rates == pytest.approx([0.001, 0.001, 0.0001, 0.0001])


@pytest.mark.parametrize("preset", ["fast", "accurate", "paper"])
def test_source_method_defaults_to_flip_augmentation(preset):
    config = build_config(method="source", preset=preset)
    assert (config.augment, config.ema) == ("flip", 0)
    assert build_config(method="source", preset=preset, augment="strong").ema > 0


def test_learning_rate_scales_with_batch_unless_set():
    assert build_config(preset="paper", method="daf", batch=4).optimizer.lr == pytest.approx(0.004)
    assert build_config(batch=8).optimizer.lr == pytest.approx(2 * build_config().optimizer.lr)
    assert build_config(batch=8, optimizer={"lr": 0.5}).optimizer.lr == 0.5


def test_teacher_paper_preset_matches_aldi():
    aldi = build_config(preset="paper", method="teacher")
    assert (aldi.model, aldi.batch, aldi.optimizer.lr) == ("r50-fpn", 24, 0.06)
    assert aldi.get_phases() == {0: ("src",), 10_000: ("src", "tgt")}
    assert not aldi.ema_grows
    assert 1 - 1 / (1 + aldi.ema * aldi.steps) == pytest.approx(0.9996, abs=1e-6)


def test_teacher_defaults_to_dinov2_unless_weights_are_random():
    assert build_config().adapt.teacher == "dinov2"
    assert build_config(weights="custom.pth").adapt.teacher == "dinov2"
    assert build_config(weights="random").adapt.teacher == "r18-fpn"
    assert build_config(model="tiny-fpn").adapt.teacher == "tiny-fpn"


def test_with_input_size_derives_size_and_max_size():
    accurate = build_config(preset="accurate")
    assert [accurate.with_input_size(side).size for side in (300, 720, 3000)] == [600, 720, 1024]
    assert build_config(preset="paper", method="daf").with_input_size(1024).max_size == 1000
    assert build_config(preset="paper", size=800).with_input_size(1024).max_size == 3200


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stpes": 1}, "Did you mean 'steps'"),
        ({"optimizer": {"lrr": 1}}, "Did you mean 'optimizer.lr'"),
        ({"method": "daf", "adapt": {"instanse": 0}}, "Did you mean 'adapt.instance'"),
        ({"detector": {"roi": {"detection": 9}}}, "Did you mean 'detector.roi.detections'"),
        ({"model": "r50fpn"}, "Did you mean 'r50-fpn'"),
        ({"method": ["daf"]}, "Unknown method"),
        ({"steps": "many"}, "Invalid setting steps"),
        ({"optimizer": {"lr": float("nan")}}, "Invalid setting optimizer.lr"),
        ({"optimizer": {"kind": "sgd"}}, "Set optimizer.lr"),
        ({"adapt": {"imitate": -1}}, "Invalid setting adapt.imitate"),
        ({"adapt": {"labeller": "dino2"}}, "Did you mean 'dinov2'"),
        ({"tgt": []}, "needs --tgt"),
        ({"src": []}, "--src is missing"),
        ({"max_size": 100}, "below size"),
    ],
)
def test_resolve_settings_names_invalid_setting(overrides, message):
    with pytest.raises(UserError, match=message):
        build_config(**overrides).with_input_size(500)
