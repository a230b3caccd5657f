"""Fonts for class names in any script. They come from packages, never from the system."""

import functools
import itertools
import unicodedata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import ImageFont, features

from daod.utils.text import escape_unprintable

# (package, file), in order of preference. DejaVu covers Latin, Greek, Cyrillic, Arabic and Hebrew.
_FONT_RESOURCES = (
    ("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"),
    ("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"),
)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class TextRun(NamedTuple):
    """Consecutive characters that one font draws."""

    text: str
    font: Font


def split_text_runs(text: str, font_size: int) -> list[TextRun]:
    """Split `text` into runs, each with a font that has all of its glyphs.

    Args:
        text: any string. What no font can draw is replaced as in `make_drawable`.
        font_size: in pixels.
    """
    text = make_drawable(text)
    if text.isascii():
        return [TextRun(text, _load_font(None, font_size))]
    return [
        TextRun("".join(characters), _load_font(path, font_size))
        for path, characters in itertools.groupby(text, find_font_path)
    ]


def make_drawable(text: str) -> str:
    """Return `text` with an ASCII transliteration of each word that the fonts cannot draw."""
    words = unicodedata.normalize("NFC", escape_unprintable(text)).split(" ")
    return " ".join(word if _is_drawable(word) else _transliterate(word) for word in words)


def get_font_paths() -> list[str]:
    """Return the installed font files in order of preference, without importing their packages."""
    return [
        str(Path(spec.origin).parent / name)
        for package, name in _FONT_RESOURCES
        if (spec := find_spec(package)) and spec.origin
    ]


def _is_drawable(word: str) -> bool:
    if word.isascii():
        return True
    is_right_to_left = any(unicodedata.bidirectional(char) in ("R", "AL") for char in word)
    if is_right_to_left and not features.check("raqm"):  # it would be reversed and unjoined
        return False
    return all(map(find_font_path, word))


def _transliterate(word: str) -> str:
    from anyascii import anyascii

    return anyascii(word) or ascii(word)[1:-1]


@functools.cache
def find_font_path(character: str) -> str | None:
    """Return the first font file that has a glyph for `character`."""
    from matplotlib.ft2font import FT2Font

    return next(
        (path for path in get_font_paths() if FT2Font(path).get_char_index(ord(character))), None
    )


@functools.lru_cache(maxsize=32)
def _load_font(path: str | None, font_size: int) -> Font:
    """Load a font file, or Pillow's built-in ASCII font if `path` is None."""
    return ImageFont.truetype(path, font_size) if path else ImageFont.load_default(font_size)
