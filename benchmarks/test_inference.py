"""`predict` and `eval` in fp32, from JPEG files to results, with the model already loaded.

No visualizations are drawn. The tuned references use 16 bits where the hardware supports it.
"""

import itertools
import json

import msgspec
import pytest
import torch

import daod
from benchmarks.measure import USE_LARGE_INPUTS
from benchmarks.reference_inference import ReferenceDetector, compute_coco_stats
from benchmarks.reference_training import get_reference_variants
from benchmarks.synthetic_data import CLASSES, write_coco_dataset
from daod.data import open_dataset
from daod.detector import MODELS, build_detector
from daod.evaluation import score
from daod.inference.predictor import predict_dataset

CASES = {  # image count, resized shorter side, batch size of the tuned references
    "r18-fpn": (32, 512, 2) if USE_LARGE_INPUTS else (8, 256, 4),
    "r50-fpn": (3, 640, 1) if USE_LARGE_INPUTS else (2, 384, 1),
}

pytestmark = [pytest.mark.headline, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@torch.no_grad()
def force_single_class(classifier):
    """Predict one class. Unlike trained weights, random ones send every class to NMS."""
    classifier.weight.zero_()
    classifier.bias.fill_(-4)[:2] = torch.tensor([4.0, 2.0])


@pytest.mark.parametrize("model", CASES)
@pytest.mark.parametrize("command", ["predict", "eval"])
def test_inference(compare, add_note, device, tmp_path, monkeypatch, command, model):
    image_count, size, batch_size = CASES[model]
    labels_file = write_coco_dataset(tmp_path / "set", image_count, 1280, 640)
    paths = sorted(labels_file.parent.glob("*.jpg"))
    config = MODELS[model].with_size(size)
    config = msgspec.structs.replace(config, max_size=2 * size)
    detector = build_detector(config, CLASSES).to(device)
    force_single_class(detector.roi.logits)
    monkeypatch.setattr("daod.api.predict.load", lambda *_: detector)
    output_paths = (tmp_path / f"out{index}" for index in itertools.count())

    def run_predict():
        options = {"threshold": 0, "pictures": False, "quiet": True}
        return daod.predict("", paths, out=next(output_paths), **options)

    def run_eval():
        dataset = open_dataset(str(labels_file), role="all")
        return score(dataset, predict_dataset(detector, dataset, quiet=True), CLASSES)

    def build_reference(variant):
        reference_detector = ReferenceDetector(config, len(CLASSES), device, variant, batch_size)
        force_single_class(reference_detector.model.roi_heads.box_predictor.cls_score)
        if command == "predict":
            return lambda: next(output_paths).write_text(json.dumps(reference_detector(paths)))
        return lambda: compute_coco_stats(labels_file, reference_detector(paths))

    run_command = run_predict if command == "predict" else run_eval
    result = compare(
        run_command,
        **{name: build_reference(variant) for name, variant in get_reference_variants().items()},
    )
    add_note(f"{image_count / result['seconds']:.2f} images per second at {size}x{2 * size}")
