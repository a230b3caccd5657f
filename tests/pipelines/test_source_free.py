"""`daod train --init RUN --tgt DATA`, with no --src."""

import json
import os
import shutil

import numpy as np
import pytest

import daod
from daod import UserError
from daod.data.discovery import opening
from daod.detector.serialization import save_detector
from daod.engine.trainer import Trainer
from daod.evaluation import Detections
from daod.inference.class_correspondence import ClassMatch
from daod.pipelines import self_training, source_free
from daod.pipelines.checkpoint_selection import INITIAL_STEP
from daod.pipelines.config import resolve_settings
from daod.pipelines.teacher_names import PRETRAINED_TEACHER
from tests.support import build_test_detector, have_same_weights, train_tiny_run

BOX = np.array([[5.0, 5, 30, 30]])


def train_source_free(data_root, init, out, **settings):
    defaults = {"preset": "fast", "steps": 2, "device": "cpu", "report": False, "quiet": True}
    return daod.train(tgt="foggy", init=init, out=out, data_root=data_root, **defaults | settings)


def predict_box(label=0, score=0.9):
    """Return a replacement of `predict_with_tta` that detects `BOX` in each image."""
    detections = Detections(BOX, np.array([score]), np.array([label]))
    return lambda _, images, *__, **___: [detections] * len(images)


def read_chosen_step(run):
    return json.loads((run / "choice.json").read_text())["chosen"]


@pytest.fixture(scope="module")
def initial_run(data_root, tmp_path_factory):
    settings = {"method": "source", "map": {"car": "vehicle"}, "classes": ["person", "vehicle"]}
    return train_tiny_run(data_root, tmp_path_factory.mktemp("initial"), steps=1, **settings)


@pytest.fixture
def _confident_teacher(monkeypatch):
    monkeypatch.setattr("daod.inference.teachers.predict_with_tta", predict_box())


@pytest.mark.usefixtures("_confident_teacher")
def test_run_trains_on_the_target_and_never_opens_the_source(
    data_root, initial_run, tmp_path, monkeypatch
):
    opened_names, batch_domains = set(), set()
    locate_dataset, forward = opening._locate_dataset, self_training.SelfTraining.forward
    monkeypatch.setattr(
        opening,
        "_locate_dataset",
        lambda base, *rest: opened_names.add(base) or locate_dataset(base, *rest),
    )
    monkeypatch.setattr(
        self_training.SelfTraining,
        "forward",
        lambda self, batch: batch_domains.add(batch.domains) or forward(self, batch),
    )
    settings = {"classes": ["vehicle"], "adapt": {"choose": False, "rounds": 2, "round_steps": 1}}
    run = train_source_free(data_root, initial_run, tmp_path, report=True, **settings)
    scores = daod.evaluate(run, quiet=True)  # needs the initial run's --map
    assert (opened_names, batch_domains) == ({"foggy"}, {("tgt",)})
    assert "overlap with the training images unknown" in json.dumps(scores.to_dict())
    statistics, expected = (daod.load(path).source_statistics for path in (run, initial_run))
    assert statistics.classes == daod.load(run).classes == ("vehicle",)
    assert statistics.object_counts == expected.object_counts[1:]
    assert not have_same_weights(run, run / "init.safetensors")


@pytest.mark.usefixtures("_confident_teacher")
def test_initial_model_is_kept_if_the_student_scores_lower(
    data_root, initial_run, tmp_path, monkeypatch
):
    scores = [60, 50, 40]
    monkeypatch.setattr(self_training, "compute_agreement", lambda *_: scores.pop(0))
    run = train_source_free(data_root, initial_run, tmp_path, size=64)
    assert read_chosen_step(run) == INITIAL_STEP
    assert have_same_weights(run, initial_run)


def test_model_without_statistics_or_detections_is_unchanged(
    data_root, initial_run, tmp_path, monkeypatch
):
    detector, file = daod.load(initial_run), tmp_path / "old.safetensors"
    detector.source_statistics = None
    save_detector(detector, file)
    monkeypatch.setattr("daod.inference.teachers.predict_with_tta", predict_box(score=0.01))
    run = train_source_free(data_root, file, tmp_path / "run", size=64)
    assert read_chosen_step(run) == INITIAL_STEP
    assert have_same_weights(run, file)


@pytest.mark.usefixtures("_confident_teacher")
def test_run_with_labels_resumes_without_the_initial_run(
    data_root, initial_run, tmp_path, monkeypatch
):
    init = shutil.copytree(initial_run, tmp_path / "initial")
    settings = {"size": 64, "tgt_labelled": "foggy:val"}
    expected = train_source_free(data_root, init, tmp_path / "expected", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_source_free(data_root, init, tmp_path / "run", **settings)
    shutil.rmtree(init)
    with pytest.raises(UserError, match="--src was added"):
        train_source_free(data_root, init, tmp_path / "run", src="cityscapes", resume=True, size=64)
    run = train_source_free(data_root, init, tmp_path / "run", resume=True, **settings)
    assert have_same_weights(run, expected)


@pytest.mark.usefixtures("_confident_teacher")
def test_teacher_classes_match_by_name_or_by_agreement(
    data_root, initial_run, tmp_path, monkeypatch
):
    teacher_file = tmp_path / "teacher.safetensors"
    teacher = build_test_detector(classes=("car", "kite", "pedestrian", "bus"))
    teacher.set_config(teacher.config.with_size(64))
    save_detector(teacher, teacher_file)

    def predict_person(detector, *arguments):
        return predict_box(2 if "kite" in detector.classes else 0)(detector, *arguments)

    monkeypatch.setattr(source_free, "predict_with_tta", predict_person)
    settings = {"teacher": teacher_file, "map": {"bus": "vehicle"}, "size": 64, "steps": 1}
    run = train_source_free(data_root, initial_run, tmp_path / "run", **settings)
    initial, outside = daod.load(run / "teacher.safetensors").config.members
    assert (outside.name, outside.class_indices) == (os.fspath(teacher_file), ((2,), (0, 3)))
    assert (initial.class_weights, outside.class_weights) == ((0.5, 0.5), (1, 1))


def test_teacher_class_serves_only_the_class_that_agrees_best():
    matches = [ClassMatch((3,), 0.4), ClassMatch((3, 5), 0.8), ClassMatch((6,), 0.1)]
    matches += [ClassMatch((7, 5), 0.5), ClassMatch((8,), 0.9)]
    actual = source_free.add_learned_classes([(), (), (), (), (1,)], matches)
    assert actual == [(), (3, 5), (), (7,), (1,)]


@pytest.mark.parametrize("preset", ["fast", "accurate"])
def test_default_teacher_needs_no_source(preset):
    options = resolve_settings({"init": "a", "tgt": "b", "preset": preset}, gpu=False).adapt
    assert (options.teachers, options.teacher) == ((PRETRAINED_TEACHER,), "")
    assert (options.baseline_steps, options.classifier) == (0, "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "daf"}, "--src is missing"),
        ({"preset": "paper"}, "--preset paper needs the source"),
        ({"teacher": "dinov2"}, "--teacher dinov2 needs the source"),
        ({"adapt": {"burn_in": 0.5}}, "adapt.burn_in=0.5 needs the source"),
        ({"classes": ["boat"]}, "--classes"),
        ({"map": {"person": "human"}}, "--map renames person"),
    ],
)
def test_setting_that_needs_the_source_is_rejected(
    data_root, initial_run, tmp_path, settings, message
):
    with pytest.raises(UserError, match=message):
        train_source_free(data_root, initial_run, tmp_path / "run", **settings)
