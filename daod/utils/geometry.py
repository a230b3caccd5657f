"""The resizing, padding and flipping that training, prediction and evaluation share."""

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height

PAD_MULTIPLE = 32


def compute_resized_size(width: int, height: int, size: int, max_size: int) -> Size:
    """Scale the shorter side to `size`, or less if the longer side would exceed `max_size`."""
    scale = min(size / min(width, height), max_size / max(width, height))
    return max(int(width * scale), 1), max(int(height * scale), 1)


def scale_size(size: Size, scale: float) -> Size:
    """Multiply `size` by `scale`, and round each side to at least 1."""
    width, height = size
    return max(round(width * scale), 1), max(round(height * scale), 1)


def compute_padded_length(length: int) -> int:
    """Round `length` up to a multiple of `PAD_MULTIPLE`."""
    return -(-length // PAD_MULTIPLE) * PAD_MULTIPLE


def resize_image(
    image: Image.Image, size: Size, box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """Resize an RGB `image`, or its region `box`, with antialiased bilinear interpolation.

    Returns:
        A read-only uint8 array [height, width, 3].
    """
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, box))


def flip_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    """Flip (x1, y1, x2, y2) `boxes` [N, 4] horizontally in an image of `width`."""
    return boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
