"""`daod.evaluate`: the AP of a run, or of a file of detections, on a labelled dataset."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from daod.data import Dataset
from daod.data.discovery.opening import open_evaluation_dataset
from daod.evaluation import Detections, Scores, score
from daod.evaluation.results import score_results
from daod.evaluation.scoring import check_evaluable, match_classes, remap_labels
from daod.utils.errors import UserError
from daod.utils.progress import TO_STDERR, console_output, is_quiet
from daod.utils.settings import PathLike

if TYPE_CHECKING:
    import torch

    from daod.detector import Detector
    from daod.detector.tiling.tiler import Tiler
    from daod.pipelines.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def evaluate(
    run: PathLike | None = None,
    data: PathLike | Dataset | None = None,
    *,
    detections: PathLike | None = None,
    metric: str | None = None,
    size: int | None = None,
    tile: str | int = "auto",
    max_detections: int | None = None,
    classes: Sequence[str] | None = None,
    map: Mapping[str, str] | None = None,
    data_root: PathLike | None = None,
    device: "str | torch.device" = "auto",
    precision: str = "fp32",
    quiet: bool = False,
) -> Scores:
    """Evaluate a run on the validation split of `data`.

    Args:
        run: by default the latest.
        data: by default the run's target if that has labels, or else its `val`; with neither,
            its source. A benchmark name is looked up under `data_root`, $DAOD_DATA, the run's
            data root or ./data.
        detections: a COCO results file, to evaluate instead of running the detector.
        metric: "coco", "voc07" or "voc"; by default the benchmark's metric, or else "coco".
        size: the shorter side to which an image or a tile is resized; by default the model's.
        tile: "auto" tiles an image if shrinking it would lose its objects, and "off" never does.
            An integer is the side of a tile, in pixels of the image.
        max_detections: a fixed limit on the detector's detections per image, and on those that
            the metric counts per image and class. By default both follow the object counts.
        classes: evaluate only these classes.
        map: renames the dataset's classes, in addition to the run's `map`.

    Returns:
        The scores. Their protocol states any scored images that the run was trained on.
    """
    if detections is not None and (size is not None or tile != "auto"):
        raise UserError("--size and --tile apply to a run, not to --detections. Remove them.")
    with console_output(quiet=quiet):
        mapping, run_classes, run_directory = dict(map or {}), None, None
        is_default_data = data is None
        specs: Sequence[PathLike] = [] if data is None or isinstance(data, Dataset) else [data]
        if run is not None or detections is None or data is None:
            run, run_directory = _resolve_run(run, has_data=data is not None)
        if run_directory is not None:
            specs, data_root = run_directory.get_default_data(specs, data_root)
            config = run_directory.read_config()
            mapping, run_classes = config.map | mapping, config.classes or None
        if not isinstance(data, Dataset):
            data = open_evaluation_dataset(specs, data_root, images=detections is None)
        for note in data.notes:
            logger.info("In reading %s: %s", data.name, note, extra=TO_STDERR)
        classes = [classes] if isinstance(classes, str) else classes
        dataset = data.with_classes(None, mapping).filter_classes(classes)

        if detections is not None:
            scores = score_results(
                Path(detections),
                data,
                classes=classes or run_classes,
                mapping=mapping,
                metric=metric,
                max_detections=max_detections,
            )
        else:
            from daod.detector import is_pretrained_detector_name, limits, load_pretrained_detector
            from daod.detector.tiling.tiler import Tiler, describe_tile_sizes
            from daod.inference.predictor import set_input_size
            from daod.pipelines.run_directory import load

            assert run is not None
            if is_pretrained_detector_name(run):
                detector: Detector = load_pretrained_detector(str(run), device, mapping)
            else:
                detector = load(run, device)
            set_input_size(detector, size)
            tiler = Tiler(detector, tile)
            limits.set_max_detections(detector, max_detections)
            limits.raise_limits(detector, limits.get_max_object_count(data))
            check_evaluable(dataset, detector.classes, metric)
            predictions, tile_sizes = _predict_across_ranks(detector, dataset, tiler, precision)
            names = detector.classes
            if classes:  # the other classes were excluded on purpose, and need no warning
                predictions, names = _keep_dataset_classes(predictions, names, dataset)
            scores = score(
                dataset, predictions, names, metric=metric, max_detections=max_detections
            )
            conditions = limits.describe_limits(detector) + describe_tile_sizes(tile_sizes)
            scores = scores.extend_protocol(conditions + ([f"input size {size}"] if size else []))
        if run_directory is None:
            return scores

        from daod.pipelines.leakage import check_leakage

        leakage = check_leakage(run_directory, dataset, data_root)
        if is_default_data and leakage.has_overlap and not is_quiet():
            logger.warning(
                "The default data has training images. Pass held-out images with --data."
            )
        return scores.extend_protocol(leakage.conditions, leakage.notes)


def _resolve_run(run: PathLike | None, *, has_data: bool) -> "tuple[PathLike, RunDirectory | None]":
    """Return the model to load, and the run that it belongs to, if any."""
    from daod.detector import is_pretrained_detector_name
    from daod.pipelines import latest_run
    from daod.pipelines.relocation import relocate_run
    from daod.pipelines.run_directory import RunDirectory

    if run is None:
        run = latest_run.get_latest_run()
        logger.info("run: %s", run, extra=TO_STDERR)
    is_file = Path(run).is_file()
    run_directory = RunDirectory(Path(run).parent if is_file else run)
    if not (is_pretrained_detector_name(run) or (is_file and not run_directory.started)):
        return run, relocate_run(run_directory)
    if not has_data:
        raise UserError(f"{run} is not a run, so it has no default data. Pass --data.")
    return run, None


def _predict_across_ranks(
    detector: "Detector", dataset: Dataset, tiler: "Tiler", precision: str
) -> tuple[list[Detections], list[int | None]]:
    """Return each image's detections and tile size, with the images divided between the ranks."""
    from daod.inference.predictor import predict_dataset_with_tile_sizes
    from daod.runtime import distributed

    with distributed.join_process_group(detector.device):
        detect = partial(
            predict_dataset_with_tile_sizes, detector, precision=precision, tiler=tiler
        )
        results = distributed.map_across_ranks(detect, dataset)
    return [detections for detections, _ in results], [tile_size for _, tile_size in results]


def _keep_dataset_classes(
    detections: Sequence[Detections], classes: Sequence[str], dataset: Dataset
) -> tuple[list[Detections], tuple[str, ...]]:
    """Return the detections of the classes that `dataset` has, and the names of their labels."""
    dataset_labels = match_classes(classes, dataset)
    is_kept = dataset_labels >= 0
    new_labels = np.where(is_kept, is_kept.cumsum() - 1, -1)
    names = tuple(dataset.classes[label] for label in dataset_labels[is_kept])
    return [remap_labels(image_detections, new_labels) for image_detections in detections], names
