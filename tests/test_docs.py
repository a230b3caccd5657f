"""Runs the `daod` commands and Python examples of the README and docs/, and checks the references.

An input that an example names is generated if the page has not created it, and training is limited
to a few steps of the smallest model. A command behind a launcher, such as torchrun or srun, runs as
one process. A command that needs a real benchmark only has its options parsed.
"""

import functools
import importlib
import itertools
import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import click
import msgspec
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from daod_cli import main
from PIL import Image

import daod
from daod.data.discovery.benchmarks import BENCHMARKS
from daod.detector import MODELS
from daod.detector.config import FAMILY_KEY
from daod.detector.serialization import save_detector
from daod.methods import METHODS
from daod.pipelines.config import ConfigSchema, ShiftConfig
from daod.pipelines.run_directory import RunDirectory
from daod.utils.settings import merge_settings
from tests import support
from tests.exporters.support import build_random_detector, stub_onnx_tracing
from tests.inference.output.test_video import write_video

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLASSES = ["car", "person", "van", "bus", "truck", "rider"]
SPLITS = ("train", "val", "test")
RUN_OPTIONS = ("run", "runs", "init", "baseline")
DATA_OPTIONS = ("src", "tgt", "tgt_labelled", "val", "data", "target", "images")
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def extract_code_blocks(text):
    """Return the (language, code) of each fenced block in the Markdown `text`."""
    return [(language, textwrap.dedent(code)) for language, code in CODE_BLOCK.findall(text)]


def extract_commands(script):
    """Yield the arguments of each `daod` command, with variables substituted and paths relative."""
    script = re.sub(r"\$(\([^)]*\)|\{[^}]*\}|\w+)", "2", script.replace("\\\n", " "))
    for line in script.splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in itertools.groupby(lexer, key=lambda token: token[:1] in "&;|<>"):
            tokens = list(group)
            starts = [index for index, token in enumerate(tokens) if token in ("daod", "daod_cli")]
            if starts:
                yield [re.sub(r"(^|=)~?/", r"\1./", token) for token in tokens[starts[0] + 1 :]]


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise((96, 64), 60).convert("RGB").save(path)


def write_yolo_dataset(manifest_file):
    rows = [f"{label} {0.2 + label / 9:.2f} 0.5 0.3 0.5\n" for label in range(len(CLASSES))]
    for split in SPLITS:
        label_directory = manifest_file.parent / "labels" / split
        label_directory.mkdir(parents=True, exist_ok=True)
        for index in range(2):
            write_image(manifest_file.parent / "images" / split / f"{index}.jpg")
            (label_directory / f"{index}.txt").write_text("".join(rows))
    split_paths = {split: f"images/{split}" for split in SPLITS}
    manifest_file.write_text(json.dumps({**split_paths, "names": CLASSES}))


def write_coco_dataset(annotation_file, image_directory):
    write_image(image_directory / "0.jpg")
    annotation_file.parent.mkdir(parents=True, exist_ok=True)
    content = {
        "images": [{"id": 1, "file_name": "0.jpg", "width": 96, "height": 64}],
        "categories": [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [8, 8, 40, 30]}],
    }
    annotation_file.write_text(json.dumps(content))


def ensure_dataset(spec):
    """Create the dataset of a DATA string if needed. Return False for an unavailable benchmark."""
    name, *options = spec.split(",")
    path = Path(name.split(":")[0])
    if re.split("[:,]", spec)[0] in BENCHMARKS:
        return path.name in ("cityscapes", "foggy")
    if path.exists():
        return True
    if path.suffix in (".jpg", ".png"):
        write_image(path)
    elif path.suffix == ".mp4":
        write_video(path, 3)
    elif path.suffix == ".json":
        option_values = dict(option.split("=") for option in options)
        write_coco_dataset(path, Path(option_values.get("images", path.parent)))
    elif re.search("unlabelled|photos", name):
        for index in range(2):
            write_image(path / f"{index}.jpg")
    else:
        write_yolo_dataset(path if path.suffix else path / "data.yaml")
    return True


def ensure_run(path, *, for_torchvision):
    if Path(path).exists():
        return
    shutil.copytree("runs/daf-1", path)
    if for_torchvision:
        detector = build_random_detector("r50-fpn", roi={"width": 1024, "resolution": 2})
        save_detector(detector, RunDirectory(path).model_file)


def ensure_inputs(options):
    """Create the inputs that a command's `options` name. Return whether the command can run."""

    def get_values(*names):
        values = [options[name] for name in names if options.get(name)]
        return [item for value in values for item in np.atleast_1d(value).tolist()]

    for_torchvision = options.get("format") == "torchvision" or ".pt" in str(options.get("out"))
    teacher_runs = [name for name in get_values("teacher") if name.startswith("runs/")]
    for path in get_values(*RUN_OPTIONS) + teacher_runs:
        ensure_run(path, for_torchvision=for_torchvision)
    for path in get_values("detections"):
        if not Path(path).exists():
            detection = {"image_id": 1, "category_id": 1, "bbox": [8, 8, 40, 30], "score": 0.9}
            Path(path).write_text(json.dumps([detection]))
    is_available = [ensure_dataset(spec) for spec in get_values(*DATA_OPTIONS)]
    needs_benchmarks = options.get("names") and not options.get("src")  # `daod reproduce TABLE`
    return all(is_available) and not needs_benchmarks and not options.get("shifted")


