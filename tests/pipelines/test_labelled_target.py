"""--tgt-labelled: labelled target images as a domain of their own."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import daod
from daod import UserError
from daod.data import Kind, open_dataset
from daod.evaluation import Detections
from daod.methods.self_training import SelfTraining, SelfTrainingOptions
from daod.pipelines import pseudo_labelling, self_training
from daod.pipelines.checkpoint_selection import COMBINED_STEP
from daod.pipelines.config import resolve_settings
from daod.pipelines.config_hashing import get_hashed_settings
from daod.pipelines.labelled_target import remove_labelled_images
from daod.pipelines.leakage import check_leakage
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.samplers import build_phase_samplers
from daod.runtime.tensor_io import read_tensors
from tests.support import build_test_detector, make_batch, train_tiny_run

SETTINGS = {
    "method": "teacher",
    "classes": ["car"],
    "map": {"auto": "car"},
    "steps": 2,
    "adapt": {"choose_teacher": True, "erase": True},
}
TRUE_BOX = [40, 10, 70, 40]


def write_labelled_copies(images, directory, class_name="auto"):
    """Write a COCO dataset of renamed copies of `images`, each with `TRUE_BOX`."""
    directory.mkdir()
    x1, y1, x2, y2 = TRUE_BOX
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": class_name}]}
    for index, record in enumerate(images):
        name = f"copy-{index}{record.path.suffix}"
        shutil.copyfile(record.path, directory / name)
        size = {"width": record.width, "height": record.height}
        content["images"].append({"id": index, "file_name": name, **size})
        box = {"category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        content["annotations"].append({"id": index, "image_id": index, **box})
    (directory / "labels.json").write_text(json.dumps(content))
    return directory


@pytest.fixture(scope="module")
def target(data_root):
    return open_dataset("foggy", role="train", data_root=data_root, labels=False)


@pytest.fixture(scope="module")
def labelled_run(data_root, target, tmp_path_factory):
    """A run whose student scores far below its teacher, and the samplers that it trained with."""
    project = tmp_path_factory.mktemp("project")
    labelled = write_labelled_copies(target[:2], project / "labelled")
    car = Detections(np.array([[5.0, 5, 30, 30]]), np.array([0.9]), np.array([0]))
    student_scores, phases = [30, 20, 10], {}

    def record_samplers(config, datasets):
        phases.update(build_phase_samplers(config, datasets))
        return phases

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "daod.inference.teachers.predict_with_tta", lambda _, x, *__, **___: [car] * len(x)
        )
        patch.setattr(pseudo_labelling, "compute_agreement", lambda *_: 90)
        patch.setattr(self_training, "compute_agreement", lambda *_: student_scores.pop(0))
        patch.setattr(self_training, "build_phase_samplers", record_samplers)
        run = train_tiny_run(data_root, project / "run", tgt_labelled=labelled, **SETTINGS)
    return run, {sampler.name: sampler for sampler in phases[0]}


def test_true_labels_replace_pseudo_labels(labelled_run, target):
    run, samplers = labelled_run
    assert read_tensors(run / "labels.safetensors")[1]["image_ids"] == list(target.ids[2:])
    assert samplers["tgt-labelled"].dataset.boxes.tolist() == [TRUE_BOX] * 2
    mixed = samplers["tgt"].dataset
    assert len(mixed) == len(target)
    assert mixed.boxes[mixed.kinds == Kind.OBJECT].tolist().count(TRUE_BOX) == 2


def test_result_includes_the_last_student_when_the_teacher_scores_higher(labelled_run):
    run, _ = labelled_run
    assert json.loads((run / "choice.json").read_text())["chosen"] == COMBINED_STEP
    assert read_tensors(run / "student.safetensors")[1]["selection"]["chosen"] == 2
    assert [member.class_weights for member in daod.load(run).config.members] == [(1,), (0.5,)]
    assert not RunDirectory(run / "baseline").read_config().tgt_labelled


def test_leakage_check_reports_labelled_images(labelled_run, target):
    leakage = check_leakage(RunDirectory(labelled_run[0]), target)
    assert leakage.has_label_overlap
    assert "2 of 6 are training images (--tgt-labelled)" in leakage.conditions


def test_select_excludes_labelled_images(labelled_run, data_root, target, tmp_path):
    selection = daod.select(
        labelled_run[0], "foggy", out=tmp_path / "out", count=6, data_root=data_root, quiet=True
    )
    assert sorted(selection.images) == sorted(target.paths[2:])


def test_resume_rejects_changed_or_removed_labels(labelled_run, data_root, target, tmp_path):
    other = write_labelled_copies(target[:3], tmp_path / "other")
    for labelled, message in (other, "data differs"), (None, "was removed"):
        with pytest.raises(UserError, match=f"--tgt-labelled {message}"):
            train_tiny_run(
                data_root, labelled_run[0], tgt_labelled=labelled, resume=True, **SETTINGS
            )


def test_moved_project_finds_its_labelled_images(labelled_run, tmp_path):
    project = labelled_run[0].parent
    moved = project.rename(tmp_path / "moved")
    try:
        config = relocate_run(RunDirectory(moved / "run")).read_config()
    finally:
        moved.rename(project)
    assert config.tgt_labelled == (str(moved / "labelled"),)


@pytest.mark.parametrize(("image_count", "expected_start"), [(1, 150), (4, 100), (60, 0)])
def test_step_count_follows_the_image_count(data_root, image_count, expected_start):
    overrides = {"src": "a", "tgt": "b", "tgt_labelled": "c", "steps": 200, "target_size": 96}
    config = resolve_settings(overrides, gpu=False).with_input_size(0)
    dataset = open_dataset("cityscapes", role="train", data_root=data_root)
    datasets = dict.fromkeys(config.list_domains(), dataset)
    datasets["tgt-labelled"] = dataset.select(np.arange(image_count) % len(dataset))
    phases = build_phase_samplers(config, datasets)
    starts = [step for step in sorted(phases) if phases[step][-1].name == "tgt-labelled"]
    assert starts == [step for step in sorted(phases) if step >= expected_start]
    assert (starts[0], phases[starts[0]][-1].size) == (expected_start, 96)


def test_style_transfer_skips_labelled_images():
    options = SelfTrainingOptions(style_probability=1.0)
    method = SelfTraining(detector=build_test_detector(), options=options)
    batch = make_batch(4, domains=("src", "tgt", "look", "tgt-labelled"))
    transferred = method._transfer_style(batch)
    assert transferred.domains == ("src", "tgt", "tgt-labelled")
    assert not torch.equal(transferred.images[0], batch.images[0])
    assert torch.equal(transferred.images[2], batch.images[3])


def test_converted_copy_matches_its_original(target, tmp_path):
    copy = tmp_path / "images" / "converted.bmp"
    copy.parent.mkdir()
    Image.open(target.paths[1]).save(copy)
    sources = {"images/converted.bmp": target.paths[1], "images/skipped.png": target.paths[0]}
    (tmp_path / "sources.json").write_text(json.dumps(sources))
    remaining = remove_labelled_images(target, replace(target[1:2], paths=[str(copy)]))
    assert set(target.paths) - set(remaining.paths) == {target.paths[1]}


@pytest.mark.parametrize(
    ("image_count", "class_name", "settings", "message"),
    [
        (1, "boat", {}, "no objects of the run's classes"),
        (6, "car", {}, "none is left to pseudo-label"),
        (1, "car", {"method": "daf", "adapt": {}}, "needs --method teacher"),
        (1, "car", {"adapt": {"labeller": "average"}}, "needs --method teacher"),
    ],
)
def test_invalid_labelled_target_is_rejected(
    data_root, target, tmp_path, image_count, class_name, settings, message
):
    labelled = write_labelled_copies(target[:image_count], tmp_path / "labelled", class_name)
    with pytest.raises(UserError, match=message):
        train_tiny_run(data_root, tmp_path / "run", tgt_labelled=labelled, **SETTINGS | settings)
    assert not (tmp_path / "run").exists()


def test_absent_option_is_not_hashed():
    config = resolve_settings({"src": "a", "tgt": "b"}, gpu=False)
    assert "tgt_labelled" not in get_hashed_settings(config)
