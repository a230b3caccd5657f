import base64
import html
import io
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from daod_cli import main
from fontTools.ttLib import TTFont

import daod
from daod.demo.run import run_demo
from daod.detector import FasterRCNN
from daod.detector.serialization import save_detector
from daod.pipelines.config import resolve_settings
from daod.reporting import write_report
from daod.reporting.runs import collect_models, read_runs
from tests import support

FOGGY = Path("data/cityscapes/leftImg8bit_foggy/val")
LABELLED_SECTIONS = [
    "scores",
    "classes",
    "thresholds",
    "curves",
    "errors",
    "sizes",
    "worst",
    "latency",
    "pictures",
    "features",
    "training",
    "runs",
]


@pytest.fixture(autouse=True)
def _use_project_copy(trained_project, tmp_path, monkeypatch):
    shutil.copytree(trained_project, tmp_path, dirs_exist_ok=True)
    for config in tmp_path.glob("*/config.toml"):
        replace_in_file(config, str(trained_project), str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAOD_DATA", raising=False)


def replace_in_file(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def read_page(path):
    """Return the page's section ids and its visible text."""
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
    return re.findall(r'<section id="([^"]+)"', body), text


def generate_page(*runs, **options):
    return read_page(daod.report(runs, quiet=True, **options))


def add_burn_in(chosen):
    shutil.copy("source/model.safetensors", "daf/burn-in.safetensors")
    candidates = [{"step": 1, "score": 40.0}, {"step": 3, "score": 50.0}]
    record = {"chosen": chosen, "burn_in": 1, "candidates": candidates}
    Path("daf/choice.json").write_text(json.dumps(record))


def test_report_matches_eval_and_is_written_to_adapted_run():
    report = write_report(["source", "daf", "./daf"])
    assert report.path == Path("daf/report.html")
    assert report.scores == {Path(run): daod.evaluate(run, quiet=True) for run in ("source", "daf")}
    scores = report.scores[Path("daf")]
    assert scores.to_dict() == json.loads(Path("daf/scores.json").read_text())
    sections, text = read_page(report.path)
    assert sections == LABELLED_SECTIONS
    assert f"daf scores {scores.ap50:.1f} AP50 against" in text
    assert scores.protocol in text
    assert "as recorded" not in text


def test_report_predicts_each_image_once_per_model(monkeypatch):
    batches, predict = [], FasterRCNN.predict_batch
    monkeypatch.setattr(
        FasterRCNN,
        "predict_batch",
        lambda *args, **options: batches.append(len(args[1])) or predict(*args, **options),
    )
    generate_page("source", "daf")
    assert sum(batches) == 2 * 4


def test_training_predicts_validation_images_once(monkeypatch):
    batches, predict = [], FasterRCNN.predict_batch
    monkeypatch.setattr(
        FasterRCNN,
        "predict_batch",
        lambda *args, **options: batches.append(len(args[1])) or predict(*args, **options),
    )
    run = support.train_tiny_run("data", "new", steps=1, val="foggy", report=True)
    assert sum(batches) == 4
    expected = daod.evaluate(run, quiet=True).to_dict()
    assert json.loads((run / "scores.json").read_text()) == expected


def test_report_runs_slow_model_once_per_image(monkeypatch):
    detector = daod.load("daf")
    detector.config = detector.config.with_size(32)  # would evaluate the baseline at two sizes
    save_detector(detector, Path("daf/model.safetensors"))
    batches, extract = [], FasterRCNN.extract_features
    monkeypatch.setattr(
        FasterRCNN, "extract_features", lambda *args: batches.append(len(args[1])) or extract(*args)
    )
    monkeypatch.setattr("daod.reporting.latency.SLOW_SECONDS", 0)
    sections, text = generate_page("source", "daf")
    assert sum(batches) == 2 * 4
    assert "features" not in sections
    assert "would run it again" in text


def test_report_uses_calibrated_thresholds_except_for_ap():
    expected = write_report(["daf"])
    assert any("At the default score threshold of 0.5" in line for line in expected.summary)
    thresholds = daod.calibrate("daf", "foggy", quiet=True).thresholds
    report = write_report(["daf"])
    assert report.scores == expected.scores
    text = read_page(report.path)[1]
    assert "At its calibrated score thresholds" in text
    assert f"car {thresholds['car']:.3f}" in text


def test_report_command_accepts_default_run_and_out_file_or_directory():
    shutil.copytree("daf", "runs/daf-1")
    for command_line, path in {
        "report": "runs/daf-1/report.html",
        "report source --out new/page.html": "new/page.html",
        "report daf --out pages --metric voc": "pages/report.html",
    }.items():
        result = CliRunner().invoke(main, command_line, catch_exceptions=False)
        assert result.stdout.splitlines()[-1] == f"Report: {path}"
    assert "no unadapted detector" in read_page(Path("runs/daf-1/report.html"))[1]
    assert "No adaptation was tried" in read_page(Path("new/page.html"))[1]
    assert "VOC all-point" in read_page(Path("pages/report.html"))[1]


def test_report_uses_burn_in_only_without_baseline():
    add_burn_in(chosen=3)
    report = write_report(["daf"])
    assert report.scores == {Path("daf"): daod.evaluate("daf", quiet=True)}
    _, text = read_page(report.path)
    assert "for burn-in" in text
    assert "kept the weights of step 3" in text
    assert "burn-in" not in generate_page("daf", "source")[1]


@pytest.mark.parametrize(
    ("settings", "expected_role"),
    [
        ({"method": "source"}, "source only"),
        ({"method": "daf"}, "adapted"),
        (
            {"method": "divmatch", "adapt": {"shifters": [], "match": 0, "folders": ["a"]}},
            "adapted",
        ),
    ],
)
def test_collect_models_assigns_role_by_training_domains(settings, expected_role):
    [run] = read_runs(["source"], [])
    config = resolve_settings({"src": "a", "tgt": "b", **settings}, gpu=False)
    [model] = collect_models([replace(run, config=config)], [])
    assert model.role == expected_role


def test_report_headline_states_fallback_to_burn_in():
    add_burn_in(chosen=1)
    assert "Self-training was not kept" in generate_page("daf")[1]


def test_report_prefers_internal_baseline_to_burn_in():
    add_burn_in(chosen=3)
    shutil.copytree("source", "daf/baseline")
    text = generate_page("daf")[1]
    assert f"against {daod.evaluate('source', quiet=True).ap50:.1f} for baseline" in text
    assert "burn-in" not in text
    assert "for source" in generate_page("daf", "source")[1]
    add_burn_in(chosen=0)
    assert "Self-training was not kept" in generate_page("daf")[1]
    text = generate_page("daf", "source")[1]
    assert "daf kept its baseline" in text
    assert "for source, a change of" in text


@pytest.mark.parametrize("file", ["run.json", "config.toml", "model.safetensors"])
def test_report_skips_corrupt_baseline(file):
    shutil.copytree("source", "daf/baseline")
    Path("daf/baseline", file).write_text("{")
    assert "An earlier stage of daf is skipped" in generate_page("daf")[1]


def test_report_without_labels_states_limits_of_self_consistency():
    sections, text = generate_page("source", "daf", data=FOGGY)
    assert sections == ["scores", "counts", "latency", "pictures", "features", "training", "runs"]
    assert "whether adaptation worked cannot be proved" in text
    assert "It cannot prove that the detections are correct or complete" in text
    assert text.count("as recorded at the end of training") == 2


def test_report_without_data_shows_recorded_scores_and_fix():
    Path("data").rename("moved")
    report = write_report(["source", "daf"])
    sections, text = read_page(report.path)
    assert sections == ["warnings", "scores", "classes", "training", "runs"]
    assert "Pass it with --data" in text
    assert "daf scores" in text
    assert report.scores == {}

    sections, text = generate_page("source", "daf", data="moved/cityscapes")
    assert "pictures" in sections
    assert "Pass them with --src" in text
    assert generate_page("source", "daf", data_root="moved")[0] == LABELLED_SECTIONS

    Path("daf/scores.json").unlink()
    assert "no images or scores to evaluate" in generate_page("daf")[1]


def move_project(monkeypatch, new_name="new location"):
    """Move the runs and the data, and change to a directory that contains neither."""
    project = Path.cwd()
    destination = project.with_name(f"{project.name} {new_name}")
    monkeypatch.chdir(project.parent)
    return project.rename(destination)


@pytest.mark.parametrize("is_benchmark", [True, False])
def test_report_finds_data_moved_with_run(monkeypatch, is_benchmark):
    run = "daf"
    if not is_benchmark:
        datasets = {"src": "data/cityscapes:train", "tgt": FOGGY, "val": "data/cityscapes:val"}
        run = "runs/paths"
        support.train_tiny_run(None, run, steps=1, **datasets)
    expected = write_report([run]).scores[Path(run)]
    moved_run = move_project(monkeypatch) / run
    report = write_report([moved_run])
    assert report.path == moved_run / "report.html"
    assert read_page(report.path)[0] == LABELLED_SECTIONS
    assert report.scores[moved_run].per_class == expected.per_class
    assert report.scores[moved_run].notes == expected.notes


def test_report_ignores_other_data_at_same_relative_path(monkeypatch):
    moved = move_project(monkeypatch)
    for file in moved.glob("data/cityscapes/leftImg8bit*/train/*/*.png"):
        file.write_bytes(file.read_bytes() + b"other")
    assert "pictures" not in generate_page(moved / "daf")[0]


@pytest.mark.parametrize(
    "missing", ["data", "data/cityscapes/leftImg8bit/train", FOGGY, "one image"]
)
def test_partial_report_does_not_replace_existing_page(missing):
    page = daod.report("daf", quiet=True)
    expected = page.read_bytes()
    if missing == "one image":
        next(FOGGY.rglob("*0.02.png")).write_bytes(b"")
    else:
        Path(missing).rename("elsewhere")
    report = write_report(["daf"])
    assert page.read_bytes() == expected
    assert report.path == Path("daf/report-partial.html")
    assert "warnings" in read_page(report.path)[0]
    assert any("report.html is kept" in line for line in report.summary)


def test_report_on_other_data_replaces_existing_page():
    assert daod.report("daf", quiet=True) == daod.report("daf", FOGGY, quiet=True)


def test_report_has_no_absolute_paths(monkeypatch, tmp_path):
    project = move_project(monkeypatch, "secret user name")
    datasets = {"src": "data/cityscapes:train", "tgt": FOGGY, "val": "data/cityscapes:val"}
    datasets = {key: str(project / spec) for key, spec in datasets.items()}
    runs = [
        support.train_tiny_run(None, project / "a/daf", steps=1, init=project / "daf", **datasets)
    ]
    runs.append(project / "daf")
    (project / "daf/scores.json").write_text("{")
    next(project.glob(f"{FOGGY}/*/*.png")).write_bytes(b"")
    pages = [daod.report(runs, data, quiet=True).read_text() for data in (None, datasets["tgt"])]
    shutil.rmtree(project / "data")
    pages.append(daod.report(runs, quiet=True).read_text())
    for page in pages:
        assert "cityscapes:train" in page
        for private in ("secret", "user name", str(tmp_path.parent)[1:]):
            assert private not in page


def test_report_compares_with_initial_model():
    support.train_tiny_run("data", "continued", init="daf", steps=1)
    shutil.copytree("source", "continued/baseline")
    text = generate_page("continued")[1]
    assert f"against {daod.evaluate('daf', quiet=True).ap50:.1f} for initial model" in text
    assert "for baseline" in text
    record = {"chosen": -1, "burn_in": 0, "candidates": [{"step": -1, "score": 70}]}
    Path("continued/choice.json").write_text(json.dumps(record))
    text = generate_page("continued")[1]
    assert "Self-training was not kept" in text
    assert "kept its initial model (circled)" in text


def test_report_lists_run_once_if_it_is_initial_model():
    support.train_tiny_run("data", "continued", init="source", steps=1)
    text = generate_page("source", "continued")[1]
    assert text.count("AP50 against") == 1
    assert "initial model" not in text


def test_report_shows_gain_from_resolution():
    settings = {"method": "source", "steps": 40, "optimizer": {"lr": 0.003}, "tgt": "cityscapes"}
    support.train_tiny_run("data", "trained", **settings)
    detector = daod.load("trained")
    detector.config = detector.config.with_size(32)
    save_detector(detector, Path("daf/model.safetensors"))  # the same weights at another size
    data = "cityscapes:train"
    before, after = (daod.evaluate(run, data, quiet=True).ap50 for run in ("trained", "daf"))
    assert abs(after - before) > 0.5
    report = write_report(["trained", "daf"], data)
    assert report.scores[Path("trained")] == daod.evaluate("trained", data, quiet=True)
    text = read_page(report.path)[1]
    assert "6 of 6 are training images" in text
    assert "prediction size 64 32" in text
    assert f"resolution alone accounts for {after - before:+.1f} and training for +0.0" in text


def test_report_embeds_glyphs_of_non_ascii_class_names():
    assert "@font-face" not in daod.report("daf", quiet=True).read_text()
    detector = daod.load("daf")
    detector.classes = ("грузовик", "赤血球", *detector.classes[2:])
    save_detector(detector, Path("daf/model.safetensors"))
    fonts = re.findall(r"font/woff;base64,([^)]+)", daod.report("daf", quiet=True).read_text())
    character_maps = [TTFont(io.BytesIO(base64.b64decode(font))).getBestCmap() for font in fonts]
    assert set().union(*character_maps) >= set(map(ord, "грузовик赤血球"))


def test_report_shows_training_images_without_validation_split():
    shutil.rmtree(FOGGY)
    sections, text = generate_page("daf")
    assert {"counts", "pictures"} <= set(sections)
    assert "training images are shown without labels" in text


def test_report_skips_and_names_unreadable_images():
    empty, corrupt, *_ = sorted(FOGGY.rglob("*0.02.png"))
    empty.write_bytes(b"")
    content = corrupt.read_bytes()
    corrupt.write_bytes(content[:60] + bytes(len(content) - 80) + content[-20:])
    _, text = generate_page("source", "daf")
    assert all(part in text for part in (empty.name, corrupt.name, ", 2 images"))


def test_report_uses_source_if_run_has_no_target():
    support.train_tiny_run("data", "alone", method="source", tgt=None, steps=1)
    sections, text = generate_page("alone")
    assert "alone has no target" in text
    assert "features" not in sections


def test_report_accepts_non_utf8_file_name():
    name = os.fsdecode(b"caf\xe9.png")
    shutil.copy(next(FOGGY.rglob("*.png")), name)
    assert "caf\\udce9.png" in generate_page("daf", data=name)[1]


def test_report_omits_scores_without_shared_classes():
    replace_in_file("daf/config.toml", "[map]", '[map]\ncar = "x"\nbus = "x"\nperson = "x"')
    sections, text = generate_page("source", "daf")
    assert "pictures" in sections
    assert "the labels cannot be used" in text


def test_report_skips_corrupt_records():
    Path("daf/scores.json").write_text("{")
    Path("daf/choice.json").write_text('{"chosen": 1, "candidates": []}')
    lines = [{"step": step, "early" if step < 9 else "late": 1 / step} for step in range(1, 999)]
    lines += [{"step": 999, "label_free": 50, "late": None}, {"step": None}, {}, []]
    Path("daf/metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 10')
    _, text = generate_page("daf")
    assert text.count("is corrupt") == 2
    assert all(word in text for word in ("early", "late", "Pseudo-label agreement"))
    assert "label_free" not in text


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("report", "No run"),
        ("report data", "not a run"),
        ("report daf source", "has not finished"),
        ("report daf --data nowhere", "nowhere"),
        ("report daf --src nowhere", "nowhere"),
        ("report daf --out /dev/null/page.html", "Choose another --out"),
    ],
)
def test_report_command_exits_with_one_error_message(command_line, message):
    Path("source/model.safetensors").unlink()
    result = CliRunner().invoke(main, command_line, catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.stderr


def test_demo_writes_comparison_report(capsys):
    scores = run_demo("demo", steps=2, device="cpu")
    assert "Report: demo/report.html" in capsys.readouterr().out
    expected = f"{scores['adapted']:.1f} AP50 against {scores['unadapted']:.1f} for unadapted"
    assert expected in read_page(Path("demo/report.html"))[1]
