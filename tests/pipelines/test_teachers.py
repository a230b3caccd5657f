"""--teacher, the student's rounds, and the selection of the run's model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import daod
from daod import UserError
from daod.api.train import _build_run_context
from daod.data import Dataset, open_dataset
from daod.detector.ensemble.model import Ensemble
from daod.engine.trainer import Trainer
from daod.evaluation import Detections
from daod.pipelines import option_defaults, pseudo_labelling, self_training, teacher_assessment
from daod.pipelines.checkpoint_selection import COMBINED_STEP, TEACHER_STEP
from daod.pipelines.config import resolve_settings
from daod.pipelines.config_resolution import resolve_config
from daod.pipelines.run_directory import RunDirectory
from daod.pipelines.teacher_assessment import AssessTeachersStage, read_assessments
from daod.pipelines.teacher_building import compute_class_weights, select_crop_count
from daod.pipelines.teacher_names import PRETRAINED_TEACHER
from daod.runtime.tensor_io import read_tensors
from tests.detector.transformers_support import save_random_model
from tests.inference.support import make_dataset
from tests.pipelines.test_runs import raise_test_error
from tests.support import have_same_weights, train_tiny_run

SETTINGS = {"method": "teacher", "classes": ["car"], "steps": 2}


def resolve_options(**overrides):
    return resolve_settings({"src": "a", "tgt": "b", **overrides}, gpu=False).adapt


@pytest.fixture
def _confident_teacher(monkeypatch):
    car = Detections(np.array([[5.0, 5, 30, 30]]), np.array([0.9]), np.array([0]))
    monkeypatch.setattr(
        "daod.inference.teachers.predict_with_tta", lambda _, x, *__, **___: [car] * len(x)
    )


def set_scores(monkeypatch, teacher_score, student_scores):
    """Replace the label-free scores: the teacher's, then each candidate's in order."""
    pending = list(student_scores)
    monkeypatch.setattr(pseudo_labelling, "compute_agreement", lambda *_: teacher_score)
    monkeypatch.setattr(self_training, "compute_agreement", lambda *_: pending.pop(0))


def detect_source_objects(detector, scale, context):
    """Return the source's objects as detections of the teacher's second class."""
    sample = teacher_assessment.sample_source(context)
    return [Detections(x.boxes, np.ones(len(x.boxes)), x.labels + 1) for x in sample]


def read_choice(run):
    return json.loads((run / "choice.json").read_text())


@pytest.fixture(scope="module")
def teacher_run(data_root, tmp_path_factory):
    """A detector whose class names are not the student's."""
    mapping = {"person": "x", "car": "y"}
    output_directory = tmp_path_factory.mktemp("teacher")
    return train_tiny_run(
        data_root, output_directory, method="source", map=mapping, classes=["x", "y"]
    )


@pytest.mark.parametrize(
    ("overrides", "expected_teachers", "expected_trained"),
    [
        ({}, ("dinov2", PRETRAINED_TEACHER), "dinov2"),
        ({"adapt": {"teachers": ["dinov2"]}}, ("dinov2",), "dinov2"),
        ({"adapt": {"teachers": ["hf:a/b"]}}, ("hf:a/b",), ""),
        (
            {"adapt": {"teachers": ["auto", "hf:a/b"]}},
            ("dinov2", "hf:a/b", PRETRAINED_TEACHER),
            "dinov2",
        ),
        ({"adapt": {"labeller": "r18-fpn"}}, (), "r18-fpn"),
        ({"weights": "local.safetensors"}, ("dinov2",), "dinov2"),
    ],
)
def test_teachers_are_resolved(overrides, expected_teachers, expected_trained):
    options = resolve_options(**overrides)
    assert (options.teachers, options.teacher) == (expected_teachers, expected_trained)


def test_teacher_is_a_candidate_only_without_model_option():
    assert resolve_options().select_teacher
    assert not resolve_options(model="r18-fpn").select_teacher


@pytest.mark.parametrize(
    ("teachers", "message"),
    [(["dino2"], "--teacher dino2 is not"), (["dinov2", "r18-fpn"], "trains one teacher")],
)
def test_invalid_teacher_is_rejected(teachers, message):
    with pytest.raises(UserError, match=message):
        resolve_options(adapt={"teachers": teachers})


