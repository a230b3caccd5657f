"""Writes tests/release/format1 with the release that introduced run format 1, commit aacfcf8.

Usage, with a built checkout of that commit first on PYTHONPATH:

    python tests/release/make_fixtures.py OUTPUT_DIRECTORY

The fixtures record what that release wrote, so never regenerate them with later code. They differ
from its files in three ways, of which `unpack_fixtures` in conftest.py reverts the first two:

- The working directory's path is replaced by `${ROOT}`.
- Each .safetensors file is compressed with xz.
- Weights are rounded to a short mantissa as they are saved, which makes them compressible.
"""

import contextlib
import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_tensor

import daod
from daod.detector import MODELS
from daod.detector.building import build_uninitialized_detector
from daod.engine.trainer import Trainer

CLASSES = ["block", "disc"]
WIDTH, HEIGHT = 96, 64
COMMON_SETTINGS = {
    "src": "data/source/data.yaml",
    "tgt": "data/target",
    "val": "data/val/labels.json",
    "model": "tiny-fpn",
    "preset": "fast",
    "device": "cpu",
    "size": 64,
    "optimizer": {"lr": 2e-3},
    "detector": {"roi": {"width": 32, "resolution": 3}},
}
TEACHER_SETTINGS = {
    "method": "teacher",
    "steps": 8,
    "checkpoint_every": 3,
    "optimizer": {"lr": 1e-3},
    "adapt": {"labeller_steps": 50, "baseline_steps": 25, "resize": True},
}
RUN_SETTINGS = {
    "teacher": TEACHER_SETTINGS,
    "teacher-interrupted": TEACHER_SETTINGS,
    "divmatch": {
        "method": "divmatch",
        "steps": 120,
        "adapt": {"width": 8},
        "shift": {
            "steps": 2,
            "size": 40,
            "crop": 32,
            "optimizer": {"lr": 0.02},
            "network": {"width": 4, "blocks": 1, "discriminator_width": 4, "pool": 3},
        },
    },
    "daf-interrupted": {
        "method": "daf",
        "steps": 5,
        "checkpoint_every": 3,
        "adapt": {"image_width": 8, "instance_width": 8},
        "detector": COMMON_SETTINGS["detector"] | {"rpn": {"train_proposals": 16}},
    },
}
INTERRUPTED_STEP = 3
DETECTION_COUNT = 5  # per image: lower scores nearly tie, so their order depends on rounding


def draw_image(path, generator, *, haze):
    """Save an image of a red block and a blue disc. Returns their (x, y, width, height) boxes."""
    image = Image.new("RGB", (WIDTH, HEIGHT), tuple(generator.integers(40, 110, 3).tolist()))
    draw, boxes = ImageDraw.Draw(image), []
    shapes = (draw.rectangle, (230, 60, 40)), (draw.ellipse, (50, 120, 240))
    for (draw_shape, color), half in zip(shapes, generator.permutation(2).tolist(), strict=True):
        width, height = generator.integers(20, 34, 2).tolist()
        x = half * WIDTH // 2 + int(generator.integers(WIDTH // 2 - width))
        y = int(generator.integers(HEIGHT - height))
        draw_shape((x, y, x + width - 1, y + height - 1), color)
        boxes.append((x, y, width, height))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.blend(image, Image.new("RGB", image.size, "white"), haze).save(path)
    return boxes


def write_datasets(directory):
    """Write a YOLO source, an unlabelled target, and a COCO validation set of the target."""
    generator = np.random.default_rng(0)
    (directory / "source/labels/train").mkdir(parents=True)
    (directory / "source/data.yaml").write_text(f"train: images/train\nnames: {CLASSES}\n")
    for index in range(6):
        boxes = draw_image(directory / f"source/images/train/{index}.png", generator, haze=0.0)
        rows = [
            f"{label} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} "
            f"{w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
            for label, (x, y, w, h) in enumerate(boxes)
        ]
        (directory / f"source/labels/train/{index}.txt").write_text("".join(rows))
    for index in range(4):
        draw_image(directory / f"target/{index}.png", generator, haze=0.15)
    images, annotations = [], []
    for index in range(3):
        boxes = draw_image(directory / f"val/{index}.png", generator, haze=0.15)
        images.append({"id": index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT})
        annotations += [
            {"id": 2 * index + label, "image_id": index, "category_id": label, "bbox": box}
            for label, box in enumerate(boxes, 1)
        ]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    labels = {"images": images, "categories": categories, "annotations": annotations}
    write_json(directory / "val/labels.json", labels)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def round_mantissa(name, tensor):
    """Keep 3 mantissa bits of a weight matrix or filter, and none of its optimizer moments."""
    if not name.split(".exp_avg")[0].endswith("weight"):
        return tensor
    dropped_bits = 23 if ".exp_avg" in name else 20
    bits = tensor.view(torch.int32) + (1 << dropped_bits - 1)
    return (bits >> dropped_bits << dropped_bits).view(torch.float32)


