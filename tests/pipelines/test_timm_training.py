"""Training runs with `--model timm:NAME`."""

import pytest
import safetensors.torch
import timm

import daod
from tests.pipelines.test_resuming import train_until_crash
from tests.support import TINY_SHIFT, have_same_weights, train_tiny_run


def test_resume_is_exact_without_the_weights_file_and_init_inherits_the_model(data_root, tmp_path):
    weights_file = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model("test_efficientnet").state_dict(), weights_file)
    settings = {"model": "timm:test_efficientnet", "weights": str(weights_file)}
    train_tiny_run(data_root, tmp_path / "complete", **settings)
    interrupted_run = train_until_crash(data_root, tmp_path / "interrupted", **settings)
    assert not any(":" in file.name for file in interrupted_run.rglob("*"))
    weights_file.unlink()

    train_tiny_run(data_root, interrupted_run, resume=True, **settings)
    assert have_same_weights(tmp_path / "complete", interrupted_run)

    train_tiny_run(data_root, tmp_path / "next", model=None, init=interrupted_run, steps=1)
    assert daod.load(tmp_path / "next").config.backbone == "timm:test_efficientnet.r160_in1k"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_vit", {"method": "divmatch", "shift": TINY_SHIFT}),
        ("test_convnext", {"method": "teacher", "adapt": {"labeller": "tiny-fpn"}}),
    ],
)
def test_adaptation_methods_train_a_timm_backbone(data_root, tmp_path, name, settings):
    train_tiny_run(data_root, tmp_path, model=f"timm:{name}", weights="random", **settings)
    detector = daod.load(tmp_path)
    assert detector.config.backbone.startswith(f"timm:{name}")
    assert all(tensor.isfinite().all() for tensor in detector.state_dict().values())