def test_class_weights_drop_a_much_weaker_teacher():
    weights = compute_class_weights(np.array([[0.8, 0.3, 0], [0.6, 0.9, 0]]))
    np.testing.assert_allclose(weights, [[1, 0, 0], [0.75**2, 1, 0]])


def test_run_teaches_by_learned_correspondence_and_resumes_without_its_file(
    data_root, teacher_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher_assessment, "predict_source", detect_source_objects)
    teacher, run = shutil.copytree(teacher_run, tmp_path / "teacher"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *args: raise_test_error(args))
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, run, teacher=teacher, **SETTINGS)
    shutil.rmtree(teacher)
    train_tiny_run(data_root, run, teacher=teacher, resume=True, **SETTINGS)

    [assessment] = json.loads((run / "teachers.json").read_text())
    assert assessment["classes"][0]["teacher_classes"] == ["y"]
    [member] = daod.load(run / "teacher.safetensors").config.members
    assert (member.classes, member.class_indices) == (("x", "y"), ((1,),))
    assert not (run / "labeller").exists()


def test_teacher_that_fails_on_source_is_replaced_by_baseline(data_root, teacher_run, tmp_path):
    run = train_tiny_run(data_root, tmp_path, teacher=teacher_run, **SETTINGS)
    [member] = daod.load(run / "teacher.safetensors").config.members
    assert member.name == "the baseline"


def test_transformers_teacher_is_assessed_and_can_be_the_model(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_assessment, "predict_source", detect_source_objects)
    set_scores(monkeypatch, 90, [0, 0, 0])
    save_random_model("detr", tmp_path / "detr")
    settings = SETTINGS | {"teacher": f"hf:{tmp_path / 'detr'}", "adapt": {"choose_teacher": True}}
    run = train_tiny_run(data_root, tmp_path / "run", **settings)
    shutil.rmtree(tmp_path / "detr")
    detector = daod.load(run)
    assert detector.config.members[0].class_indices == ((1,),)
    assert set(detector.predict([torch.rand(3, 64, 128)])[0]["labels"].tolist()) == {1}


def test_evaluation_merges_pretrained_classes(data_root, tmp_path):
    save_random_model("detr", tmp_path, labels=("sedan", "van", "tree"))
    name, mapping = f"hf:{tmp_path}", {"sedan": "car", "van": "car"}
    scores = daod.evaluate(name, "foggy", map=mapping, data_root=data_root, size=64, quiet=True)
    assert scores.per_class.keys() == {"car"}
    with pytest.raises(UserError, match="Pass --data"):
        daod.evaluate(name)