def run_command(arguments, config_text):
    """Run a `daod` command. A `--config` file that does not exist is created with `config_text`."""
    if "--data-root" in arguments:
        shutil.copytree("data", arguments[arguments.index("--data-root") + 1], dirs_exist_ok=True)
    if "--config" in arguments:
        config_file = Path(arguments[arguments.index("--config") + 1])
        if not config_file.exists():
            config_file.parent.mkdir(parents=True, exist_ok=True)
            config_file.write_text(config_text)
    arguments = [re.sub(r"^cuda(:\d+)?$", "cpu", argument) for argument in arguments]
    name = arguments[0]
    if not name.startswith("-") and "--help" not in arguments:
        command = main.get_command(click.Context(main), name)
        assert command, f"Unknown command {name}"
        if not ensure_inputs(command.make_context(name, arguments[1:]).params):
            return
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"daod {shlex.join(arguments)}\n{result.output}"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with the inputs that the Python examples name."""
    directory = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        support.write_test_scenes(directory / "data")
        for spec in ("day/", "night/", "dusk/", "night_labelled/", "photo.jpg"):
            ensure_dataset(spec)
        support.train_tiny_run("data", "runs/daf-1", src="day/", tgt="night/", steps=1)
    return directory


@pytest.fixture
def _example_environment(input_directory, tmp_path, monkeypatch):
    """Change into a copy of `input_directory`, and limit all training to a few steps."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "page"))
    monkeypatch.delenv("DAOD_DATA", raising=False)
    shift_overrides = {"preset": "fast", "device": "cpu", "shift": support.TINY_SHIFT}
    train_overrides = {**support.TINY, **shift_overrides, "steps": 2, "weights": "random"}
    overrides_by_function = {
        "train": train_overrides,
        "reproduce": train_overrides,
        "shift": shift_overrides,
        "run_demo": {"steps": 1},
    }

    def drop_time_budget(settings):
        return {"time_budget": None} if "time_budget" in settings else {}

    def bind_overrides(function, overrides):
        return lambda *arguments, **settings: function(
            *arguments, **merge_settings(settings, overrides, drop_time_budget(settings))
        )

    for name, overrides in overrides_by_function.items():
        monkeypatch.setitem(vars(daod), name, bind_overrides(getattr(daod, name), overrides))
    stub_onnx_tracing(monkeypatch)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def predict_fixed_box(path):
    return np.array([[8.0, 8, 40, 30]]), np.array([0.9]), np.array([0])


@pytest.mark.usefixtures("_example_environment")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    code_blocks = extract_code_blocks(page.read_text(encoding="utf-8"))
    config_text = next((code for language, code in code_blocks if language == "toml"), "")
    namespace = {"my_detector": predict_fixed_box}
    for language, code in code_blocks:
        if language == "python":
            if "import onnxruntime" in code:
                pytest.importorskip("onnxruntime", reason="needs onnxruntime")
            exec(compile(code, f"<{page.name}>", "exec"), namespace)
        elif language in ("sh", "bash"):
            for arguments in extract_commands(code):
                run_command(arguments, config_text)


def test_extract_commands_skips_launchers_and_comments():
    script = """#SBATCH --job-name daod
    make test  # it's not daod's
    srun torchrun --nnodes "$SLURM_NNODES" -m daod_cli train --src 'my day/' \\
        --out /scratch/${USER}/run > log.txt
    cd runs && DAOD_DATA=sets daod eval --json | jq .ap50
    """
    assert list(extract_commands(script)) == [
        ["train", "--src", "my day/", "--out", "./scratch/2/run"],
        ["eval", "--json"],
    ]


@pytest.mark.usefixtures("_example_environment")
def test_run_command_rejects_unknown_option_when_only_parsing():
    with pytest.raises(click.NoSuchOption):
        run_command(["train", "--src", "sim10k", "--stpes", "9"], "")


def list_config_keys(config_type, prefix=""):
    """Return the dotted key of each leaf field of the struct `config_type`."""
    keys = set()
    for field in msgspec.structs.fields(config_type):
        key = prefix + field.encode_name
        is_table = isinstance(field.type, type) and issubclass(field.type, msgspec.Struct)
        keys |= list_config_keys(field.type, f"{key}.") if is_table else {key}
    return keys


def test_config_page_lists_exactly_the_config_keys():
    expected = list_config_keys(ConfigSchema) - {"adapt", "detector", "shift"}
    expected |= list_config_keys(ShiftConfig, "shift.") | {f"detector.{FAMILY_KEY}"}
    for method in METHODS.values():
        expected |= list_config_keys(method.Options, "adapt.")
    for detector_config in MODELS.values():
        expected |= list_config_keys(type(detector_config), "detector.")

    text = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\|([^|]*)\|", text.partition("\n## Keys\n")[2], re.MULTILINE)
    assert set(re.findall(r"`([^`]+)`", "".join(first_cells))) == expected


@pytest.mark.parametrize("module_name", ["daod", "daod.ops", "daod.data", "daod.evaluation"])
def test_api_reference_covers_public_names(module_name):
    text = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    documented_names = set(re.findall(r"`(?:daod\.)?(\w+)", text))
    assert set(importlib.import_module(module_name).__all__) <= documented_names


def list_anchors(page):
    """Return GitHub's anchor for each heading of `page`."""
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{target.name} has no #{anchor}"
