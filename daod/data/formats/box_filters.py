"""Filtering a builder's boxes by score, and removing duplicates."""

import numpy as np
from numpy.typing import NDArray

from daod.data.formats.builder import DatasetBuilder

DEFAULT_MIN_SCORE = 0.5


def select_by_score(
    builder: DatasetBuilder, image_indices: NDArray[np.int64], min_score: float | None
) -> NDArray[np.bool_]:
    """Apply the score threshold to the boxes that have a score, and state it in a note.

    Args:
        image_indices: [B] the index of each box's image.
        min_score: the value of `,min_score=`, if given.

    Returns:
        [B] whether each box is kept.
    """
    is_kept = np.ones(len(image_indices), bool)
    rows, scores = np.frombuffer(builder.scored_rows, np.int64), np.frombuffer(builder.scores)
    if min_score is None:
        # Exporters fill a mandatory score field of true labels with 1, 0 or -1.
        if len(np.unique(scores)) <= 1 and np.isin(scores, (1, 0, -1)).all():
            return is_kept
        if len(invalid := np.flatnonzero((scores < 0) | (scores > 1))):
            builder.add_error(
                builder.origins[image_indices[rows[invalid[0]]]],
                f"a box has the score {scores[invalid[0]]:g}, which is not from 0 to 1. If these "
                "are predictions, add their threshold to the DATA string as ,min_score=SCORE",
            )
        min_score = DEFAULT_MIN_SCORE
    is_kept[rows] = scores >= min_score
    for selected, outcome in (
        (is_kept[rows], f"of at least {min_score:g}, read as labels"),
        (~is_kept[rows], f"below {min_score:g}, dropped"),
    ):
        description = f"predictions with a score {outcome} (,min_score= sets the threshold)"
        builder.add_image_note(description, image_indices[rows[selected]])
    return is_kept


def drop_duplicates(
    builder: DatasetBuilder, corners: NDArray[np.float64], is_kept: NDArray[np.bool_]
) -> None:
    """Clear `is_kept` [B] for each box that repeats an earlier one's image, class and corners."""
    rows = np.flatnonzero(is_kept)
    tags = np.frombuffer(builder.tags, np.int64).reshape(-1, 3)
    table = np.column_stack([tags[rows], corners.reshape(-1, 4)[rows]])
    _, first_indices = np.unique(table.view(f"V{table.itemsize * 7}"), return_index=True)
    duplicates = np.delete(rows, first_indices)
    is_kept[duplicates] = False
    builder.add_image_note("duplicate boxes, dropped", tags[duplicates, 0])
