"""Merging the detections of overlapping tiles into those of the image.

A box is truncated if it touches a side of its tile that is not a side of the image. Two boxes from
different tiles are one object if they agree inside the intersection of those tiles, so an object of
any length is reassembled from its parts.

T is the number of tiles, D the number of detections in all of them, and N the number of objects.
"""

from collections.abc import Sequence

import numpy as np

from daod.detector.limits import CONFIDENT_SCORE
from daod.evaluation import Detections
from daod.evaluation.detections import concatenate_detections
from daod.utils.geometry import Size

_EDGE_MARGIN = 0.02  # a box within this fraction of the tile size from a seam is truncated
_MATCH_IOU = 0.5
_MIN_NESTED_FRACTION = 0.8  # of a part's area, inside the box of its object
# A detection in the shrunk image counts if it is long for a tile, and not so small after shrinking
# that it may be a blurred group of objects.
_MIN_LARGE_LENGTH = 0.6  # as a fraction of the tile size
_MIN_RESOLVED_SIZE = 1 / 8  # as a fraction of the image's shorter side
_MIN_GROUP_SIZE = 3  # of higher-scoring objects inside it, for it to be a group and not an object
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    sides: np.ndarray = boxes[..., 2:] - boxes[..., :2]
    return sides.clip(0).prod(-1)


def intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersections of two broadcastable arrays of boxes [..., 4]."""
    return np.minimum(first * _OUTWARD_SIGNS, second * _OUTWARD_SIGNS) * _OUTWARD_SIGNS


def compute_nested_fractions(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """Return [I, O], the fraction of each box of `inner` that is inside each box of `outer`."""
    intersections = compute_areas(intersect_boxes(inner[:, None], outer))
    return intersections / compute_areas(inner)[:, None].clip(1e-9)


def find_truncated_sides(boxes: np.ndarray, tile: np.ndarray, image_size: Size) -> np.ndarray:
    """Return a mask [D, 4] of the sides of `boxes` that touch a seam of their `tile`."""
    is_seam = tile != (0, 0, *image_size)
    distances: np.ndarray = (tile - boxes) * _OUTWARD_SIGNS
    return is_seam & (distances < _EDGE_MARGIN * (tile[2:] - tile[:2]).max())


def merge_tiles(
    per_tile: Sequence[Detections], tiles: np.ndarray, whole: Detections, image_size: Size
) -> Detections:
    """Return the image's detections by descending score.

    Args:
        per_tile: the detections of each of `tiles` [T, 4], in the image's pixels.
        whole: the detections in the shrunk image, which supply objects too large for a tile.
    """
    parts = concatenate_detections(per_tile)
    tile_indices = np.repeat(np.arange(len(tiles)), [len(item.scores) for item in per_tile])
    is_truncated = np.concatenate(
        [
            find_truncated_sides(detections.boxes, tile, image_size)
            for detections, tile in zip(per_tile, tiles, strict=True)
        ]
    )
    object_indices = _group_parts(_match_parts(per_tile, tiles), tile_indices)
    objects, is_incomplete = _combine_parts(parts, is_truncated, object_indices)

    # The tile that is best centred on an object has the most context. If it contains the box and
    # did not detect it, the box is a false positive on a part of something else.
    owners = _find_central_tiles(objects.boxes, tiles)
    is_confirmed = np.zeros(len(owners), bool)
    is_confirmed[object_indices[tile_indices == owners[object_indices]]] = True
    is_inside_owner = ((tiles[owners] - objects.boxes) * _OUTWARD_SIGNS > 0).all(1)
    keep = is_confirmed | ~(is_inside_owner & is_incomplete)

    is_partial = np.bincount(object_indices, ~is_truncated.any(1), len(owners)) == 0
    tile_size = (tiles[0, 2:] - tiles[0, :2]).max()
    is_large = (whole.boxes[:, 2:] - whole.boxes[:, :2]).max(1) >= _MIN_LARGE_LENGTH * tile_size
    is_large &= compute_areas(whole.boxes) >= (_MIN_RESOLVED_SIZE * min(image_size)) ** 2
    merged = _add_large_objects(objects.select(keep), is_partial[keep], whole.select(is_large))
    merged = merged.select(np.argsort(-merged.scores, kind="stable"))
    return Detections(
        merged.boxes.astype(np.float32), merged.scores.astype(np.float32), merged.labels
    )


def _compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    intersections = compute_areas(intersect_boxes(first[:, None], second))
    unions: np.ndarray = compute_areas(first)[:, None] + compute_areas(second) - intersections
    return intersections / unions.clip(1e-9)


def _match_parts(per_tile: Sequence[Detections], tiles: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of detections that agree where their tiles overlap, best first."""
    offsets = np.cumsum([0, *(len(detections.scores) for detections in per_tile)])
    matches: list[tuple[float, int, int]] = []
    for index, tile in enumerate(tiles):
        regions = intersect_boxes(tile, tiles)
        for other in np.flatnonzero(compute_areas(regions[:index]) > 0).tolist():
            first, second = per_tile[index], per_tile[other]
            first_boxes = intersect_boxes(first.boxes, regions[other])
            second_boxes = intersect_boxes(second.boxes, regions[other])
            first_rows = np.flatnonzero(compute_areas(first_boxes))
            second_rows = np.flatnonzero(compute_areas(second_boxes))
            ious = _compute_ious(first_boxes[first_rows], second_boxes[second_rows])
            is_same_class = first.labels[first_rows, None] == second.labels[second_rows]
            is_match = is_same_class & (ious >= _MATCH_IOU)
            rows, columns = np.nonzero(is_match)
            rows, columns = first_rows[rows], second_rows[columns]
            qualities = ious[is_match] * first.scores[rows] * second.scores[columns]
            matches += zip(qualities, offsets[index] + rows, offsets[other] + columns, strict=True)
    return [(first, second) for _, first, second in sorted(matches, reverse=True)]


