"""Resolving pretrained weights, against a mock of the hub and a private cache."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

import daod
from daod import UserError
from daod.detector import MODELS, build_detector
from daod.pipelines.run_directory import RunDirectory
from tests.pipelines.test_resuming import train_until_crash
from tests.support import train_tiny_run

STUDENT, TEACHER = "timm/resnet18.tv_in1k", "timm/vit_small_patch14_dinov2.lvd142m"
REVISIONS = {STUDENT: "a" * 40, TEACHER: "b" * 40}
SETTINGS = {"method": "teacher", "model": "r18-fpn", "classes": ["car"], "size": 32, "steps": 2}
SETTINGS |= {"batch": 1, "teacher": "dinov2"}


@pytest.fixture(scope="module")
def hub_files(tmp_path_factory):
    """A file of seeded weights for each repository."""
    directory, files = tmp_path_factory.mktemp("hub"), {}
    torch.manual_seed(7)
    for index, repository in enumerate(REVISIONS):
        files[repository] = directory / f"blob{index}"
        state = timm.create_model(repository.removeprefix("timm/")).state_dict()
        safetensors.torch.save_file(state, files[repository])
    return files


class MockHub:
    """Serves `files` into `cache`, with the hub's layout: a link to a blob without a suffix."""

    def __init__(self, files, cache):
        self.files, self.cache = files, cache
        self.requests, self.is_online = [], True

    def add_to_cache(self, repository):
        directory = self.cache / f"models--{repository.replace('/', '--')}"
        link = directory / "snapshots" / REVISIONS[repository] / "model.safetensors"
        link.parent.mkdir(parents=True)
        link.symlink_to(self.files[repository])
        (directory / "refs").mkdir()
        (directory / "refs" / "main").write_text(REVISIONS[repository])
        return link

    def download_file(self, repository, filename, **options):
        self.requests.append(repository)
        if not self.is_online:
            raise ConnectionError
        return str(self.add_to_cache(repository))


@pytest.fixture
def hub(hub_files, tmp_path, monkeypatch):
    mock = MockHub(hub_files, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(mock.cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.download_file)
    return mock


def assert_stem_is_from(detector, file):
    """The stem is frozen, so it keeps its pretrained values in training."""
    expected = safetensors.torch.load_file(file)["conv1.weight"]
    torch.testing.assert_close(detector.backbone.stem.weight, expected)


def test_resume_needs_neither_hub_nor_cache(data_root, tmp_path, hub):
    run = train_until_crash(data_root, tmp_path / "run", "diversify", **SETTINGS)
    assert hub.requests == [STUDENT, TEACHER]
    hub.is_online = False
    shutil.rmtree(hub.cache)
    train_tiny_run(data_root, run, resume=True, report=True, **SETTINGS)

    assert hub.requests == [STUDENT, TEACHER]
    records = json.loads((run / "run.json").read_text())["pretrained"]
    assert {record["repository"]: record["revision"] for record in records} == REVISIONS
    assert [
        source.repository for source in RunDirectory(run / "labeller").read_manifest().pretrained
    ] == [TEACHER]
    assert_stem_is_from(daod.load(run / "baseline"), hub.files[STUDENT])
    expected = safetensors.torch.load_file(hub.files[TEACHER])["cls_token"]
    torch.testing.assert_close(daod.load(run / "labeller").backbone.vit.cls_token, expected)
    assert not list(run.rglob("pretrained-*"))


def test_cached_weights_need_no_hub(data_root, tmp_path, hub):
    hub.add_to_cache(STUDENT)
    hub.is_online = False
    run = train_tiny_run(
        data_root, tmp_path / "run", **SETTINGS | {"method": "source", "teacher": ()}
    )
    assert hub.requests == []
    assert RunDirectory(run).read_manifest().pretrained[0].revision == REVISIONS[STUDENT]
    assert_stem_is_from(daod.load(run), hub.files[STUDENT])


@pytest.mark.parametrize(
    ("cached", "message"),
    [(TEACHER, "resnet18.*--weights FILE"), (STUDENT, r"dinov2.*adapt\.labeller_weights=FILE")],
)
def test_missing_weights_fail_before_directory_is_created(
    data_root, tmp_path, hub, cached, message
):
    hub.add_to_cache(cached)
    hub.is_online = False
    with pytest.raises(UserError, match=message):
        train_tiny_run(data_root, tmp_path / "run", **SETTINGS)
    assert not (tmp_path / "run").exists()


def test_wrong_teacher_weights_fail_before_directory_is_created(data_root, tmp_path, hub):
    link = hub.add_to_cache(STUDENT)
    with pytest.raises(UserError, match="does not hold the weights of a dinov2"):
        train_tiny_run(data_root, tmp_path / "run", adapt={"labeller_weights": link}, **SETTINGS)
    assert not (tmp_path / "run").exists()


def test_local_weights_keep_dinov2_teacher(data_root, tmp_path, hub):
    student_link, teacher_link = map(hub.add_to_cache, (STUDENT, TEACHER))
    adapt = {"labeller_weights": teacher_link, "baseline_steps": 0}
    run = train_tiny_run(data_root, tmp_path / "run", weights=student_link, adapt=adapt, **SETTINGS)
    assert hub.requests == []
    assert daod.load(run / "labeller").config.backbone == "dinov2"
    assert_stem_is_from(daod.load(run), hub.files[STUDENT])


def test_weights_format_is_detected_from_content(tmp_path, hub_files):
    torch.save(safetensors.torch.load_file(hub_files[STUDENT]), tmp_path / "pickled")
    for file in (hub_files[STUDENT], tmp_path / "pickled"):
        assert Path(file).suffix == ""
        assert_stem_is_from(build_detector(MODELS["r18-fpn"], ["a"], str(file)), hub_files[STUDENT])
