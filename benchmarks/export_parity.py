"""Print the AP50 of runs, and of their ONNX exports on onnxruntime and OpenVINO.

    python benchmarks/export_parity.py runs/cells --data ../shared/data/cells/bccd:val

The exit status is 1 if a runtime differs from its run by more than 0.2 AP50. An exported model does
not tile, so the run is evaluated without tiling. A runtime that is not installed is skipped.
"""

import importlib
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import torch
from daod_cli.data_options import classes_option, map_option

import daod
from daod.data import open_dataset, read_image
from daod.detector.tiling.tiler import Tiler
from daod.evaluation import Detections, score
from daod.inference.predictor import get_intensity, predict_dataset

MAX_DIFFERENCE = 0.2


def load_onnxruntime(path):
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(None, {"image": image})


def load_openvino(path):
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    model = importlib.import_module("openvino").Core().compile_model(path, "CPU", options)
    return lambda image: model(image).to_tuple()


RUNTIMES = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}


def predict_exported(run_model, dataset, intensity):
    detections = []
    for path in dataset.paths:
        boxes, scores, labels = run_model(np.array(read_image(Path(path), intensity=intensity)))
        detections.append(Detections(boxes, scores, labels - 1))
    return detections


def compare_runtimes(run, dataset, device, onnx_file):
    """Print the results of one run, and return the largest absolute difference in AP50."""
    detector = daod.load(run, device)
    # The explicit threshold replaces any calibrated ones, which evaluation does not apply.
    score_threshold = detector.config.get_score_threshold()
    start_time = time.process_time()
    daod.export(run, onnx_file, score_threshold=score_threshold, force=True)
    print(f"{run}: {len(dataset)} images, exported in {time.process_time() - start_time:.0f} CPU s")

    def measure_ap50(name, predict, *arguments, **options):
        start_time = time.process_time()
        detections = predict(*arguments, **options)
        milliseconds = 1000 * (time.process_time() - start_time) / len(dataset)
        ap50 = score(dataset, detections, detector.classes).ap50
        print(f"  {name:<12} AP50 {ap50:7.3f}  {milliseconds:6.0f} CPU ms per image", flush=True)
        return ap50

    tiler = Tiler(detector, "off")
    expected = measure_ap50("daod", predict_dataset, detector, dataset, tiler=tiler, quiet=True)
    intensity = get_intensity(detector, dataset)
    differences = [0.0]
    for name, load_model in RUNTIMES.items():
        if importlib.util.find_spec(name) is None:
            print(f"  {name:<12} not installed")
            continue
        actual = measure_ap50(name, predict_exported, load_model(onnx_file), dataset, intensity)
        differences.append(abs(actual - expected))
    return max(differences)


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True)
@click.option("--data", required=True, help="A labelled dataset, whose validation split is used.")
@map_option
@classes_option
@click.option("--max-images", type=click.IntRange(min=1), help="Use an evenly spaced sample.")
@click.option("--device", default="cpu", help="The run's device. Exported models run on the CPU.")
def main(runs, data, mapping, classes, max_images, device):
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    torch.backends.cudnn.allow_tf32 = False  # the exported models compute in fp32
    dataset = open_dataset(data, role="val").with_classes(None, mapping).filter_classes(classes)
    dataset = dataset.sample_evenly(max_images or len(dataset))
    with tempfile.TemporaryDirectory() as directory:
        onnx_file = Path(directory, "model.onnx")
        difference = max(compare_runtimes(run, dataset, device, onnx_file) for run in runs)
    print(f"largest difference: {difference:.3f} AP50")
    sys.exit(int(difference > MAX_DIFFERENCE))


if __name__ == "__main__":
    main()
