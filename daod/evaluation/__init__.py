"""Evaluation of detections on a labelled dataset. This package does not import torch."""

from daod.evaluation.detections import Detections
from daod.evaluation.results import read_results, score_results
from daod.evaluation.scores import Scores, print_scores
from daod.evaluation.scoring import METRICS, score

__all__ = [
    "METRICS",
    "Detections",
    "Scores",
    "print_scores",
    "read_results",
    "score",
    "score_results",
]
