"""Reading another detector's scored predictions on the target, for `--teacher PREDICTIONS`."""

from daod.inference.prediction_files.reading import (
    Predictions,
    read_predictions,
    resolve_predictions_spec,
)

__all__ = ["Predictions", "read_predictions", "resolve_predictions_spec"]
