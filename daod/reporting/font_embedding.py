"""Glyphs for non-ASCII class names, for a browser on a machine that has no font for them."""

import base64
import io
from collections.abc import Iterable
from typing import NamedTuple

from daod.data.fonts import find_font_path


class EmbeddedFont(NamedTuple):
    woff: str  # in base64
    unicode_range: str  # as in CSS


def embed_fonts(names: Iterable[str]) -> list[EmbeddedFont]:
    """Return subsets of the bundled fonts, with the non-ASCII glyphs of `names`."""
    characters_by_path: dict[str, str] = {}
    for character in sorted(set("".join(names))):
        if not character.isascii() and (path := find_font_path(character)):
            characters_by_path[path] = characters_by_path.get(path, "") + character
    return [_subset_font(path, text) for path, text in characters_by_path.items()]


def _subset_font(path: str, text: str) -> EmbeddedFont:
    from fontTools import subset

    options = subset.Options(flavor="woff")
    options.drop_tables += ["FFTM"]  # FontForge's timestamps, which fontTools warns about
    subsetter = subset.Subsetter(options)
    subsetter.populate(text=text)
    with subset.load_font(path, options) as font:
        subsetter.subset(font)
        buffer = io.BytesIO()
        subset.save_font(font, buffer, options)
    unicode_range = ", ".join(f"U+{ord(character):X}" for character in text)
    return EmbeddedFont(base64.b64encode(buffer.getvalue()).decode(), unicode_range)
