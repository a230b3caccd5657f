import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from torchvision.models import detection

import daod
from daod import UserError
from daod.data import open_dataset
from daod.demo.scenes import write_scenes
from daod.detector.backbones.dinov2 import DINOv2
from daod.detector.faster_rcnn.roi_head import ROIHead
from daod.detector.initialization import copy_initial_weights, find_shared_classes
from daod.engine.trainer import Trainer
from daod.evaluation import Detections
from daod.evaluation.detections import EMPTY_DETECTIONS
from daod.methods.self_training import SelfTraining
from daod.pipelines import pseudo_labelling, self_training
from daod.pipelines.checkpoint_selection import CheckpointSelector
from daod.pipelines.initialization import load_initial_detector
from daod.pipelines.run_directory import RunDirectory
from daod.runtime.tensor_io import read_tensors
from tests import support
from tests.pipelines.test_runs import raise_test_error
from tests.support import have_same_weights, train_tiny_run

# With one class, even an untrained teacher has confident detections.
CARS = {"classes": ["car"]}
NO_BASELINE = {"baseline_steps": 0}


def test_self_training_writes_stages_and_report_reproducibly(data_root, tmp_path):
    run = train_tiny_run(
        data_root, tmp_path / "run", method=None, size=None, steps=4, report=True, crop=64, **CARS
    )
    assert RunDirectory(run).read_config().method == "teacher"
    assert daod.load(run / "labeller").classes == daod.load(run).classes
    assert not have_same_weights(run / "baseline", run / "labeller")
    assert "baseline" in (run / "report.html").read_text()
    repeated_run = daod.train(
        config=run / "config.toml", out=tmp_path / "again", quiet=True, report=False
    )
    assert have_same_weights(run, repeated_run)
    assert daod.load(run).config == daod.load(repeated_run).config


def test_student_starts_from_source_only_baseline(data_root, tmp_path, monkeypatch):
    source = train_tiny_run(data_root, tmp_path / "source", method="source", **CARS)
    start_weights, prepare_batch = [], SelfTraining.prepare_batch

    def record_weights(self, *args):
        start_weights.append(self.detector.roi.fc7.weight.clone())
        return prepare_batch(self, *args)

    monkeypatch.setattr(SelfTraining, "prepare_batch", record_weights)
    run = train_tiny_run(data_root, tmp_path / "run", method="teacher", **CARS)
    assert have_same_weights(run / "baseline", source)
    assert torch.equal(start_weights[0], daod.load(source).roi.fc7.weight)


def test_teacher_without_shared_classes_fails_before_training(data_root, tmp_path):
    teacher = train_tiny_run(data_root, tmp_path / "teacher", classes=["person"], steps=1)
    with pytest.raises(UserError, match="no name in common"):
        train_tiny_run(
            data_root, tmp_path / "run", method="teacher", adapt={"labeller": teacher}, **CARS
        )
    assert not (tmp_path / "run" / "baseline").exists()


def test_ema_teacher_without_pretraining_is_rejected(data_root, tmp_path):
    with pytest.raises(UserError, match="would start untrained"):
        train_tiny_run(
            data_root, tmp_path, method="teacher", adapt={"labeller": "average", **NO_BASELINE}
        )


def test_selected_baseline_keeps_its_input_size(data_root, tmp_path, monkeypatch):
    scores = [90, 10, 10]
    monkeypatch.setattr(self_training, "compute_agreement", lambda *_: scores.pop(0))
    monkeypatch.setattr(self_training, "compute_small_object_scale", lambda *_, **__: 2)
    run = train_tiny_run(
        data_root, tmp_path, method="teacher", steps=4, adapt={"resize": True}, **CARS
    )
    assert have_same_weights(run, run / "baseline")
    assert daod.load(run).config == daod.load(run / "baseline").config


