"""Evaluation of one model for the report, from one pass over the target images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from daod.data import Dataset
from daod.detector import Detector
from daod.detector.limits import describe_limits, get_max_object_count, raise_limits
from daod.detector.tiling.tiler import Tiler, describe_tile_sizes
from daod.evaluation import Detections, Scores, score
from daod.evaluation.analysis import ERROR_PROTOCOLS, count_errors
from daod.evaluation.bootstrap import compute_ap_interval
from daod.evaluation.diagnostics import (
    DetectionError,
    SizeScore,
    compute_ap_by_size,
    find_worst_errors,
)
from daod.evaluation.scoring import align_detections, check_evaluable, match_classes
from daod.evaluation.voc import RankedDetections, rank_detections
from daod.inference.agreement import CONSISTENCY_VIEW, MAX_IMAGE_COUNT, compute_agreement
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset
from daod.inference.readable import predict_readable
from daod.pipelines.leakage import check_leakage
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.reporting.feature_projection import FeatureProjection, project_features
from daod.reporting.latency import Latency, LatencyMeter
from daod.reporting.runs import ComparedModel
from daod.utils.errors import UserError

SCORE_THRESHOLD = 0.5
ERROR_PROTOCOL = ERROR_PROTOCOLS["divmatch"]
WORST_ERROR_COUNT = 6  # of the false positives, and of the missed objects


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The results that need ground truth."""

    scores: Scores
    image_count: int
    rankings: dict[str, RankedDetections]  # by class
    object_count: int
    missed_count: int  # false negatives at any score threshold
    error_counts: dict[str, int]  # by error type, among the top `object_count` detections
    dataset: Dataset  # the scored images
    ap50_interval: tuple[float, float]  # at 95% confidence
    ap_by_size: dict[str, SizeScore]
    thresholds: dict[str, float]  # by class, as in `daod predict`
    is_calibrated: bool
    worst_errors: list[DetectionError]  # at `thresholds`


@dataclass(frozen=True, eq=False)
class DetectorResults:
    """Everything that the report shows for one model.

    Attributes:
        sample_detections: the detections in a sample of the target images, by image path.
        evaluation: None without usable ground truth.
        self_consistency: the AP50 on perturbed images against its own detections, computed only if
            there is no `evaluation`.
        resized_scores: by input size, the scores at the sizes of the models compared with it.
    """

    model: ComparedModel
    sample_detections: dict[str, Detections] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    self_consistency: float | None = None
    projection: FeatureProjection | None = None
    resized_scores: dict[int, Scores] = field(default_factory=dict)
    latency: Latency | None = None

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def recorded_scores(self) -> Scores | None:
        """The scores that were stored at the end of training."""
        return self.model.run.scores if self.model.is_final else None

    @property
    def scores(self) -> Scores | None:
        """The new scores, or the recorded ones if no target image could be read."""
        if self.evaluation:
            return self.evaluation.scores
        return None if self.sample_detections else self.recorded_scores

    def count_detections_per_image(self) -> dict[str, float]:
        """Return the mean count of confident detections in a sample image, by class."""
        classes = self.model.classes
        labels = [
            detections.labels[detections.scores >= SCORE_THRESHOLD]
            for detections in self.sample_detections.values()
        ]
        counts = np.bincount(np.concatenate(labels), minlength=len(classes)) / len(labels)
        return dict(zip(classes, counts.tolist(), strict=True))


def evaluate_model(
    model: ComparedModel,
    target: Dataset,
    source: Dataset | None,
    *,
    compared_with: Sequence[ComparedModel],
    metric: str | None,
    device: str | torch.device,
    warnings: list[str],
) -> DetectorResults:
    """Run `model` on `target`, and also score it at the input size of each of `compared_with`.

    A slow model skips those sizes and the feature plot, which would run it on the images again.
    """
    detector = load(model.file, device)
    tiler = Tiler(detector)
    raise_limits(detector, get_max_object_count(target))
    target = target.with_classes(None, model.run.config.map)
    sample = target.sample_evenly(MAX_IMAGE_COUNT)
    is_evaluable = target.labelled and _is_evaluable(target, detector, metric, warnings)
    meter = LatencyMeter(detector.device)
    images = target if is_evaluable else sample
    readable, detections, tile_sizes = _predict_readable(detector, images, tiler, warnings, meter)
    if not readable:
        return DetectorResults(model)
    if is_evaluable and len(readable) < len(target):
        is_evaluable = _is_evaluable(readable, detector, metric, warnings)

    by_path = dict(zip(readable.paths, detections, strict=True))
    latency = meter.compute_latency()
    results = DetectorResults(
        model,
        sample_detections={path: by_path[path] for path in sample.paths if path in by_path},
        latency=latency,
    )
    if source and not latency.is_slow:
        results = replace(results, projection=project_features(detector, source, readable))
    if not is_evaluable:
        labelled = build_pseudo_labelled_dataset(readable, detections, detector.classes)
        consistency = compute_agreement(detector, labelled, view=CONSISTENCY_VIEW)
        return replace(results, self_consistency=consistency)

    evaluation = _evaluate_detections(model, detector, readable, detections, tile_sizes, metric)
    # An ensemble has no single input size.
    others = [other for other in compared_with if not (other.is_ensemble or model.is_ensemble)]
    max_sizes = {other.size: other.max_size for other in others if not latency.is_slow}
    resized_scores = {}
    for size in sorted(max_sizes.keys() - {model.size}):
        sizes = {"size": size, "max_size": max_sizes[size]}
        detector.set_config(msgspec.structs.replace(detector.config, **sizes))
        dataset, detections, _ = _predict_readable(detector, readable, Tiler(detector), warnings)
        resized_scores[size] = score(dataset, detections, detector.classes, metric=metric)
    return replace(results, evaluation=evaluation, resized_scores=resized_scores)


