"""A training step on fake tensors, which hold no data.

On fake tensors, reading a value or a shape that depends on one is an error, and so is mixing a
CPU tensor in with those of another device.
"""

import contextlib
import inspect

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from daod.dataloading.batch import Batch
from daod.detector.faster_rcnn.anchors import generate_anchors
from daod.engine.trainer import Trainer
from daod.methods import METHODS
from daod.pipelines.config import resolve_settings
from daod.pipelines.training import build_method


class DeviceRecorder(TorchDispatchMode):
    """Records each op, and those whose arguments are on different devices."""

    def __init__(self):
        super().__init__()
        self.ops, self.mixed_device_ops = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [
            tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)
        ]
        self.ops.add(op.name())
        if len({tensor.fake_device for tensor in tensors if hasattr(tensor, "fake_device")}) > 1:
            self.mixed_device_ops.add(op.name())
        if op.name() == "aten::_fused_sgd_":  # it works in place, and torch has no fake for it
            return None
        return op(*args, **(kwargs or {}))


@pytest.fixture
def trace_step(monkeypatch):
    def run_step(device, **settings):
        config = resolve_settings(
            {"src": "a", "tgt": "b", "weights": "random", **settings}, gpu=False
        )
        with torch.device("meta"):
            method = build_method(config.with_input_size(64), ["a"])
        with FakeTensorMode() as fake_mode:
            for module in method.modules():
                for group in (module._parameters, module._buffers):
                    for name, tensor in group.items():
                        if tensor is not None:
                            fake_tensor = torch.empty_strided(
                                tensor.shape, tensor.stride(), device=device
                            )
                            group[name] = fake_tensor.requires_grad_(tensor.requires_grad)
            trainer = Trainer(module=method, config=config, precision="fp32")
            step, domains = max(config.get_phases().items())
            image_count = config.batch * len(domains)
            batch = Batch(
                torch.empty(image_count, 3, 64, 96, device=device),
                torch.empty(image_count, 2, dtype=torch.int64, device=device),
                torch.empty(image_count, 32, 4, device=device),
                torch.empty(image_count, 32, dtype=torch.int64, device=device),
                domains,
            )
            with DeviceRecorder() as recorder:
                values = trainer.step(step, batch)
        assert (
            fake_mode.shape_env is None
        )  # with one, a data-dependent shape would pass as a symbol
        assert {tensor.device.type for tensor in values.values()} == {device}
        return recorder

    # The meta device replaces a GPU, as autograd needs a real one for CUDA. It has no
    # autocast, and SGD does not list it among the devices of its fused kernel.
    monkeypatch.setattr("daod.engine.trainer.autocast", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(
        inspect.getmodule(torch.optim.SGD), "_device_dtype_check_for_fused", lambda p: None
    )
    generate_anchors.cache_clear()
    yield run_step
    generate_anchors.cache_clear()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {"model": "tiny-fpn"}),
        ("meta", {"model": "tiny-fpn", "augment": "strong"}),
        ("meta", {"preset": "paper", "batch": 1}),
    ],
)
def test_step_has_no_sync_or_device_transfer(trace_step, method, device, settings):
    recorder = trace_step(device, method=method, **settings)
    assert not recorder.mixed_device_ops
    assert any(name.startswith("daod::") for name in recorder.ops)
    assert any(name.startswith("aten::_fused_") for name in recorder.ops)


@pytest.mark.parametrize(
    "fault",
    [
        lambda tensor: tensor.sum().item(),
        torch.nonzero,
        lambda tensor: tensor + torch.ones(tensor.shape),
    ],
)
def test_trace_detects_sync_dynamic_shape_and_cpu_tensor(trace_step, monkeypatch, fault):
    monkeypatch.setattr("daod.detector.boxes.clip_boxes", lambda boxes, sizes: fault(boxes))
    with pytest.raises(RuntimeError, match=r"local_scalar_dense|nonzero|device"):
        trace_step("meta", model="tiny-fpn", method="daf")
