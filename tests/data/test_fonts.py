import hashlib
import random
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from PIL import Image

from daod.data import fonts
from daod.data.drawing import draw_boxes
from daod.data.fonts import get_font_paths, make_drawable, split_text_runs


def draw_caption(caption):
    return np.asarray(draw_boxes(Image.new("RGB", (200, 60)), [[5, 30, 50, 55]], [caption], [0]))


@pytest.mark.parametrize("name", ["véhicule", "грузовик", "όχημα", "赤血球", "卡车", "트럭 é"])
def test_split_text_runs_keeps_common_scripts(name):
    assert "".join(run.text for run in split_text_runs(name, 12)) == name


@pytest.mark.parametrize("pair", ["éü", "гж", "猫犬", "트럭", "कग", "รถ", "\ue000\ue001"])
def test_draw_boxes_renders_distinct_glyphs(pair):
    # A font draws the same placeholder for all the characters that it lacks.
    assert not np.array_equal(draw_caption(pair[0]), draw_caption(pair[1]))


def test_draw_boxes_composes_decomposed_accents():
    assert np.array_equal(draw_caption(unicodedata.normalize("NFD", "트é")), draw_caption("트é"))


def test_make_drawable_transliterates_per_word():
    assert make_drawable("कमल é 0.90") == "kml é 0.90"


def test_make_drawable_transliterates_rtl_without_raqm(monkeypatch):
    monkeypatch.setattr(fonts.features, "check", lambda feature: False)
    assert make_drawable("سيارة").isascii()


def test_split_text_runs_selects_fonts_with_all_glyphs():
    character_maps = {path: TTFont(path).getBestCmap() for path in get_font_paths()}
    generator = random.Random(0)
    for _ in range(100):
        text = " ".join(chr(generator.randrange(0x20, 0x20000)) for _ in range(3))
        for run in split_text_runs(text, 12):
            supported = character_maps.get(run.font.path, range(0x20, 0x7F))
            assert all(ord(character) in supported for character in run.text), ascii(text)


def test_cjk_font_matches_upstream_and_is_not_imported():
    # Sans/OTF/Japanese/NotoSansCJKjp-Regular.otf of notofonts/noto-cjk, version 2.004.
    expected = "68a3fc98800b2a27b371f2fb79991daf3633bd89309d4ffaa6946fd587f375b5"
    font_file = Path(get_font_paths()[-1])
    assert hashlib.sha256(font_file.read_bytes()).hexdigest() == expected
    assert font_file.parent.name not in sys.modules


def test_get_font_paths_skips_missing_package(monkeypatch):
    expected = get_font_paths()
    monkeypatch.setattr(fonts, "_FONT_RESOURCES", (("absent", "a.otf"), *fonts._FONT_RESOURCES))
    assert get_font_paths() == expected
