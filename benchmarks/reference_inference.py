"""Reference inference with torchvision, from files to COCO results, and pycocotools' metrics."""

import contextlib
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.io import decode_image

from benchmarks.measure import PRECISION
from benchmarks.reference_training import build_reference_detector
from daod.runtime.device import autocast


def compute_coco_stats(labels, results):
    """Return `COCOeval.stats`, which starts with AP, AP50 and AP75."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(labels))
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats


class ReferenceDetector:
    """torchvision's detector. A tuned variant uses decoding threads, batches and PRECISION."""

    def __init__(self, config, class_count, device, variant, batch_size):
        self.model = build_reference_detector(config, class_count).eval()
        self.device, self.tuned = device, variant.tuned
        self.batch_size = batch_size if variant.tuned else 1
        variant.configure_model(self.model, device)

    def read_image(self, path):
        return decode_image(path, "RGB").to(self.device) / 255

    @torch.inference_mode()
    def __call__(self, paths):
        """Return COCO results, in which an image's id is its index in `paths`."""
        detections = []
        precision = PRECISION if self.tuned else "fp32"
        with ThreadPoolExecutor(2) as pool, autocast(self.device, precision):
            images = (pool.map if self.tuned else map)(self.read_image, paths)
            while batch := list(itertools.islice(images, self.batch_size)):
                detections += self.model(batch)
        return [
            {"image_id": i, "category_id": label, "bbox": [x, y, x2 - x, y2 - y], "score": score}
            for i, result in enumerate(detections)
            for (x, y, x2, y2), score, label in zip(
                *(result[key].tolist() for key in ("boxes", "scores", "labels")), strict=True
            )
        ]
