"""Building a detector from a local weights file."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

import daod
from daod.detector import MODELS, build_detector


def test_build_detector_loads_torchvision_backbone_file(tmp_path):
    torch.manual_seed(0)
    resnet = torchvision.models.resnet18()
    resnet(torch.randn(4, 3, 64, 64))  # updates the running statistics
    torch.save(resnet.eval().state_dict(), tmp_path / "resnet18.pth")
    backbone = build_detector(MODELS["r18-fpn"], ["a"], str(tmp_path / "resnet18.pth")).backbone

    x, stage_outputs = torch.randn(1, 3, 64, 64), []
    backbone.stages[-1].register_forward_hook(lambda *call: stage_outputs.append(call[-1]))
    backbone(x)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(x)
    assert_close(stage_outputs[0], expected, atol=1e-3, rtol=1e-3)
    assert not backbone.stem.weight.requires_grad


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_build_detector_rejects_invalid_weights_without_unpickling_code(tmp_path):
    torch.save({"conv1.weight": Payload(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    for name in ("code.pth", "other.pth", "absent.pth"):
        with pytest.raises(daod.UserError, match=name):
            build_detector(MODELS["r18-fpn"], ["a"], str(tmp_path / name))
    assert not (tmp_path / "ran").exists()
