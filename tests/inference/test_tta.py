"""Weighted box fusion."""

import numpy as np
import pytest
import torch

from daod.inference.tta import EMPTY_DETECTIONS, fuse_detections
from tests.inference.support import make_detections


def test_fuse_detections_averages_scores_over_views():
    first = make_detections([0, 0, 10, 10, 0.9, 0], [50, 50, 60, 60, 0.8, 0])
    second = make_detections([0, 0, 10, 14, 0.3, 0], [50, 50, 60, 60, 0.2, 1])
    fused = fuse_detections([first, second])
    np.testing.assert_allclose(fused.scores, [0.6, 0.4, 0.1])
    np.testing.assert_allclose(fused.boxes[0], [0, 0, 10, 11])
    assert fused.labels.tolist() == [0, 0, 1]
    assert len(fuse_detections([EMPTY_DETECTIONS, EMPTY_DETECTIONS]).scores) == 0


def test_fuse_detections_counts_only_views_whose_size_range_matches():
    small, medium, large = [0, 0, 10, 10, 0.9, 0], [0, 0, 50, 50, 0.8, 0], [0, 0, 300, 300, 0.7, 0]
    fragment = [0, 0, 150, 150, 0.6, 0]
    fine_view, coarse_view = make_detections(small, medium), make_detections(fragment, large)
    fused = fuse_detections([fine_view, coarse_view], torch.tensor([[16, 100], [32, 200]]))
    assert dict(zip(fused.boxes[:, 2].round(), fused.scores, strict=True)) == pytest.approx(
        {10: 0.9, 50: 0.4, 150: 0.6, 300: 0.7}
    )
