import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from daod_cli import main
from PIL import Image
from torchvision.transforms.functional import to_tensor

import daod
from daod.data import open_dataset, read_image
from daod.evaluation import Detections, Scores, score
from tests import support
from tests.data import exports

TRAIN = "train --src cityscapes --tgt foggy --model tiny-fpn --preset fast --size 64 --steps 2"
TRAIN += " --method daf --no-report"


@pytest.fixture(autouse=True)
def _use_directory_with_data(tmp_path, monkeypatch):
    support.write_test_scenes(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAOD_DATA", raising=False)


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_permission_error_exits_with_message(monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(13, "Permission denied", "unreadable/run.json")

    monkeypatch.setattr(
        "daod.pipelines.run_directory.RunDirectory.check_available", raise_permission_error
    )
    assert "unreadable/run.json" in run_command(f"{TRAIN} --out unreadable", exit_code=2).output


def test_eval_reports_repaired_labels():
    run_command(TRAIN)
    exports.write_yolo(
        Path("dataset"), {"val": [exports.Scene("a", 40, 30, (("car", 4, 6, 60, 18),))]}
    )
    result = run_command("eval --data dataset --json")
    assert "clipped" in result.stderr
    assert "ap50" in json.loads(result.stdout)


def test_eval_defaults_to_trained_run_and_its_target():
    first_line = run_command(f"{TRAIN} --device cpu --precision fp32").stdout.splitlines()[0]
    assert first_line == "method daf, model tiny-fpn, preset fast, device cpu, precision fp32"
    assert "Protocol:" in run_command("eval").stdout
    scores = json.loads(run_command("eval --json --metric coco").stdout)
    assert {"ap50", "ap", "per_class", "protocol"} <= set(scores)
    assert "foggy" in scores["protocol"]
    assert "4 images" in scores["protocol"]
    assert "ap" not in json.loads(run_command("eval --json --metric voc07").stdout)


@pytest.mark.parametrize("rank", [0, 1])
def test_eval_prints_only_on_rank_zero(rank, monkeypatch):
    scores = Scores(ap50=50, per_class={"car": 50}, protocol="test")
    monkeypatch.setitem(vars(daod), "evaluate", lambda **_: scores)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    assert [bool(run_command(command_line).stdout) for command_line in ("eval", "eval --json")] == [
        rank == 0
    ] * 2


def test_eval_uses_latest_run_and_its_classes():
    run_command(TRAIN)
    run_command(
        f"{TRAIN} --out elsewhere/run --map car=vehicle --map bus=vehicle --classes vehicle"
    )
    assert list(json.loads(run_command("eval --json").stdout)["per_class"]) == ["vehicle"]
    assert "car" in json.loads(run_command("eval runs/daf-1 --json").stdout)["per_class"]
    run_command(f"{TRAIN} --out runs/daf-1 --resume")
    result = run_command("eval --json --classes Car")
    assert "runs/daf-1" in result.stderr
    assert json.loads(result.stdout)["notes"] == []


def test_train_numbers_default_directories_and_resumes_last():
    assert "run: runs/daf-1" in run_command(f"{TRAIN} --resume").stdout
    assert "run: runs/daf-2" in run_command(TRAIN).stdout
    assert "runs/daf-2 has already finished" in run_command(f"{TRAIN} --resume").stdout


def test_train_options_override_set_and_config_file(tmp_path):
    text = "\ufeffseed = 5\r\nsteps = 9\r\n[adapt]\r\nimage = 0.5\r\ninstance = 0.5\r\n"
    (tmp_path / "my.toml").write_bytes(text.encode())
    run_command(
        f"{TRAIN} --config my.toml --set adapt.image=0 --set adapt.normalize=never --out run"
    )
    stored = (tmp_path / "run" / "config.toml").read_text().splitlines()
    assert {"seed = 5", "steps = 2", "image = 0.0", "instance = 0.5"} <= set(stored)
    assert 'normalize = "never"' in stored


def test_eval_matches_predict_on_original_images():
    run_command(f"{TRAIN} --steps 60 --set optimizer.lr=0.003 --method source --out run")
    detector, data = daod.load("run"), open_dataset("cityscapes:train", role="val")
    detections = []
    for record in data:
        [prediction] = detector.predict([to_tensor(read_image(record.path))])
        boxes, scores, labels = (tensor.numpy() for tensor in prediction.values())
        detections.append(Detections(boxes, scores, labels - 1))
    expected = score(data, detections, detector.classes)
    assert expected.ap50 > 1
    assert daod.evaluate("run", data, quiet=True).ap50 == pytest.approx(expected.ap50, abs=0.01)

    images = "data/cityscapes/leftImg8bit/train"
    run_command(f"predict run {images} --out predictions --threshold 0 --no-pictures")
    rescored = run_command(
        "eval --data cityscapes:train --detections predictions/annotations.json --json"
    )
    assert json.loads(rescored.stdout)["ap50"] == pytest.approx(expected.ap50, abs=0.01)


def test_eval_matches_coco_reference_values(shared_data):
    labels, results = (
        shared_data / "metrics" / "coco" / f"instances_val2014_{name}.json"
        for name in ("100", "fakebbox100_results")
    )
    arguments = ["eval", "--data", str(labels), "--detections", str(results), "--json"]
    scores = json.loads(run_command(arguments).stdout)
    assert (scores["ap"], scores["ap50"]) == pytest.approx((50.45806987, 69.69727247), abs=1e-7)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --src cityscapes", "--tgt"),
        ("train --src nowhere --method source", "nowhere"),
        ("train --src data/cityscapes/leftImg8bit/train --method source", "no labels"),
        (f"{TRAIN} --classes cars", "Did you mean 'car'"),
        (f"{TRAIN} --method dfa", "Choose from: source, daf, divmatch, dt"),
        (f"{TRAIN} --device cuda:99", "--device"),
        (f"{TRAIN} --device tpu", "--device"),
        (f"{TRAIN} --config absent.toml", "absent.toml"),
        (f"{TRAIN} --set seed", "KEY=VALUE"),
        (f"{TRAIN} --set quiet=true", "Unknown setting 'quiet'"),
        (f"{TRAIN} --val data/cityscapes/leftImg8bit/val", "no labels"),
        (f"{TRAIN} --out /dev/null/run", "--out"),
        (f"{TRAIN} --shifted data", "--method divmatch"),
        (f"{TRAIN} --set shift.setps=1", "Did you mean 'shift.steps'"),
        (f"{TRAIN} --method dt --set shift.augment=foo", "Unknown augment"),
        (f"{TRAIN} --set detector.roi.sampler.background_below=0.9", "object_from"),
        ("eval", "No run"),
        ("eval data", "not a run"),
    ],
)
def test_user_error_prints_one_message_and_writes_no_files(command_line, message, tmp_path):
    assert message in run_command(command_line, exit_code=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_demo_prints_both_scores_and_synthetic_data_warning():
    output = run_command("demo --steps 2").stdout
    assert all(word in output for word in ("unadapted (source)", "adapted   (daf)", "synthetic"))


def test_help_does_not_import_torch():
    code = "import sys, daod_cli; daod_cli.main(['--help'], standalone_mode=False); "
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)


def test_predict_skips_corrupt_image_and_does_not_overwrite(tmp_path, caplog):
    run_command(f"{TRAIN} --out run")
    for name in ("photos/a/x.png", "photos/b/x.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.effect_noise((300, 200), 50).save(name)
    (tmp_path / "photos" / "a" / "broken.jpg").write_text("not an image")
    assert (
        "No image"
        in run_command("predict run photos/a/broken.jpg --out predictions", exit_code=2).stderr
    )
    command_line = "predict run photos photos/a/x.png --out predictions --threshold 0"
    assert "in 2 images, 1 skipped" in run_command(command_line).stdout
    assert "broken.jpg" in caplog.text
    coco = json.loads((tmp_path / "predictions" / "annotations.json").read_text())
    assert [image["file_name"] for image in coco["images"]] == ["a/x.png", "b/x.png"]
    assert 200 < max(box["bbox"][0] + box["bbox"][2] for box in coco["annotations"]) <= 300
    with Image.open("predictions/pictures/b/x.png.jpg") as visualization:
        assert visualization.size == (300, 200)
    assert "already has annotations.json" in run_command(command_line, exit_code=2).stderr
