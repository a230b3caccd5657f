"""Compare selected with random labels, and source-free adaptation with adaptation with the source.

    python benchmarks/labelling_rounds.py DATA_DIRECTORY [--pairs fog] [--rows ...] [-- OPTION...]

The target's training labels stand in for a person's. Each OPTION is passed to every `daod train`.
Runs are stored under --out. A finished one is reused, and an interrupted one resumes.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import daod_cli
import numpy as np
from accuracy import REAL_PAIRS, print_table

import daod
from daod.data import ANY_CLASS, Kind, open_dataset
from daod.utils.file_io import write_text

# The row that each row's gain is measured from.
REFERENCE_ROWS = {
    "source": None,
    "source-free": "source",
    "adapted": "source",
    "random": "adapted",
    "selected": "adapted",
}


def write_coco_subset(dataset, output_directory):
    """Copy the images of `dataset`, and write their labels last, as labels.json."""
    output_directory.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index, record in enumerate(dataset):
        name = f"{index}{record.path.suffix}"
        shutil.copyfile(record.path, output_directory / name)
        size = {"width": record.width, "height": record.height}
        images.append({"id": index, "file_name": name, **size})
        rows = zip(record.boxes.tolist(), record.labels.tolist(), record.kinds, strict=True)
        annotations += [
            {
                "image_id": index,
                "category_id": label + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "iscrowd": int(kind != Kind.OBJECT),
            }
            for (x1, y1, x2, y2), label, kind in rows
            if label != ANY_CLASS
        ]
    content = {
        "images": images,
        "annotations": [{"id": number, **row} for number, row in enumerate(annotations, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(dataset.classes, 1)],
    }
    write_text(output_directory / "labels.json", json.dumps(content))


def prepare_labels(pair, row, seed, args):
    """Return a dataset of `args.count` labelled training images of the target."""
    directory = args.out / "labels" / f"{pair}-{row}-{seed}"
    if (directory / "labels.json").exists():
        return directory
    target = args.data / REAL_PAIRS[pair][1]
    dataset = open_dataset(target, role="train")
    if row == "random":
        indices = np.random.default_rng(seed).permutation(len(dataset))[: args.count]
    else:
        run = train_run(pair, "adapted", seed, args)
        with tempfile.TemporaryDirectory() as output_directory:
            selection = daod.select(run, target, count=args.count, out=output_directory)
        indices = map(list(dataset.paths).index, selection.images)
    write_coco_subset(dataset.select(indices), directory)
    return directory


def train_run(pair, row, seed, args):
    """Train or resume a row's run, after those that it depends on, and return its directory."""
    directory = args.out / f"{pair}-{row}-{seed}"
    if (directory / "model.safetensors").exists():
        return directory
    source, target, pair_options = REAL_PAIRS[pair]
    options = [f"--tgt={args.data / target}", f"--out={directory}", f"--seed={seed}"]
    if row == "source-free":
        options.append(f"--init={train_run(pair, 'source', seed, args)}")
    else:
        options.append(f"--src={args.data / source}")
    if row == "source":
        options.append("--method=source")
    if row in ("random", "selected"):
        options.append(f"--tgt-labelled={prepare_labels(pair, row, seed, args)}")
    options += ["--preset=fast", "--no-report", "--resume", *pair_options, *args.train_options]
    daod_cli.main(["train", *options], standalone_mode=False)
    return directory


def measure_ap50(pair, row, seed, args):
    """Return a run's AP50 on the target's validation split."""
    run = train_run(pair, row, seed, args)
    result_file = run / "measured.json"
    if not result_file.exists():
        scores = daod.evaluate(run, args.data / REAL_PAIRS[pair][1])
        write_text(result_file, json.dumps({"ap50": scores.ap50}))
    return json.loads(result_file.read_text())["ap50"]


def format_row(pair, row, results):
    """Return a table row, with each seed's gain if the reference row was measured too."""
    scores, reference = results[pair, row], REFERENCE_ROWS[row]
    cells = [pair, row, ", ".join(f"{x:.1f}" for x in scores), f"{statistics.fmean(scores):.1f}"]
    if (pair, reference) not in results:
        return [*cells, ""]
    gains = np.subtract(scores, results[pair, reference])
    return [*cells, f"{', '.join(f'{gain:+.1f}' for gain in gains)} over {reference}"]


def main(arguments):
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", nargs="+", choices=REAL_PAIRS, default=["fog"])
    parser.add_argument("--rows", nargs="+", choices=REFERENCE_ROWS, default=list(REFERENCE_ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--count", type=int, default=20, help="the number of labelled images")
    parser.add_argument("--out", type=Path, default=Path("runs/labelling-rounds"))
    args = parser.parse_args(arguments[:separator])
    args.train_options = arguments[separator + 1 :]

    results = {
        (pair, row): [measure_ap50(pair, row, seed, args) for seed in args.seeds]
        for pair in args.pairs
        for row in args.rows
    }
    print_table(
        ["pair", "row", "AP50 by seed", "mean", "gain by seed"],
        [format_row(pair, row, results) for pair, row in results],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