@pytest.mark.parametrize(
    ("scores", "expected_step"),
    [
        ([56, 50, 40, 30], 0),
        ([51, 50, 40, 30], 2),
        ([40, 50, 70, 60], 5),
        ([40, 50, 61, 60], 8),
        ([None] * 4, 8),
    ],
)
def test_checkpoint_selection_keeps_latest_candidate_within_margin(
    data_root, tmp_path, monkeypatch, scores, expected_step
):
    weights, pending = [], list(scores)

    def compute_score(detector, *_):
        weights.append(detector.roi.fc7.weight.clone())
        return pending.pop(0)

    monkeypatch.setattr(self_training, "compute_agreement", compute_score)
    adapt = {"labeller_steps": 0.1, "baseline_steps": 0.1, "burn_in": 0.25}
    run = train_tiny_run(data_root, tmp_path, method="teacher", steps=8, adapt=adapt, **CARS)
    assert json.loads((run / "choice.json").read_text())["chosen"] == expected_step
    is_selected = [torch.equal(daod.load(run).roi.fc7.weight, weight) for weight in weights]
    assert is_selected == [step == expected_step for step in (0, 2, 5, 8)]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged_scores = [line["label_free"] for line in lines if "label_free" in line]
    assert logged_scores == [*filter(None, scores[1:])]