def save_rounded(tensors, path, metadata, save_file=safetensors.torch.save_file):
    save_file({name: round_mantissa(name, x) for name, x in tensors.items()}, path, metadata)


def train_run(name, settings):
    """Train runs/`name`. If the name says so, stop it after its first checkpoint."""
    run_step = Trainer.step

    def run_step_or_interrupt(trainer, step, batch):
        is_last_stage = getattr(trainer.config, "method", None) == settings["method"]
        if name.endswith("interrupted") and is_last_stage and step == INTERRUPTED_STEP:
            raise KeyboardInterrupt
        return run_step(trainer, step, batch)

    with (
        mock.patch.object(Trainer, "step", run_step_or_interrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        daod.train(out=f"runs/{name}", report=False, **settings)


def get_detections(run):
    """The best boxes, scores and labels that `run` predicts for each validation image."""
    images = [to_tensor(Image.open(path)) for path in sorted(Path("data/val").glob("*.png"))]
    return [
        {name: column[:DETECTION_COUNT].tolist() for name, column in detections.items()}
        for detections in daod.load(run).predict(images)
    ]


def get_resumed_metrics(name, settings):
    """Resume a copy of runs/`name`. Returns the metrics of its first step after the checkpoint."""
    with tempfile.TemporaryDirectory() as directory:
        run = shutil.copytree(f"runs/{name}", Path(directory, name))
        daod.train(out=run, resume=True, report=False, quiet=True, **settings)
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return next(line for line in lines if line["step"] > INTERRUPTED_STEP)


def write_state_dict_keys(directory):
    directory.mkdir()
    for model, config in MODELS.items():
        state = build_uninitialized_detector(config, CLASSES).state_dict()
        lines = [f"{key} {list(tensor.shape)}\n" for key, tensor in sorted(state.items())]
        (directory / f"{model}.txt").write_text("".join(lines))


def pack_fixtures(root, output_directory):
    """Copy `root` without its path, with tensors compressed and repeated stages as symlinks."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "lc": 2, "lp": 2}]
    for path in root.rglob("[!.]*"):
        if path.is_dir() or path.name == "sheet.jpg":  # large, and rewritten by every run
            continue
        content, destination = path.read_bytes(), output_directory / path.relative_to(root)
        if path.suffix in (".toml", ".json"):
            content = content.replace(bytes(root), b"${ROOT}")
        assert bytes(root) not in content, path
        if path.suffix == ".safetensors":
            content = lzma.compress(content, filters=filters)
            destination = destination.with_suffix(".safetensors.xz")
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(content)
    for stage in ("labeller", "baseline"):
        repeated = output_directory / "runs/teacher-interrupted" / stage / "model.safetensors.xz"
        original = Path("../../teacher", stage, repeated.name)
        assert repeated.read_bytes() == (repeated.parent / original).read_bytes()
        repeated.unlink()
        repeated.symlink_to(original)


def main(output_directory):
    assert daod.__version__ == "0.1.0"
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        mock.patch.object(safetensors.torch, "save_file", save_rounded),
    ):
        root = Path.cwd()
        write_datasets(root / "data")
        settings = {name: COMMON_SETTINGS | overrides for name, overrides in RUN_SETTINGS.items()}
        for name in settings:
            train_run(name, settings[name])
        expected = {
            "detections": {
                name: get_detections(f"runs/{name}") for name in ("teacher", "divmatch")
            },
            "resumed_daf_metrics": get_resumed_metrics(
                "daf-interrupted", settings["daf-interrupted"]
            ),
        }
        write_json(root / "settings.json", settings)
        write_json(root / "expected.json", expected)
        write_state_dict_keys(root / "state_dict_keys")
        pack_fixtures(root, output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
