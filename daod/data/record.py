"""One image and its boxes."""

import unicodedata
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ANY_CLASS = -1
"""The label of a region that is ignored for every class, such as KITTI's DontCare."""


class Kind(IntEnum):
    """The annotation type. `DIFFICULT` and `CROWD` boxes are neither positives nor negatives."""

    OBJECT = 0
    DIFFICULT = 1  # one ignored object
    CROWD = 2  # an ignored region, which may hold any number of objects


@dataclass(frozen=True, eq=False)
class Record:
    """An image of a dataset, with G boxes.

    Attributes:
        id: COCO's image id where the format has one, else the file's stem, or its relative path
            where stems repeat.
        width, height: after EXIF orientation, as `read_image` returns it. 0 where the image is
            missing and its labels declare no size.
        boxes: [G, 4] as x1, y1, x2, y2 in continuous pixels: a box over the whole image is
            0, 0, width, height. In float64, so that scores equal those of the format's own tools.
        labels: [G] indices into `Dataset.classes`, or `ANY_CLASS`.
        kinds: [G] values of `Kind`.
    """

    path: Path
    id: int | str
    width: int
    height: int
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    kinds: NDArray[np.uint8]


def normalize_class_name(name: str) -> str:
    """Return `name` with uniform spacing and Unicode form. Letter case is preserved."""
    return " ".join(unicodedata.normalize("NFKC", name).split())


def compute_class_key(name: str) -> str:
    """Return a key that ignores spacing and letter case.

    Two classes, such as `K` and `k`, can share a key. Use `match_class_names` to pair classes.
    """
    return normalize_class_name(name).casefold()
