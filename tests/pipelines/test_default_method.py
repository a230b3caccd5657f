"""The default method from end to end, with a pretrained DINOv2 teacher and a ResNet-18 student."""

import json
import os
import shutil

import pytest
import torch

import daod
from daod import UserError
from daod.detector.backbones.weights import resolve_weights
from daod.pipelines.run_directory import RunDirectory
from daod.runtime.tensor_io import read_tensors
from tests import support

# Only the schedule and the image size are reduced. The teacher trains until it finds cars.
ADAPT = {"resize": True, "labeller_steps": 10}
SETTINGS = {"steps": 10, "size": 96, "adapt": ADAPT, "device": "cpu", "quiet": True}
SETTINGS |= {"teacher": "dinov2", "model": "r18-fpn"}


@pytest.fixture(scope="module", autouse=True)
def _download_weights():
    try:
        for backbone in ("dinov2", "resnet18"):
            resolve_weights(backbone, "imagenet")
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def target_directory(tmp_path_factory):
    return support.write_test_scenes(tmp_path_factory.mktemp("target")) / "cityscapes"


def train_default(data_root, output_directory, **settings):
    source = data_root / "cityscapes"
    return daod.train(source, out=output_directory, classes=["car"], **SETTINGS, **settings)


@pytest.fixture(scope="module")
def run_directory(data_root, target_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("default") / "run"
    return train_default(data_root, output_directory, tgt=target_directory, val=target_directory)


def test_default_method_trains_resnet_on_dinov2_pseudo_labels(run_directory):
    assert daod.load(run_directory / "labeller").config.backbone == "dinov2"
    assert daod.load(run_directory).config.backbone == "resnet18"
    sources = RunDirectory(run_directory).read_manifest().pretrained
    assert {source.backbone for source in sources if source.revision} == {"dinov2", "resnet18"}
    tensors, metadata = read_tensors(run_directory / "labels.safetensors")
    assert len(tensors["scores"]) == sum(metadata["counts"]) > 0
    choice = json.loads((run_directory / "choice.json").read_text())
    assert [candidate["step"] for candidate in choice["candidates"]] == [0, 5, 10]
    assert choice["candidates"][-1]["score"] is not None  # the student had pseudo-labels
    assert (run_directory / "report.html").exists()
    assert daod.evaluate(run_directory, quiet=True).per_class.keys() == {"car"}


def test_default_method_ignores_target_labels(data_root, target_directory, run_directory, tmp_path):
    images = shutil.copytree(target_directory / "leftImg8bit" / "train", tmp_path / "images")
    unlabelled_run = train_default(data_root, tmp_path / "run", tgt=images, report=False)
    for stage in ("labeller", "baseline", "."):
        assert support.have_same_weights(run_directory / stage, unlabelled_run / stage)
        assert daod.load(run_directory / stage).config == daod.load(unlabelled_run / stage).config
    runs = run_directory, unlabelled_run
    torch.testing.assert_close(*(read_tensors(run / "labels.safetensors")[0] for run in runs))
    assert len({(run / "choice.json").read_text() for run in runs}) == 1
