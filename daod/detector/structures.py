"""The padded tensors that pass between a detector's modules.

Shape letters, here and in the rest of the package:

    B  images               G  padded ground-truth boxes per image    A  anchors per image
    C  feature channels     P  padded proposals per image             S  sampled boxes per image
    K  classes              D  padded detections per image            F  instance feature channels

Boxes are fp32 (x1, y1, x2, y2) in the pixels of the resized image.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Features(NamedTuple):
    maps: list[Tensor]  # [B, C, H / stride, W / stride] per level, finest first
    strides: tuple[int, ...]
    image_sizes: Tensor  # [B, 2], each image's (height, width) before padding
    padded_size: tuple[int, int]  # (H, W)
    # The backbone's outputs [B, ...], for a family whose head does not read `maps`.
    head_inputs: tuple[Tensor, ...] = ()

    def select_images(self, indices: slice) -> "Features":
        maps = [feature_map[indices] for feature_map in self.maps]
        head_inputs = tuple(tensor[indices] for tensor in self.head_inputs)
        image_sizes = self.image_sizes[indices]
        return self._replace(maps=maps, image_sizes=image_sizes, head_inputs=head_inputs)

    def compute_map_sizes(self, level: int) -> Tensor:
        """Return [B, 2], each image's unpadded (height, width) in the feature map `level`."""
        stride = self.strides[level]
        return (self.image_sizes + stride - 1) // stride


class GroundTruth(NamedTuple):
    boxes: Tensor  # [B, G, 4], G >= 1
    labels: Tensor  # [B, G]: 1..K an object, 0 padding, -1 an ignore region
    incomplete: Tensor | None = None  # [B, K]: the classes that may have unlabelled objects
    # The last images, which get instance features but no loss. 0 without `instance_channels`.
    unlabelled_count: int = 0

    def select_labelled(self) -> "GroundTruth":
        """Return the ground truth without the last `unlabelled_count` images."""
        count = len(self.boxes) - self.unlabelled_count
        incomplete = None if self.incomplete is None else self.incomplete[:count]
        return GroundTruth(self.boxes[:count], self.labels[:count], incomplete)


class DetectorOutput(NamedTuple):
    losses: dict[str, Tensor]
    instance_features: Tensor | None = None  # [B, S, F], for each image of the ground truth
    instance_mask: Tensor | None = None  # [B, S], False for padding


class Proposals(NamedTuple):
    boxes: Tensor  # [B, P, 4], by descending objectness
    valid: Tensor  # [B, P], False for padding


class SampledBoxes(NamedTuple):
    """Anchors or proposals sampled for a loss, with their matched ground truth."""

    indices: Tensor  # [B, S] into the candidates
    boxes: Tensor  # [B, S, 4]
    gt_boxes: Tensor  # [B, S, 4], defined where gt_labels > 0
    gt_labels: Tensor  # [B, S]: 1..K an object, 0 background, -1 padding

    def select_images(self, indices: slice) -> "SampledBoxes":
        return SampledBoxes(*(tensor[indices] for tensor in self))


class PaddedDetections(NamedTuple):
    boxes: Tensor  # [B, D, 4], by descending score
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D], 1..K
    counts: Tensor  # [B], the number of detections before the padding

    def compute_valid_mask(self) -> Tensor:
        """Return [B, D], which is False for padding."""
        indices = torch.arange(self.scores.shape[1], device=self.counts.device)
        return indices < self.counts[:, None]
