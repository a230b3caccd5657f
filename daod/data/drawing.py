"""Drawing boxes and captions on images."""

import colorsys
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from daod.data.fonts import split_text_runs

_GOLDEN_RATIO = 0.618034  # as a hue step, it keeps successive colors distinct


def draw_boxes(
    image: Image.Image,
    boxes: ArrayLike,
    captions: Iterable[str],
    color_ids: Iterable[int],
    view_size: int | None = None,
) -> Image.Image:
    """Return a copy of `image` with [G, 4] xyxy `boxes` drawn on it, the first on top.

    Boxes with the same entry in `color_ids` share a color. A negative id gives gray. Lines and
    captions are sized for viewing `view_size` pixels at a time, by default the shorter side.
    """
    output = image.convert("RGB")
    draw = ImageDraw.Draw(output)
    view_size = view_size or min(output.size)
    line_width = max(2, round(view_size / 300))
    font_size = max(11, round(view_size / 45))
    corners = np.sort(np.asarray(boxes, float).reshape(-1, 2, 2), axis=1)
    corners = np.nan_to_num(corners).clip(0, output.size).reshape(-1, 4).tolist()
    for (x1, y1, x2, y2), caption, color_id in reversed(
        list(zip(corners, captions, color_ids, strict=True))
    ):
        color = _get_color(int(color_id))
        draw.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=color, width=line_width)
        if caption:
            _draw_caption(draw, caption, (x1, y1), color, font_size, output.width)
    return output


def _draw_caption(
    draw: ImageDraw.ImageDraw,
    caption: str,
    corner: tuple[float, float],
    color: tuple[int, ...],
    font_size: int,
    image_width: int,
) -> None:
    """Draw `caption` on a filled rectangle above `corner`, moved to stay inside the image."""
    runs = split_text_runs(caption, font_size)
    widths = [run.font.getlength(run.text) for run in runs]
    height = round(1.25 * font_size)
    left = round(max(0, min(corner[0], image_width - sum(widths) - 4)))
    top = round(max(0, corner[1] - height - 1))
    draw.rectangle((left, top, left + sum(widths) + 3, top + height), fill=color)
    x = left + 2.0
    for run, width in zip(runs, widths, strict=True):
        draw.text((x, top + font_size), run.text, "black", run.font, anchor="ls")
        x += width


def _get_color(color_id: int) -> tuple[int, ...]:
    if color_id < 0:
        return (190, 190, 190)
    channels = colorsys.hsv_to_rgb((0.3 + color_id * _GOLDEN_RATIO) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in channels)
