"""Sizing a finished detector's limits from its run's data, for exports with fixed limits."""

import logging
from contextlib import suppress

from daod.data import open_dataset
from daod.detector import Detector, limits
from daod.inference.predictor import predict_dataset_with_tile_sizes
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory
from daod.utils.errors import UserError

_SAMPLED_IMAGE_COUNT = 16

logger = logging.getLogger(__name__)


def raise_limits_for_run(detector: Detector, run: RunDirectory) -> None:
    """Raise the limits of `detector` in place to suit the datasets of `run`.

    The object counts of `src` and `val` come from their labels, and the target's from the confident
    detections in a sample of its images. Data that can no longer be read is skipped.
    """
    if not run.started or limits.has_fixed_limit(detector):
        return
    config = relocate_run(run).read_config()
    data_root = config.get_data_root()
    object_counts = [0]
    for spec in filter(None, (*config.src, config.val)):
        with suppress(UserError):
            labelled = open_dataset(spec, role="all", data_root=data_root, images=False)
            object_counts.append(limits.get_max_object_count(labelled))
    for spec in config.tgt:
        with suppress(UserError):
            target = open_dataset(spec, role="all", data_root=data_root, labels=False)
            sample = predict_dataset_with_tile_sizes(
                detector, target.sample_evenly(_SAMPLED_IMAGE_COUNT), quiet=True
            )
            object_counts += [
                int((row.scores >= limits.CONFIDENT_SCORE).sum()) for row, _ in sample
            ]
            if any(tile_size for _, tile_size in sample):
                logger.warning(
                    "`daod predict` tiles the large images of %s, but an exported model shrinks a "
                    "whole image and can miss small objects. Pass it one tile at a time.",
                    spec,
                )
    limits.raise_limits(detector, max(object_counts))