def _is_evaluable(
    dataset: Dataset, detector: Detector, metric: str | None, warnings: list[str]
) -> bool:
    try:
        check_evaluable(dataset, detector.classes, metric)
    except UserError as error:
        warnings.append(f"Scores are omitted, because the labels cannot be used.\n{error}")
        return False
    return True


def _predict_readable(
    detector: Detector,
    dataset: Dataset,
    tiler: Tiler,
    warnings: list[str],
    meter: LatencyMeter | None = None,
) -> tuple[Dataset, list[Detections], list[int | None]]:
    """Return the readable images of `dataset`, their detections and their tile sizes."""
    errors: list[UserError] = []
    results = predict_readable(detector, dataset, errors, tiler=tiler)
    if meter:
        results = meter.time_predictions(results)
    by_path = {result.path: (result.detections, result.tile_size) for result in results}
    paths = {index: path for index, path in enumerate(map(Path, dataset.paths)) if path in by_path}
    if errors:
        warnings.append(
            f"Images that cannot be decoded are skipped ({len(errors):,}).\n{errors[0]}"
        )
    detections = [by_path[path][0] for path in paths.values()]
    return dataset.select(paths), detections, [by_path[path][1] for path in paths.values()]


def _evaluate_detections(
    model: ComparedModel,
    detector: Detector,
    dataset: Dataset,
    detections: Sequence[Detections],
    tile_sizes: Sequence[int | None],
    metric: str | None,
) -> Evaluation:
    training_run = model.run.directory
    if model.role == "initial model":
        training_run = RunDirectory(model.run.config.init)
        with suppress(UserError):  # --init may have been a file, or a run that no longer exists
            training_run = relocate_run(training_run)
    leakage = check_leakage(training_run, dataset, opens_source=not model.run.config.is_source_free)
    scores = score(dataset, detections, detector.classes, metric=metric)
    conditions = describe_limits(detector) + describe_tile_sizes(tile_sizes)
    scores = scores.extend_protocol(conditions + leakage.conditions, leakage.notes)

    records, aligned = list(dataset), align_detections(dataset, detections, detector.classes)
    scored_labels = [dataset.classes.index(name) for name in scores.per_class]
    rankings = rank_detections(records, aligned, scored_labels)
    dataset_labels = match_classes(detector.classes, dataset).tolist()
    class_thresholds = detector.get_class_thresholds(None, SCORE_THRESHOLD)
    thresholds = {label: class_thresholds[dataset_labels.index(label)] for label in scored_labels}
    object_count = sum(len(ranking.gt_image_indices) for ranking in rankings)
    true_positive_count = sum(int(ranking.is_true_positive.sum()) for ranking in rankings)
    error_protocol = ERROR_PROTOCOL._replace(top_k=object_count)
    return Evaluation(
        scores=scores,
        image_count=len(dataset),
        rankings=dict(zip(scores.per_class, rankings, strict=True)),
        object_count=object_count,
        missed_count=object_count - true_positive_count,
        error_counts=count_errors(dataset, detections, detector.classes, error_protocol),
        dataset=dataset,
        ap50_interval=compute_ap_interval(rankings, len(dataset), scores.ap50),
        ap_by_size=compute_ap_by_size(records, aligned, scored_labels),
        thresholds=dict(zip(scores.per_class, thresholds.values(), strict=True)),
        is_calibrated=bool(detector.calibrated_thresholds),
        worst_errors=find_worst_errors(records, aligned, thresholds, WORST_ERROR_COUNT),
    )
