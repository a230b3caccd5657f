import pytest
import torch

from daod.detector.faster_rcnn.anchors import generate_anchors
from daod.engine.trainer import Trainer
from daod.methods import METHODS
from daod.methods.source import SourceOnly
from daod.pipelines.config import resolve_settings
from daod.pipelines.training import build_method
from tests import support

ALDI = {"labeller": "average", "imitate": 0, "mosaics": False, "erase": True}


def train_steps(method, precision="bf16", **settings):
    """Return a trainer and its losses [step, term], on batches of two alternating shapes."""
    # Nearly constant weights, because cuDNN's rounding would change which regions are sampled.
    settings |= {"method": method, "model": "tiny-fpn", "optimizer": {"lr": 1e-20}}
    config = resolve_settings({"src": "a", "tgt": "b", **settings}, gpu=False).with_input_size(64)
    module = build_method(config, ["a", "b"]).cuda()
    trainer = Trainer(module=module, config=config, precision=precision)
    domains = config.get_phases()[0]
    batch = support.make_batch(labelled=config.batch * len(domains), domains=domains)
    rows = []
    for step in range(10):
        images = batch.images.roll(step, 3)[..., : 96 + 32 * (step % 2)]
        inputs = batch._replace(images=images, image_sizes=batch.image_sizes.clamp(max=96))
        rows.append(trainer.step(step, inputs.map_tensors(torch.Tensor.cuda)))
        generate_anchors.cache_clear()
    return trainer, torch.stack([torch.stack(list(row.values())) for row in rows])


@pytest.mark.parametrize(
    ("method", "precision", "settings"),
    [
        *((method, "bf16", {}) for method in METHODS),
        ("teacher", "bf16", {"adapt": ALDI}),
        ("daf", "fp32", {}),
        ("daf", "fp16", {}),
    ],
)
def test_graphed_steps_equal_eager_steps(monkeypatch, method, precision, settings):
    trainer, actual = train_steps(method, precision, **settings)
    assert len(trainer.graphed.graphs) == 2
    monkeypatch.setenv("DAOD_CUDA_GRAPHS", "0")
    trainer, expected = train_steps(method, precision, **settings)
    assert trainer.graphed is None
    assert expected.isfinite().all()
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("fault", ["synchronization", "mismatch"])
def test_failed_capture_falls_back_to_eager_steps(monkeypatch, caplog, fault):
    _, expected = train_steps("source")
    forward = SourceOnly.forward

    def forward_with_fault(self, batch):
        losses = forward(self, batch)
        if fault == "synchronization":
            losses["roi_box"].item()
        elif torch.cuda.is_current_stream_capturing():
            losses["roi_class"] = 2 * losses["roi_class"]
        return losses

    monkeypatch.setattr(SourceOnly, "forward", forward_with_fault)
    trainer, actual = train_steps("source")
    assert not trainer.graphed.graphs
    assert "without CUDA graphs" in caplog.text
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-5)