def _group_parts(pairs: Sequence[tuple[int, int]], tile_indices: np.ndarray) -> np.ndarray:
    """Return [D], each detection's object index. An object has at most one part per tile."""
    group_ids = np.arange(len(tile_indices))
    groups = [{tile: index} for index, tile in enumerate(tile_indices.tolist())]
    for first, second in pairs:
        group, other_group = groups[group_ids[first]], groups[group_ids[second]]
        if group.keys().isdisjoint(other_group):
            group.update(other_group)
            group_ids[list(other_group.values())] = group_ids[first]
    return np.unique(group_ids, return_inverse=True)[1]


def _combine_parts(
    parts: Detections, is_truncated: np.ndarray, object_indices: np.ndarray
) -> tuple[Detections, np.ndarray]:
    """Return the N objects, and a mask of those with a side that every part truncates.

    A side is the weighted mean over the parts that do not truncate it, and reach at least as far as
    any that do. Larger parts have more weight, also in the score.
    """
    object_count = int(object_indices.max(initial=-1)) + 1
    extents: np.ndarray = parts.boxes * _OUTWARD_SIGNS
    min_extents = np.full((object_count, 4), -np.inf)
    np.maximum.at(min_extents, object_indices, np.where(is_truncated, extents, -np.inf))
    areas = compute_areas(parts.boxes.astype(float)).clip(1e-9)
    is_observed = ~is_truncated & (extents >= min_extents[object_indices])
    weights: np.ndarray = is_observed * (areas * parts.scores.clip(1e-9))[:, None]

    weight_sums, extent_sums = np.zeros((2, object_count, 4))
    np.add.at(weight_sums, object_indices, weights)
    np.add.at(extent_sums, object_indices, weights * extents)
    mean_extents = np.divide(extent_sums, weight_sums, out=min_extents, where=weight_sums > 0)

    score_sums = np.bincount(object_indices, areas * parts.scores, object_count)
    scores = score_sums / np.bincount(object_indices, areas, object_count)
    labels = np.zeros(object_count, np.int64)
    labels[object_indices] = parts.labels
    return Detections(mean_extents * _OUTWARD_SIGNS, scores, labels), (weight_sums == 0).any(1)


def _find_central_tiles(boxes: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return [N], the index of the tile whose centre is nearest to each box's."""
    box_centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    tile_centres = (tiles[:, :2] + tiles[:, 2:]) / 2
    column_centres, row_centres = map(np.unique, tile_centres.T)
    columns = np.searchsorted((column_centres[1:] + column_centres[:-1]) / 2, box_centres[:, 0])
    rows = np.searchsorted((row_centres[1:] + row_centres[:-1]) / 2, box_centres[:, 1])
    return rows * len(column_centres) + columns


def _add_large_objects(
    objects: Detections, is_partial: np.ndarray, large: Detections
) -> Detections:
    """Add the `large` detections, and remove their duplicates and parts from `objects`.

    Args:
        is_partial: [N], whether no single tile has the entire object.
    """
    keep, is_added = np.ones(len(objects.scores), bool), np.zeros(len(large.scores), bool)
    for index, (box, score, label) in enumerate(zip(*large, strict=True)):
        is_same_class = objects.labels == label
        is_duplicate = is_same_class & (_compute_ious(objects.boxes, box[None])[:, 0] >= _MATCH_IOU)
        if (is_duplicate & (objects.scores >= score)).any():
            continue
        is_nested = compute_nested_fractions(objects.boxes, box[None])[:, 0] >= _MIN_NESTED_FRACTION
        if np.count_nonzero(is_nested & ~is_partial & (objects.scores > score)) >= _MIN_GROUP_SIZE:
            continue
        is_added[index] = True
        keep &= ~is_duplicate
        if score >= CONFIDENT_SCORE:
            keep &= ~(is_same_class & is_partial & is_nested)
    return concatenate_detections([objects.select(keep), large.select(is_added)])
