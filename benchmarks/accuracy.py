"""Print the accuracy tables of docs/benchmarks.md: `--preset fast` on pairs of domains.

    python benchmarks/accuracy.py DATA_DIRECTORY [--pairs cells fog] [--rows source daf ...]

Runs are stored under --out. A finished one is reused, and an interrupted one resumes.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from scale_shifts import write_scaled_dataset
from synthetic_shifts import SHIFTS, write_domain_pair

import daod
from daod.data import open_dataset
from daod.inference.predictor import predict_dataset
from daod.methods.self_training import SelfTraining
from daod.pipelines.teacher_names import PRETRAINED_TEACHER

VEHICLE_OPTIONS = [f"--map={name}=vehicle" for name in ("car", "truck", "bus", "ambulance")]
VEHICLE_OPTIONS += ["--classes=vehicle"]
REAL_PAIRS = {  # source, target, options
    "cells": ("cells/pbc", "cells/bccd", []),
    "fog": ("vehicles/openimages", "vehicles/dawn-fog", VEHICLE_OPTIONS),
    "clipart": ("art/voc3k", "art/clipart1k", []),
    "cells-reversed": ("cells/bccd", "cells/pbc", []),
    "fog-reversed": ("vehicles/dawn-fog", "vehicles/openimages", VEHICLE_OPTIONS),
}
SCALES = {"cells-x0.5": 0.5, "cells-x1.3": 1.3, "cells-x2": 2}  # of the target's objects
ALDI_OPTIONS = [
    f"--set=adapt.{key}={json.dumps(value)}"
    for key, value in SelfTraining.presets["paper"]["adapt"].items()
]
DOMAIN_OPTIONS = ["--src={src}", "--tgt={tgt}"]
DEFAULT_ROWS = {
    "source": ["--method=source", "--src={src}"],
    "strong": ["--method=source", "--augment=strong", "--src={src}"],
    "daf": ["--method=daf", *DOMAIN_OPTIONS],
    "divmatch": ["--method=divmatch", *DOMAIN_OPTIONS],
    "aldi": [*DOMAIN_OPTIONS, "--steps=1350", "--set=ema_grows=false", *ALDI_OPTIONS],
    "default": DOMAIN_OPTIONS,
    "oracle": ["--method=source", "--augment=strong", "--src={tgt}"],
}
ROWS = DEFAULT_ROWS | {
    "dinov2": [*DOMAIN_OPTIONS, "--teacher=dinov2"],
    "r18-fpn": [*DOMAIN_OPTIONS, "--model=r18-fpn"],
    "strong-long": [*DEFAULT_ROWS["strong"], "--steps=8000"],  # as long as the default may take
    "zero-shot": [],
    "torch-layers": DEFAULT_ROWS["source"],
}
# The COCO names that differ from a pair's, and the input size of the zero-shot row.
COCO_NAMES = {"airplane": "aeroplane", "dining table": "diningtable", "motorcycle": "motorbike"}
COCO_NAMES |= {"potted plant": "pottedplant", "couch": "sofa", "tv": "tvmonitor"}
ZERO_SHOT_OPTIONS = {
    "fog": ["--size=800", *VEHICLE_OPTIONS],
    "clipart": ["--size=448", *(f"--map={old}={new}" for old, new in COCO_NAMES.items())],
}

LATENCY_IMAGE_COUNT = 8


def get_child_cpu_minutes():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / 60


def run_daod(*arguments, torch_layers=False):
    """Run a `daod` command in a subprocess, and return its standard output."""
    script = Path(__file__).with_name("run_with_torch_layers.py")
    program = [script] if torch_layers else ["-m", "daod_cli"]
    command = [sys.executable, *program, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prepare_pair(pair, data_directory, output_directory):
    """Return the source, the target and the `daod train` options. Writes a synthetic pair."""
    original = data_directory / "cells/bccd"
    if pair in SHIFTS:
        return *write_domain_pair(original, pair, output_directory), []
    if pair in SCALES:
        target = write_scaled_dataset(original, SCALES[pair], output_directory / pair)
        return data_directory / "cells/pbc", target, []
    source, target, options = REAL_PAIRS[pair]
    return data_directory / source, data_directory / target, options


def measure_latency(model, target):
    """Return the mean milliseconds from file to detections, on a few validation images."""
    detector = daod.load(model, "auto")
    images = open_dataset(target, role="val").sample_evenly(LATENCY_IMAGE_COUNT)
    predict_dataset(detector, images[:1], quiet=True)
    start = time.perf_counter()
    predict_dataset(detector, images, quiet=True)
    return 1000 * (time.perf_counter() - start) / len(images)


def measure_run(pair, row, seed, args):
    """Return a run's metrics on the target's validation split, and its training times."""
    run_directory = args.out / args.precision / f"{pair}-{row}-{seed}"
    result_file = run_directory / "measured.json"
    source, target, pair_options = prepare_pair(pair, args.data, args.out / "data")
    if result_file.exists():
        result = json.loads(result_file.read_text())
    else:
        options = ["--preset=fast", f"--precision={args.precision}", f"--seed={seed}"]
        options += ["--no-report", "--resume", f"--out={run_directory}", *pair_options]
        options += [option.format(src=source, tgt=target) for option in ROWS[row]]
        model = [run_directory]
        cpu_start, wall_start = get_child_cpu_minutes(), time.monotonic()
        if row == "zero-shot":
            model = [PRETRAINED_TEACHER, *ZERO_SHOT_OPTIONS[pair]]
            run_directory.mkdir(parents=True, exist_ok=True)
        else:
            run_daod("train", *options, torch_layers=row == "torch-layers")
        result = {
            "minutes": get_child_cpu_minutes() - cpu_start,
            "wall_minutes": (time.monotonic() - wall_start) / 60,
        }
        result |= json.loads(run_daod("eval", *model, f"--data={target}", "--json"))
        result["latency_ms"] = measure_latency(model[0], target)
        result_file.write_text(json.dumps(result))
    return result


def format_mean(values):
    return f"{statistics.fmean(values):.1f}"


def summarize_seeds(results):
    """Return the table cells for the results of one row, one result per seed."""
    ap50s = [result["ap50"] for result in results]
    deviation = f" ± {statistics.stdev(ap50s):.1f}" if len(ap50s) > 1 else ""
    class_means = [
        f"{name} {format_mean(result['per_class'][name] for result in results)}"
        for name in results[0]["per_class"]
    ]
    return [
        ", ".join(f"{ap50:.1f}" for ap50 in ap50s),
        format_mean(ap50s) + deviation,
        format_mean(result["ap"] for result in results),
        ", ".join(class_means),
        format_mean(result["minutes"] for result in results),
        format_mean(result["wall_minutes"] for result in results),
        format_mean(result["latency_ms"] for result in results),
    ]


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    pairs = [*REAL_PAIRS, *SHIFTS, *SCALES]
    parser.add_argument("--pairs", nargs="+", choices=pairs, default=["cells", "fog"])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(DEFAULT_ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()

    results_by_row = {
        (pair, row): [measure_run(pair, row, seed, args) for seed in args.seeds]
        for pair in args.pairs
        for row in args.rows
    }
    print_table(
        ["pair", "row", "AP50 by seed", "mean", "AP", "by class", "CPU minutes", "minutes", "ms"],
        [[*names, *summarize_seeds(results)] for names, results in results_by_row.items()],
    )
    if peak_kilobytes := resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss:
        print(f"\nPeak resident memory of the new runs: {peak_kilobytes / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