def test_unavailable_default_teacher_is_skipped(data_root, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(option_defaults, "PRETRAINED_TEACHER", f"hf:{tmp_path}")
    overrides = {"src": "cityscapes", "tgt": "foggy", "data_root": data_root, "device": "cpu"}
    context = _build_run_context(resolve_config(overrides, None), RunDirectory(tmp_path / "run"))
    AssessTeachersStage().run_stage(context)
    assert "does not teach" in caplog.text
    assert not read_assessments(context.run)[0].is_accepted
    with pytest.raises(UserError, match="has no config"):
        train_tiny_run(data_root, tmp_path / "named", teacher=f"hf:{tmp_path}", **SETTINGS)


def write_predictions(data_root, directory):
    """Write one detection of the class "auto" in the target's third image."""
    record = open_dataset("foggy", role="train", data_root=data_root, labels=False)[2]
    content = {
        "images": [{"id": 1, "file_name": record.path.name, "width": 128, "height": 64}],
        "categories": [{"id": 7, "name": "auto"}],
        "annotations": [{"image_id": 1, "category_id": 7, "bbox": [4, 6, 20, 30], "score": 0.75}],
    }
    (file := directory / "predictions.json").write_text(json.dumps(content))
    return file


def test_predictions_file_is_the_pseudo_labels(data_root, tmp_path):
    file = write_predictions(data_root, tmp_path)
    settings = SETTINGS | {"map": {"auto": "car"}, "adapt": {"baseline_steps": 0}}
    run = train_tiny_run(data_root, tmp_path / "run", teacher=file, **settings)
    tensors, metadata = read_tensors(run / "labels.safetensors")
    assert len(metadata["image_ids"]) == 1
    assert (tensors["boxes"].tolist(), tensors["scores"].tolist()) == ([[4, 6, 24, 36]], [0.75])


def test_ensemble_that_leaves_a_class_to_a_file_is_not_the_model(data_root, tmp_path, monkeypatch):
    set_scores(monkeypatch, 90, [0, 0, 0])
    file = write_predictions(data_root, tmp_path)
    settings = {"classes": ["car", "person"], "map": {"auto": "car"}, "teacher": file}
    adapt = {"choose_teacher": True}
    run = train_tiny_run(data_root, tmp_path / "run", adapt=adapt, **SETTINGS | settings)
    assert not isinstance(daod.load(run), Ensemble)


def test_config_file_repeats_the_teacher_steps_of_many_classes(data_root, tmp_path):
    run = train_tiny_run(data_root, tmp_path / "run", **SETTINGS | {"classes": None})
    repeated_run = daod.train(config=run / "config.toml", out=tmp_path / "again", report=False)
    steps = [RunDirectory(x / "labeller").read_config().steps for x in (run, repeated_run)]
    assert steps[0] == steps[1] > 2


def test_crop_count_follows_object_density():
    assert select_crop_count([torch.full((3, 2), 0.9)] * 4) == 12
    assert select_crop_count([torch.full((30, 2), 0.9)] * 4) == 30


@pytest.mark.usefixtures("_confident_teacher")
@pytest.mark.parametrize(
    ("student_scores", "expected_step"),
    [
        ([10, 70, 89], 2),  # it matches the teacher, so there is no second round
        ([10, 50, 82, 82, 80, 95], 8),
        ([10, 50, 82, 82, 83, 84], COMBINED_STEP),
        ([10, 20, 30], TEACHER_STEP),  # it cannot catch up, so there is no second round
    ],
)
def test_rounds_and_model_follow_label_free_scores(
    data_root, tmp_path, monkeypatch, student_scores, expected_step
):
    set_scores(monkeypatch, 90, student_scores)
    adapt = {"rounds": 2, "choose_teacher": True}
    run = train_tiny_run(data_root, tmp_path / "run", adapt=adapt, **SETTINGS)
    assert read_choice(run)["chosen"] == expected_step
    assert (run / "round-2").exists() == (len(student_scores) > 3)
    detector = daod.load(run)
    assert isinstance(detector, Ensemble) == (expected_step < 0)
    assert len(detector.predict([torch.rand(3, 64, 128)])[0]["scores"]) > 0
    if expected_step == TEACHER_STEP:
        assert daod.evaluate(run / "student.safetensors", quiet=True).per_class.keys() == {"car"}
        assert daod.report(run, quiet=True).exists()
        later_run = train_tiny_run(
            data_root, tmp_path / "later", init=run / "model.safetensors", model=None, steps=1
        )
        assert daod.load(later_run).config.backbone == "tiny"


@pytest.mark.usefixtures("_confident_teacher")
def test_second_round_resumes_exactly(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(pseudo_labelling, "compute_agreement", lambda *_: 200)
    settings = SETTINGS | {"adapt": {"rounds": 2, "choose": False}, "checkpoint_every": 2}
    expected_run, step = train_tiny_run(data_root, tmp_path / "expected", **settings), Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "step", lambda *args: raise_test_error(args) if args[1] == 5 else step(*args)
        )
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, tmp_path / "run", **settings)
    run = train_tiny_run(data_root, tmp_path / "run", resume=True, **settings)
    assert have_same_weights(run, expected_run)
    assert read_choice(run) == read_choice(expected_run)


def test_held_out_images_are_not_trained_on():
    records = [replace(make_dataset(9)[0], id=index) for index in range(100)]
    images = Dataset.from_records(records, ["a"])
    training, holdout = pseudo_labelling.split_holdout(images, 0.15)
    assert (len(training), len(holdout)) == (85, 15)
    assert {*training.ids, *holdout.ids} == set(images.ids)
