"""PCA of a detector's source and target RoI features. R is the number of RoIs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from daod.data import Dataset
from daod.detector import Detector
from daod.inference.predictor import extract_image_features, load_files
from daod.utils.errors import UserError

IMAGES_PER_DOMAIN = 16
PROPOSALS_PER_IMAGE = 12


class FeatureProjection(NamedTuple):
    source: np.ndarray  # [R, 2] in [0, 1]
    target: np.ndarray
    gap: float  # distance of the domain means over the within-domain deviation, before the PCA


def project_features(
    detector: Detector, source: Dataset, target: Dataset
) -> FeatureProjection | None:
    """Project the features of each domain's top proposals on two principal components."""
    if detector.instance_channels is None:  # a one-stage detector has no RoI features
        return None
    source_features = _extract_roi_features(detector, source)
    target_features = _extract_roi_features(detector, target)
    source_count = len(source_features)
    if min(source_count, len(target_features)) < 2:
        return None
    deviation = np.sqrt((source_features.var(0).sum() + target_features.var(0).sum()) / 2)
    if not 0 < deviation < np.inf:
        return None
    distance = np.linalg.norm(source_features.mean(0) - target_features.mean(0))

    features = np.concatenate([source_features, target_features])
    centred = features - features.mean(0)
    eigenvalues, eigenvectors = np.linalg.eigh(centred @ centred.T)
    points = eigenvectors[:, [-1, -2]] * np.sqrt(eigenvalues[[-1, -2]].clip(0))
    points *= np.where(points[:source_count].mean(0) > 0, -1, 1)  # puts the source on the left
    centre = (points.min(0) + points.max(0)) / 2
    points = (points - centre) / np.ptp(points, axis=0).max() + 0.5
    gap = float(distance / deviation)
    return FeatureProjection(points[:source_count], points[source_count:], gap)


@torch.no_grad()
def _extract_roi_features(detector: Detector, dataset: Dataset) -> np.ndarray:
    """Return [R, C] the box classifier's inputs on a sample of `dataset`."""
    roi_features = [np.zeros((0, detector.instance_channels or 0), np.float32)]
    for image in load_files(detector, map(Path, dataset.sample_evenly(IMAGES_PER_DOMAIN).paths)):
        if not isinstance(image, UserError):
            features = extract_image_features(detector, image)
            proposals = detector.generate_proposals(features)
            boxes, is_valid = (tensor[:, :PROPOSALS_PER_IMAGE] for tensor in proposals)
            box_features = detector.extract_box_features(features, boxes)
            roi_features.append(box_features[is_valid].cpu().numpy())
    return np.concatenate(roi_features)
