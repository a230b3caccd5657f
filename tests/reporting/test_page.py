"""The page in a browser, for a dataset with many classes whose names contain markup."""

import json
import shutil

import pytest
from PIL import Image

import daod
from daod.detector.serialization import save_detector
from daod.pipelines.run_directory import RunDirectory
from tests import support
from tests.reporting.browser import open_tab

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

MARKUP_CLASSES = [
    "<script>console.log(1)</script>",
    '</script></style></svg><b id="injected">',
    "\" onmouseover='x' &amp; {{ 1 + 1 }}",
    "赤血球 é",
]
CLASSES = MARKUP_CLASSES + [f"class {number}" for number in range(30)]
FILE_NAMES = ["<script>console.log(2)<.png", "\"'><b id=injected>.png", "霧 é.png"]
RUN_NAME = "<b id=injected>\"'"
VISIBLE_BOXES = "[...document.querySelectorAll('.box')].filter(box => box.getClientRects().length)"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("<i>")
    for name in FILE_NAMES:
        Image.effect_noise((96, 64), 60).save(directory / name)
    labels = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(FILE_NAMES)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {
                "id": index,
                "image_id": index % len(FILE_NAMES),
                "category_id": index,
                "bbox": [index, index, 30, 25],
            }
            for index in range(len(CLASSES))
        ],
    }
    data = directory / "labels.json"
    data.write_text(json.dumps(labels))
    settings = {"src": data, "tgt": data, "detector": {"roi": {"score_threshold": 0.0}}}
    runs = [
        support.train_tiny_run(directory, directory / name, method=method, **settings)
        for name, method in {"source": "source", RUN_NAME: "daf"}.items()
    ]
    for run in runs:  # so that the scores spread over the slider's range
        detector = daod.load(run)
        detector.roi.logits.weight.data[0] = 0
        detector.roi.logits.weight.data *= 3
        save_detector(detector, RunDirectory(run).model_file)
    return daod.report(runs, quiet=True)


@pytest.fixture(scope="module")
def tab(page, tmp_path_factory):
    with open_tab(shutil.which("chromium"), tmp_path_factory.mktemp("profile")) as tab:
        tab.open_page(page)
        yield tab


def get_texts(tab, selector):
    return tab.evaluate_script(
        f"[...document.querySelectorAll('{selector}')].map(node => node.textContent)"
    )


def test_slider_hides_boxes_below_threshold(tab):
    tab.evaluate_script("document.getElementById('threshold').focus()")
    tab.press_key("Home", 36)
    scores = tab.evaluate_script(f"{VISIBLE_BOXES}.map(box => Number(box.dataset.score))")
    assert len(scores) == tab.evaluate_script("document.querySelectorAll('.box').length") > 0
    threshold = round((min(scores) + max(scores)) / 2, 2)
    for _ in range(round(100 * threshold)):
        tab.press_key("ArrowRight", 39)
    assert get_texts(tab, "output") == [f"{threshold:.2f}"]
    assert (
        0
        < tab.evaluate_script(f"{VISIBLE_BOXES}.length")
        == sum(score >= threshold for score in scores)
        < len(scores)
    )
    tab.press_key("End", 35)
    assert tab.evaluate_script(f"{VISIBLE_BOXES}.length") == 0
    assert set(get_texts(tab, ".count")) == {"0 boxes"}


def test_checkbox_shows_ground_truth_at_its_size(tab):
    width = "document.querySelector('.ground-truth').getBoundingClientRect().width"
    assert tab.evaluate_script(width) == 0
    tab.evaluate_script("document.getElementById('show-ground-truth').click()")
    image_width = tab.evaluate_script(
        "document.querySelector('.image').getBoundingClientRect().width"
    )
    assert tab.evaluate_script(width) / image_width == pytest.approx(30 / 96, abs=0.01)


def test_page_escapes_markup_in_names(tab):
    assert get_texts(tab, "#classes tbody th") == CLASSES
    assert set(get_texts(tab, ".gallery figcaption")) == set(FILE_NAMES)
    assert get_texts(tab, "#curves figcaption")[1:5] == MARKUP_CLASSES
    assert get_texts(tab, "#runs thead .legend-item") == ["source", RUN_NAME]
    titles = tab.evaluate_script(
        "[...document.querySelectorAll('.ground-truth')].map(box => box.title)"
    )
    assert set(titles) == set(CLASSES)
    assert get_texts(tab, "#injected, [onmouseover]") == []
    assert tab.evaluate_script("document.scripts.length") == 1


def test_embedded_fonts_draw_non_ascii_class_names(tab):
    tab.send_command("Runtime.evaluate", expression="document.fonts.ready", awaitPromise=True)
    tab.send_command("DOM.enable")
    tab.send_command("CSS.enable")
    root = tab.send_command("DOM.getDocument")["root"]["nodeId"]
    cell = tab.send_command(
        "DOM.querySelector", nodeId=root, selector="#classes tr:nth-child(4) th"
    )
    fonts = tab.send_command("CSS.getPlatformFontsForNode", **cell)["fonts"]
    assert sum(font["glyphCount"] for font in fonts if font["isCustomFont"]) == len("赤血球é")


def test_page_and_tables_fit_phone_width(tab):
    metrics = {"width": 375, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    tab.send_command("Emulation.setDeviceMetricsOverride", **metrics)
    overflowing = tab.evaluate_script(
        "[...document.querySelectorAll('.scroll')]"
        ".filter(node => node.scrollWidth > node.clientWidth).map(node => node.parentNode.id)"
    )
    page_width = tab.evaluate_script("document.documentElement.scrollWidth")
    tab.send_command("Emulation.clearDeviceMetricsOverride")
    assert (overflowing, page_width) == ([], 375)


def test_page_makes_no_requests_and_logs_no_errors(tab, page):
    assert len(tab.get_requested_urls()) == 1  # the page itself
    assert tab.get_console_events() == []
