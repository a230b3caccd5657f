"""`daod calibrate` and `daod select`, on a tiny run."""

import json
import shutil
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from daod_cli import main
from PIL import Image

import daod
from daod.data import open_dataset
from daod.detector.serialization import save_detector
from daod.inference.predictor import predict_dataset
from tests import support
from tests.detector.transformers_support import save_random_model


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = support.write_test_scenes(tmp_path_factory.mktemp("labelling"))
    support.train_tiny_run(root, root / "run", steps=1)
    return root


@pytest.fixture
def run(data_root, tmp_path):
    return shutil.copytree(data_root / "run", tmp_path / "run")


@pytest.fixture
def pool(tmp_path):
    """Four images: two with one name, a TIFF, and one whose name needs quoting."""
    rng = np.random.default_rng(0)
    for name in ("a/x.jpg", "b/x.jpg", "50% & <y>.png", "deep.tif"):
        path = tmp_path / "pool" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(8, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((96, 64)).save(path)
    return tmp_path / "pool"


def invoke_json(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_calibration_is_stored_without_changing_model_or_scores(run):
    model_bytes, scores = (run / "model.safetensors").read_bytes(), daod.evaluate(run, quiet=True)
    output = invoke_json("calibrate", run, "--data", "foggy", "--min-precision", "0.9")
    assert output["thresholds"]
    assert daod.load(run).calibrated_thresholds == output["thresholds"]
    assert {result["status"] for result in output["classes"].values()} == {"too_few_images"}
    assert any("too few images (4)" in note for note in output["notes"])
    assert (run / "model.safetensors").read_bytes() == model_bytes
    assert daod.evaluate(run, quiet=True) == scores
    table = CliRunner().invoke(main, ["calibrate", str(run), "--data", "foggy"]).stdout
    assert "too few images" in table


def test_thresholds_do_not_apply_to_other_weights(run, caplog):
    thresholds = daod.calibrate(run, "foggy", quiet=True).thresholds
    detector = daod.load(run)
    assert detector.get_class_thresholds(None, 0.1) == [thresholds[n] for n in detector.classes]
    assert set(detector.get_class_thresholds(0.0, 0.1)) == {0}
    assert daod.load(run).train().calibrated_thresholds == {}
    detector.load_state_dict(detector.state_dict())
    assert detector.calibrated_thresholds == {}

    with torch.no_grad():
        next(detector.parameters()).add_(1e-3)
    save_detector(detector, run / "model.safetensors")
    assert daod.load(run).calibrated_thresholds == {}
    assert "has changed since the calibration" in caplog.text


@pytest.mark.parametrize("content", ["{", '{"model_sha256": "", "thresholds": {"car": 7}}'])
def test_corrupt_thresholds_file_is_ignored(run, content, caplog):
    (run / "model.thresholds.json").write_text(content)
    assert daod.load(run).calibrated_thresholds == {}
    assert "cannot be read" in caplog.text


def test_training_labels_certify_nothing(run):
    calibration = daod.calibrate(run, "cityscapes:train", min_precision=0.01, quiet=True)
    assert {result.status for result in calibration.classes.values()} == {"not_held_out"}


def test_invalid_calibration_stores_nothing(run, pool):
    with pytest.raises(daod.UserError, match="--min-precision is 90"):
        daod.calibrate(run, "foggy", min_precision=90)
    with pytest.raises(daod.UserError, match="has no labels"):
        daod.calibrate(run, pool)
    assert not (run / "model.thresholds.json").exists()


def export_from_label_studio(out):
    """Accept each prediction as the annotation, as Label Studio's JSON export has it."""
    tasks = json.loads((out / "label-studio/tasks.json").read_text())
    config = ElementTree.parse(out / "label-studio/config.xml")
    control = config.find("RectangleLabels")
    for task in tasks:
        [prediction] = task["predictions"]
        task["annotations"] = [{"result": prediction["result"], "was_cancelled": False}]
        for result in prediction["result"]:
            assert (result["from_name"], result["to_name"]) == tuple(control.attrib.values())
            assert result["value"]["rectanglelabels"][0] in [x.get("value") for x in control]
    (out / "export.json").write_text(json.dumps(tasks))
    return out / "export.json"


def export_from_cvat(out):
    with zipfile.ZipFile(out / "cvat/annotations.zip") as archive:
        return archive.extract("annotations.xml", out)


@pytest.mark.parametrize("export_labels", [export_from_label_studio, export_from_cvat])
def test_pre_annotations_read_back_as_detections(run, pool, tmp_path, export_labels):
    out = tmp_path / "round"
    output = invoke_json("select", run, pool, "--count", 9, "--out", out, "--score-threshold", 0)
    assert sorted(output["images"]) == sorted(map(str, pool.rglob("*.*")))
    assert "only 4" in output["notes"][0]
    assert not open_dataset(out, role="train").labelled

    for data in (export_labels(out), out):
        labels = open_dataset(data, role="train")
        assert sorted(labels.paths) == sorted(str(out / name) for name in output["copies"])
        assert len(labels.boxes) > 0
    detector = daod.load(run)
    for record, expected in zip(labels, predict_dataset(detector, labels), strict=True):
        distances = np.abs(record.boxes[:, None] - expected.boxes).max(axis=2)
        names = np.array(labels.classes)[record.labels]
        is_same_class = names[:, None] == np.array(detector.classes)[expected.labels]
        assert ((distances < 0.01) & is_same_class).any(axis=1).all()


def test_transformers_detector_is_calibrated_reported_and_selects(data_root, pool, tmp_path):
    save_random_model("yolos", tmp_path / "model")
    settings = {"model": f"hf:{tmp_path / 'model'}", "method": "source", "steps": 1}
    run = support.train_tiny_run(data_root, tmp_path / "run", **settings)
    assert "car" in daod.calibrate(run, "foggy", quiet=True).thresholds
    assert "its calibrated score thresholds" in daod.report(run, quiet=True).read_text("utf-8")
    assert len(daod.select(run, pool, count=2, out=tmp_path / "out", quiet=True).images) == 2


def test_second_round_excludes_first(run, pool, tmp_path):
    first = daod.select(run, pool, count=2, out=tmp_path / "1", quiet=True)
    second = daod.select(run, pool, out=tmp_path / "2", exclude=tmp_path / "1/images", quiet=True)
    assert sorted(first.images + second.images) == sorted(map(str, pool.rglob("*.*")))


def test_select_never_overwrites_or_changes_data(run, pool, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/export.json").write_text("corrected")
    with pytest.raises(daod.UserError, match="not an empty directory"):
        daod.select(run, pool, out=tmp_path / "out")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["corrected"]
    with pytest.raises(daod.UserError, match="is inside"):
        daod.select(run, pool, out=pool / "round")
    assert not (pool / "round").exists()
