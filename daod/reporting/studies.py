"""The papers' analyses of a detector on a labelled dataset. Each returns metrics by name."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from daod.data import Dataset
from daod.detector import Detector
from daod.detector.limits import get_max_object_count, raise_limits
from daod.evaluation import Detections, Scores, score
from daod.evaluation.analysis import ERROR_PROTOCOLS, compute_best_overlaps, count_errors
from daod.evaluation.detections import is_object
from daod.evaluation.scoring import match_classes
from daod.inference.predictor import extract_image_features, load_files, predict_dataset
from daod.utils.progress import track_progress

TOP_PROPOSAL_COUNT = 300
DEFAULT_SCALES = (0.5, 0.75, 1.0, 1.5, 2.0)


class Analyzer:
    """Computes the studies of a detector on a dataset, and caches the results that they share.

    The detector's limits are raised in place to suit the dataset, unless they are fixed.
    """

    def __init__(
        self,
        *,
        detector: Detector,
        dataset: Dataset,
        metric: str | None = None,
        sizes: Sequence[int] = (),
    ) -> None:
        raise_limits(detector, get_max_object_count(dataset))
        self.detector, self.dataset = detector.eval(), dataset
        self.metric = metric
        self.sizes = sizes or [round(detector.config.size * scale) for scale in DEFAULT_SCALES]
        self._scores_by_size: dict[int, Scores] = {}

    @cached_property
    def unthresholded_detections(self) -> list[Detections]:
        """Detections of any score, so that the top k has the same length for every detector."""
        return predict_dataset(self.detector, self.dataset, score_threshold=0.0)

    def compute_ap_by_class(self) -> dict[str, float]:
        scores = self._evaluate_at_size(self.detector.config.size)
        return scores.per_class | {"mAP": scores.ap50}

    def compute_ap_by_size(self) -> dict[str, float]:
        return {f"{size} px": self._evaluate_at_size(size).ap50 for size in self.sizes}

    def count_errors(self, paper: str) -> dict[str, float]:
        detections, protocol = self.unthresholded_detections, ERROR_PROTOCOLS[paper]
        return dict(count_errors(self.dataset, detections, self.detector.classes, protocol))

    def _evaluate_at_size(self, size: int) -> Scores:
        if size not in self._scores_by_size:
            detector = copy.copy(self.detector)  # shares the weights
            detector.config = detector.config.with_size(size)
            detections = predict_dataset(detector, self.dataset)
            scores = score(self.dataset, detections, detector.classes, metric=self.metric)
            self._scores_by_size[size] = scores
        return self._scores_by_size[size]

    @torch.no_grad()
    def evaluate_stages(self) -> dict[str, float]:
        """Return the proposals' mean best IoU, and the box head's accuracy on ground truth."""
        detector, dataset = self.detector, self.dataset
        if detector.instance_channels is None:  # a one-stage detector
            return {}
        dataset_labels = match_classes(detector.classes, dataset)
        labels_by_logit = np.array([-1, *dataset_labels])  # logit 0 is the background
        images = load_files(detector, (record.path for record in dataset))
        best_ious, is_correct = [], []
        with track_progress("image", len(dataset)) as report_progress:
            for record, loaded in zip(dataset, images, strict=True):
                if isinstance(loaded, Exception):
                    raise loaded
                features = extract_image_features(detector, loaded)
                scale = np.tile(np.divide(loaded.pixels.shape[1::-1], loaded.image.size), 2)
                object_mask = is_object(record)
                gt_labels = record.labels[object_mask]
                is_known = np.isin(gt_labels, dataset_labels)

                proposals = detector.generate_proposals(features).boxes[0, :TOP_PROPOSAL_COUNT]
                ious = compute_best_overlaps(record, proposals.cpu().numpy() / scale)
                best_ious.append(ious[is_known])

                gt_boxes = torch.tensor(record.boxes[object_mask] * scale, dtype=torch.float32)
                logits = detector.classify_boxes(features, gt_boxes[None].to(detector.device))[0]
                predicted_labels = labels_by_logit[logits.argmax(-1).cpu().numpy()]
                is_correct.append((predicted_labels == gt_labels)[is_known])
                report_progress(len(is_correct), "")
        return {
            "best overlap": 100 * float(np.concatenate(best_ious).mean()),
            "accuracy": 100 * float(np.concatenate(is_correct).mean()),
        }


class Study(NamedTuple):
    title: str
    compute_metrics: Callable[[Analyzer], dict[str, float]]
    is_line_chart: bool = False  # otherwise a bar chart


def _build_error_study(paper: str) -> Study:
    top_k, background_iou = ERROR_PROTOCOLS[paper]
    title = (
        f"The top {top_k:,} detections: correct above IoU 0.5, background below {background_iou}"
    )
    return Study(title, partial(Analyzer.count_errors, paper=paper))


STUDIES = {
    "ap": Study("AP50", Analyzer.compute_ap_by_class),
    "errors-daf": _build_error_study("daf"),
    "errors-divmatch": _build_error_study("divmatch"),
    "stages": Study(
        f"Mean best overlap of the top {TOP_PROPOSAL_COUNT} proposals, and classification accuracy "
        "on the ground-truth boxes (%)",
        Analyzer.evaluate_stages,
    ),
    "scale": Study(
        "AP50 against the images' shorter side", Analyzer.compute_ap_by_size, is_line_chart=True
    ),
}
