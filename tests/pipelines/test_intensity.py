"""Each domain's intensity mapping, from the dataset through training to prediction."""

import numpy as np
import pytest
from PIL import Image

import daod
from daod.data import open_dataset, read_image
from daod.data.intensity import Window
from daod.evaluation.detections import EMPTY_DETECTIONS
from daod.inference.predictor import predict_dataset
from daod.inference.pseudo_labels import build_pseudo_labelled_dataset
from tests import support
from tests.data.test_bit_depth import get_levels, make_scene, write_image


def write_dataset(directory, scenes, suffix=".png", **options):
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text("part\n")
    for index, values in enumerate(scenes):
        write_image(directory / "images" / f"{index}{suffix}", values, **options)
        (directory / "labels" / f"{index}.txt").write_text("0 0.375 0.5 0.25 0.333333\n")
    return directory


def write_five_bands(directory):
    scene = np.dstack([make_scene(800, level) for level in (800, 800, 800, 800, 3500)])
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    return write_dataset(directory, [scene] * 2, ".tif", **options)


def write_16_and_8_bit_datasets(directory, offset, gain):
    """Write scenes as `offset + gain * value` in 16 bits, and as the values in 8 bits."""
    levels = [(0, 255), (40, 200), (0, 130), (90, 255)]
    scenes = [make_scene(*pair, np.uint8) for pair in levels]
    raw = [offset + gain * values.astype(np.uint16) for values in scenes]
    return write_dataset(directory / "raw", raw), write_dataset(directory / "8-bit", scenes)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "daf"},
        {"method": "teacher"},
        {"method": "dt", "shift": support.TINY_SHIFT},
    ],
    ids=lambda settings: settings["method"],
)
def test_training_on_16_bit_images_matches_8_bit(tmp_path, settings):
    sources, targets = (
        write_16_and_8_bit_datasets(tmp_path / "a", 30000, 7),
        write_16_and_8_bit_datasets(tmp_path / "b", 7400, 1),
    )
    runs = [
        support.train_tiny_run(
            tmp_path, source / "run", src=source, tgt=target, steps=2, **settings
        )
        for source, target in zip(sources, targets, strict=True)
    ]
    assert support.have_same_weights(*runs)
    detector_16_bit, detector_8_bit = map(daod.load, runs)
    expected = [
        Window(low=7400, high=7655, median=7420),
        Window(low=30000, high=31785, median=30140),
    ]
    assert (
        [mapping.window for mapping in detector_16_bit.intensity],
        detector_8_bit.intensity,
    ) == (expected, ())

    dataset_16_bit, dataset_8_bit = (open_dataset(path, role="all")[1:2] for path in targets)
    [actual], [expected] = (
        predict_dataset(detector_16_bit, dataset_16_bit),
        predict_dataset(detector_8_bit, dataset_8_bit),
    )
    assert len(expected.scores) > 0
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_pseudo_labelled_dataset_keeps_intensity_mapping(tmp_path):
    dataset = open_dataset(write_16_and_8_bit_datasets(tmp_path, 7400, 1)[0], role="all")
    labelled = build_pseudo_labelled_dataset(
        dataset, [EMPTY_DETECTIONS] * len(dataset), dataset.classes
    )
    assert labelled.intensity == dataset.intensity != ()
    assert "7400 to 7655" in dataset.notes[-1]


def test_open_dataset_selects_and_reports_bands(tmp_path):
    path = write_five_bands(tmp_path)
    default, selected = (open_dataset(f"{path}{option}", role="all") for option in ("", ",bands=5"))
    assert default.notes[0].startswith("bands read: 1,2,3 of 5")
    assert selected.notes[0] == "bands read: 5 of 5"
    assert get_levels(read_image(selected[0].path, intensity=selected.intensity)) == (50, 218)
    assert default.compute_image_fingerprint() != selected.compute_image_fingerprint()
    assert open_dataset(f"{path},bands=5,1,2", role="all").intensity[0].bands == (5, 1, 2)


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        ("6", "images have 5"),
        ("0", "counted from 1"),
        ("1,2,3,4", "one to three"),
        ("nir", "4,3,2"),
    ],
)
def test_open_dataset_rejects_invalid_bands(tmp_path, bands, message):
    with pytest.raises(daod.UserError, match=message):
        open_dataset(f"{write_five_bands(tmp_path)},bands={bands}", role="all")


def test_predict_defaults_to_model_bands(tmp_path, caplog):
    path = write_five_bands(tmp_path / "data")
    run = support.train_tiny_run(
        tmp_path, tmp_path / "run", src=f"{path},bands=5", tgt=None, method="source"
    )
    for bands, expected in ((None, (50, 218)), ([1], (128, 128))):
        output_directory = tmp_path / f"output-{bands is None}"
        daod.predict(
            run, path / "images", out=output_directory, bands=bands, threshold=1, quiet=True
        )
        with Image.open(output_directory / "pictures" / "0.tif.jpg") as image:
            assert get_levels(image) == pytest.approx(expected, abs=2)
    assert caplog.messages == ["Bands read: 5 of 5.", "Bands read: 1 of 5."]
