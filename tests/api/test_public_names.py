"""The package's public names, and the use of its components in another detector."""

import json
import subprocess
import sys

import msgspec
import pytest
import torch
import torchvision
from click.testing import CliRunner
from daod_cli import COMMANDS, main
from torch.testing import assert_close

import daod
from daod import ops
from daod.methods.daf import DAFOptions, DomainAdaptiveFasterRCNN
from tests import support
from tests.ops.support import make_random_boxes


def test_every_command_has_api_function():
    names = {{"eval": "evaluate", "demo": "run_demo"}.get(name, name) for name in COMMANDS}
    assert names <= set(daod.__all__) & set(dir(daod))
    assert all(callable(getattr(daod, name)) for name in set(daod.__all__) - {"ops"})


def test_help_and_inspect_do_not_import_torch(tmp_path):
    code = """
import sys, daod, daod_cli
for name in ("", *daod_cli.COMMANDS):
    daod_cli.main([*name.split(), "--help"], standalone_mode=False)
assert not {"numpy", "rich", "torch"} & {*sys.modules}
daod_cli.main("inspect cityscapes foggy --data-root . --sheet a.jpg".split(), standalone_mode=False)
daod.inspect("cityscapes")
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", code], cwd=support.write_test_scenes(tmp_path), check=True
    )


def test_inspect_returns_json_output_of_command(tmp_path, capsys):
    data = support.write_test_scenes(tmp_path) / "cityscapes"
    statistics = daod.inspect(data, data, classes="auto", map={"car": "auto"}, quiet=True)
    assert capsys.readouterr().out == ""
    assert (statistics["images"], list(statistics["boxes"])) == (10, ["auto"])
    line = ["inspect", str(data), str(data), "--json", "--classes", "auto", "--map", "car=auto"]
    assert json.loads(CliRunner().invoke(main, line).stdout) == statistics


def test_doctor_returns_kernel_checks(capsys):
    diagnosis = daod.doctor(quiet=True)
    assert diagnosis.healthy
    assert "NMS" in [check.subject for check in diagnosis.findings]
    assert torch.__version__ in diagnosis.build["torch"]
    assert capsys.readouterr().out == ""


def test_domain_losses_match_daf(monkeypatch):
    detector, batch = support.build_test_detector(), support.make_batch(labelled=2, unlabelled=2)
    options = DAFOptions(image=0.3, consistency=0.7, reversal=0.4, instance_width=16)
    method = DomainAdaptiveFasterRCNN(detector=detector, options=options).eval()
    standalone = daod.DomainLosses(
        channels=detector.backbone.channels,
        strides=detector.backbone.strides,
        embedding=detector.config.roi.width,
        **msgspec.to_builtins(options),
    ).eval()
    assert not standalone.load_state_dict(method.state_dict(), strict=False).missing_keys
    samples, sample_boxes = [], detector.roi.sample_boxes
    monkeypatch.setattr(
        detector.roi,
        "sample_boxes",
        lambda *args: samples.append(sample_boxes(*args)) or samples[0],
    )
    expected = method(batch)

    features = detector.extract_features(batch.images, batch.image_sizes)
    valid = samples[0].gt_labels >= 0
    embeddings = detector.roi.extract_box_features(features, samples[0].boxes)[valid]
    image_indices = valid.nonzero()[:, 0]
    actual = standalone(
        features.maps,
        torch.tensor([0, 0, 1, 1]),
        embeddings,
        image_indices,
        sizes=batch.image_sizes,
    )
    assert list(actual) == ["image", "instance", "consistency"]
    assert_close(actual, {name: expected[name] for name in actual})

    def compute_gradients(losses, module):
        parameters = [*detector.backbone.output.parameters(), *module.image.parameters()]
        return torch.autograd.grad(sum(losses[name] for name in actual), parameters)

    assert_close(compute_gradients(actual, standalone), compute_gradients(expected, method))


def test_domain_losses_accept_no_rois():
    maps, domains = [torch.randn(2, 8, 5, 7)], torch.tensor([0, 1])
    losses = daod.DomainLosses(channels=8, strides=[16])
    assert_close(losses(maps, domains), losses(maps, domains, sizes=torch.tensor([[80, 112]] * 2)))
    assert list(losses(maps, domains)) == ["image"]

    losses = daod.DomainLosses(channels=8, strides=[16], embedding=4, image=0)
    assert losses(maps, domains, torch.zeros(0, 4), domains[:0]) == {
        "instance": 0,
        "consistency": 0,
    }
    with pytest.raises(ValueError, match="embeddings and owners"):
        losses(maps, domains)
    with pytest.raises(daod.UserError, match="Did you mean 'reversal'"):
        daod.DomainLosses(channels=8, strides=[16], reversl=1)


def test_ops_match_torchvision_in_compiled_graph():
    def pool_kept_boxes(library, features, boxes, scores, labels):
        kept = library.nms(boxes, scores, iou_threshold=0.6)
        kept = kept[library.batched_nms(boxes[kept], scores[kept], labels[kept], 0.2)]
        return library.roi_align(features, [boxes[kept]], (2, 3), spatial_scale=0.25), kept

    compiled = torch.compile(pool_kept_boxes, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    for count in (60, 45):
        features = torch.randn(1, 4, 10, 10, requires_grad=True)
        inputs = (
            features,
            make_random_boxes(count, 40, 30),
            torch.rand(count),
            torch.arange(count) % 3,
        )
        actual, expected = compiled(ops, *inputs), pool_kept_boxes(torchvision.ops, *inputs)
        assert 0 < len(expected[1]) < count
        assert_close(actual, expected)
        assert_close(
            *(
                torch.autograd.grad(outputs[0].square().sum(), features)
                for outputs in (actual, expected)
            )
        )