def test_self_training_skips_target_without_pseudo_labels(data_root, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("daod.inference.tta.fuse_detections", lambda *_: EMPTY_DETECTIONS)
    images, forward = [], SelfTraining.forward
    monkeypatch.setattr(
        SelfTraining, "forward", lambda *args: images.append(len(args[1].images)) or forward(*args)
    )
    run = train_tiny_run(data_root, tmp_path, method="teacher", steps=4, **CARS)
    assert images == [2] * 4
    assert "found nothing" in caplog.text
    assert not (run / "burn-in.safetensors").exists()


@pytest.mark.parametrize("accumulate", [False, True])
def test_incomplete_class_is_masked_only_on_target(
    data_root, tmp_path, monkeypatch, caplog, accumulate
):
    people = Detections(np.array([[5.0, 5, 30, 30]]), np.array([0.9]), np.array([0]))
    monkeypatch.setattr("daod.inference.tta.fuse_detections", lambda *_: people)
    teacher = train_tiny_run(data_root, tmp_path / "teacher", classes=["person", "car"], steps=1)
    masks, compute_losses = [], ROIHead.compute_losses
    monkeypatch.setattr(
        ROIHead, "compute_losses", lambda *args: masks.append(args[3]) or compute_losses(*args)
    )
    adapt = {"labeller": teacher, "burn_in": 0.25}
    settings = {"classes": ["person", "car"], "adapt": adapt, "steps": 4}
    train_tiny_run(data_root, tmp_path / "run", method="teacher", accumulate=accumulate, **settings)
    images_per_domain = 1 if accumulate else 2
    assert masks[0] is None  # in the burn-in
    expected_mask = [[False, False]] * images_per_domain + [[False, True]] * images_per_domain
    assert masks[-1].tolist() == expected_mask
    assert "few or no car" in caplog.text


def test_pseudo_labels_include_initial_model_detections(data_root, tmp_path, monkeypatch):
    first_run = train_tiny_run(data_root, tmp_path / "first", **CARS)
    boxes = [[0.0, 0, 9, 9], [20.0, 20, 29, 29]]
    pending = list(boxes)

    def predict_detections(detector, images, *_, **__):
        return [Detections(np.array([pending.pop(0)]), np.array([0.9]), np.array([0]))] * len(
            images
        )

    monkeypatch.setattr("daod.inference.teachers.predict_with_tta", predict_detections)
    run = train_tiny_run(
        data_root, tmp_path / "run", method="teacher", init=first_run, adapt=NO_BASELINE, **CARS
    )
    assert read_tensors(run / "labels.safetensors")[0]["boxes"][:2].tolist() == boxes


def test_checkpoint_selection_falls_back_to_last_weights_if_corrupt(
    data_root, tmp_path, monkeypatch
):
    settings = {"method": "teacher", "steps": 4, **CARS}
    select_candidate = CheckpointSelector.select_candidate
    expected_run = train_tiny_run(
        data_root, tmp_path / "expected", adapt={"choose": False}, **settings
    )

    def corrupt_and_select(self, *args, **options):
        for step in self.steps:
            self.get_candidate_file(step).write_bytes(b"")
        return select_candidate(self, *args, **options)

    monkeypatch.setattr(CheckpointSelector, "select_candidate", corrupt_and_select)
    assert have_same_weights(
        train_tiny_run(data_root, tmp_path / "corrupt", **settings), expected_run
    )


@pytest.mark.parametrize("stage", ["diversify", "source", "teacher"])
def test_resume_survives_deleted_init_and_corrupt_candidate(
    data_root, tmp_path, monkeypatch, stage
):
    first_run = train_tiny_run(data_root, tmp_path / "first", **CARS)
    settings = {"method": "teacher", "init": first_run, "steps": 8, "checkpoint_every": 2, **CARS}
    expected_run = train_tiny_run(data_root, tmp_path / "expected", **settings)
    step = Trainer.step

    def step_or_crash(self, step_index, batch):
        should_crash = (self.config.method, step_index) == (stage, 7)
        return step(self, step_index, raise_test_error(batch) if should_crash else batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_or_crash)
        with pytest.raises(ZeroDivisionError):
            train_tiny_run(data_root, tmp_path / "run", **settings)
    shutil.rmtree(first_run)
    if stage == "teacher":
        (tmp_path / "run/checkpoints/candidate-0.safetensors").write_bytes(b"")
        with pytest.raises(UserError, match=r"adapt\.labeller=.*labeller reuses"):
            train_tiny_run(data_root, tmp_path / "run", resume=True, accumulate=True, **settings)
    assert have_same_weights(
        train_tiny_run(data_root, tmp_path / "run", resume=True, **settings), expected_run
    )


def test_rounds_are_rejected_with_ema_teacher(data_root, tmp_path):
    with pytest.raises(UserError, match=r"adapt\.rounds is 2"):
        train_tiny_run(
            data_root, tmp_path, method="teacher", adapt={"labeller": "average", "rounds": 2}
        )


def test_pseudo_labels_are_matched_by_image_id(data_root, tmp_path):
    target = open_dataset("foggy", role="train", data_root=data_root, labels=False)
    images, file = target.select([4, 1]), tmp_path / "labels.safetensors"
    boxes = np.array([[0.0, 0, 9, 9], [5.0, 5, 20, 20]])
    detections = [Detections(box[None], np.array([0.9]), np.array([0])) for box in boxes]
    pseudo_labelling.write_pseudo_labels(file, images, detections)
    actual = pseudo_labelling.read_pseudo_labels(file, target[::-1], None, ["car"])
    assert list(actual.paths) == list(images.paths)
    assert actual.boxes.tolist() == boxes.tolist()
    with pytest.raises(UserError, match="which --tgt lacks"):
        pseudo_labelling.read_pseudo_labels(file, target[:2], None, ["car"])


def test_model_file_stores_source_statistics(data_root, tmp_path):
    statistics = daod.load(train_tiny_run(data_root, tmp_path, steps=1, **CARS)).source_statistics
    assert (statistics.classes, statistics.image_count) == (("car",), 6)
    assert statistics.object_counts[0] > 0


def test_teacher_can_be_finished_run(data_root, tmp_path):
    first_run = train_tiny_run(data_root, tmp_path / "first", method="source")
    second_run = train_tiny_run(
        data_root, tmp_path / "second", method="teacher", adapt={"labeller": first_run}
    )
    assert (second_run / "labels.safetensors").exists()
    assert not (second_run / "labeller").exists()


def test_frozen_backbone_runs_once_per_batch(data_root, tmp_path, monkeypatch):
    passes, forward_trunk = [], DINOv2.forward_trunk
    monkeypatch.setattr(
        DINOv2, "forward_trunk", lambda *args: passes.append(1) or forward_trunk(*args)
    )
    train_tiny_run(
        data_root, tmp_path, method="diversify", model="dinov2", weights="random", steps=15, size=32
    )
    assert len(passes) == 3


def test_dinov2_features_match_timm():
    backbone = support.build_test_detector("dinov2").backbone.eval()
    for block in backbone.vit.blocks:
        block.ls1.gamma.data.fill_(0.5)
    backbone.vit.set_input_size((64, 96))  # as timm smooths the positions when it resamples them
    images = torch.randn(2, 3, 64, 96)
    features = backbone.vit.forward_intermediates(
        images, [6, 11], norm=True, intermediates_only=True
    )
    torch.testing.assert_close(
        backbone.forward_trunk(images),
        torch.cat(features, 1).permute(0, 2, 3, 1),
        rtol=0,
        atol=1e-3,  # the blocks multiply in int16
    )


def test_small_objects_increase_input_size_beyond_crop(tmp_path, monkeypatch):
    write_scenes(tmp_path / "data", train=6, val=1, size=(512, 256))
    monkeypatch.setattr("daod.pipelines.object_sizes.MIN_DETECTABLE_SIZE", 128)
    run = RunDirectory(train_tiny_run(tmp_path / "data", tmp_path / "run", size=None, steps=1))
    assert run.read_config().size == 512 > run.read_config().crop
    assert daod.load(run.path).config.size == 512


def test_init_keeps_heads_of_matching_classes(data_root, tmp_path):
    first_run = train_tiny_run(data_root, tmp_path / "first", classes=["person", "car"])
    settings = {"classes": ["Car", "bus"], "steps": 1, "optimizer": {"lr": 1e-20}, "model": None}
    second_run = train_tiny_run(data_root, tmp_path / "second", init=first_run, seed=1, **settings)
    old, new = daod.load(first_run).roi, daod.load(second_run).roi
    torch.testing.assert_close(new.fc6.weight, old.fc6.weight)
    torch.testing.assert_close(new.logits.weight[:2], old.logits.weight[[0, 2]])
    torch.testing.assert_close(new.deltas.weight[4:8], old.deltas.weight[8:])
    assert not torch.allclose(new.logits.weight[2], old.logits.weight[1])
    with pytest.raises(UserError, match="different architecture"):
        train_tiny_run(data_root, tmp_path / "third", init=first_run, model="r18-fpn")


def test_init_uses_zero_epsilon_for_torchvision_coco_weights(tmp_path, monkeypatch):
    reference = detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    file = tmp_path / "coco.pth"
    reference.backbone.body.bn1.running_var.fill_(1e-5)
    torch.save(reference.state_dict(), file)
    assert load_initial_detector(file).backbone.stem.scale[0] == pytest.approx(2e-5**-0.5)
    digest = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
    monkeypatch.setattr("daod.pipelines.initialization._COCO_DIGEST", digest)
    assert load_initial_detector(file).backbone.stem.scale[0] == pytest.approx(1e-5**-0.5)


def test_init_reads_coco_checkpoint_without_executing_code(tmp_path):
    reference = detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    torch.save({"model": reference.state_dict()}, tmp_path / "coco.pth")
    detector = support.build_test_detector("r50-fpn", ["platelet", "Car"])
    initial = load_initial_detector(tmp_path / "coco.pth")
    assert find_shared_classes(detector, initial) == {"Car": 3}
    copy_initial_weights(detector, initial)
    assert torch.equal(
        detector.roi.logits.weight[2], reference.roi_heads.box_predictor.cls_score.weight[3]
    )

    class PickleWithSideEffect:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save(PickleWithSideEffect(), tmp_path / "pickled.pth")
    with pytest.raises(UserError, match="never loaded"):
        load_initial_detector(tmp_path / "pickled.pth")
    assert not (tmp_path / "executed").exists()
