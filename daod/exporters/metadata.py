"""The metadata that both export formats carry."""

from typing import Any

import msgspec

from daod.detector import Detector


def get_optional_metadata(detector: Detector, score_threshold: float | None) -> dict[str, Any]:
    """Return the intensity mappings and the score thresholds of `detector`, if it has any.

    Args:
        score_threshold: replaces the calibrated thresholds and the config's.
    """
    metadata = {}
    if detector.intensity:
        metadata["intensity"] = msgspec.to_builtins(detector.intensity)
    if detector.calibrated_thresholds or score_threshold is not None:
        default = detector.config.get_score_threshold()
        metadata["score_thresholds"] = detector.get_class_thresholds(score_threshold, default)
    return metadata
