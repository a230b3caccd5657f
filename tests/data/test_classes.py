"""Class names: an exact match comes first, and letter case is ignored only where unambiguous."""

import random

import pytest

from daod import UserError
from daod.data import NO_MATCH, concatenate, match_class_names, open_dataset
from tests.data import exports
from tests.data.exports import Scene, get_scenes
from tests.data.support import build_dataset_from_labels, get_labels

CHESS_PIECES = ("K", "Q", "k", "q")


@pytest.mark.parametrize(
    ("names", "known_names", "expected"),
    [
        (["Car", "traffic  light"], ["Traffic Light", "car"], [1, 0]),
        (["k", "K"], ["K", "k"], [1, 0]),
        (["K", "k"], ["k"], [NO_MATCH, 0]),
        (["car"], ["Car", "CAR"], [NO_MATCH]),
        (["Car", "Car"], ["car"], [0, 0]),
    ],
)
def test_match_class_names_prefers_exact_match(names, known_names, expected):
    assert match_class_names(names, known_names) == expected


def test_match_class_names_is_injective_and_symmetric():
    rng, spellings = random.Random(0), ["k", "K", "q", "Q", "car", "Car", "CAR"]
    for _ in range(200):
        first, second = (rng.sample(spellings, rng.randrange(6)) for _ in range(2))
        forward = set(enumerate(match_class_names(first, second)))
        backward = {(i, j) for j, i in enumerate(match_class_names(second, first))}
        assert {pair for pair in forward ^ backward if NO_MATCH not in pair} == set()


@pytest.mark.parametrize("export", exports.EXPORTS)
def test_readers_keep_case_variant_symbols_distinct(tmp_path, monkeypatch, export):
    monkeypatch.setattr(exports, "CLASSES", ("K", "k", "q"))
    scene = Scene("a", 40, 30, (("k", 2, 2, 8, 8), ("K", 4, 4, 10, 10), ("q", 6, 6, 12, 12)))
    exports.EXPORTS[export](tmp_path, {"train": [scene], "val": [scene._replace(name="b")]})
    dataset = open_dataset(tmp_path, role="train")
    assert (dataset.classes, get_scenes(dataset)) == (("K", "k", "q"), [scene])
    assert "differ only in letter case" in dataset.notes[0]


def test_class_list_keeps_case_variant_words_distinct(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "CLASSES", ("Pawn", "pawn", "rook"))
    exports.write_coco(tmp_path, exports.generate_splits(0))
    assert open_dataset(tmp_path, role="all").classes == ("Pawn", "pawn", "rook")


def test_with_classes_selects_one_case_variant():
    dataset = build_dataset_from_labels(CHESS_PIECES, [0, 1, 2, 3])
    assert dataset.with_classes(None, {"K": "king"}).classes == ("king", "Q", "k", "q")
    assert get_labels(dataset.with_classes(None, {"k": "K"})) == [[0, 1, 0, 2]]
    assert dataset.filter_classes(["q", "K"])[0].boxes[:, 0].tolist() == [0, 3]
    assert build_dataset_from_labels(["king", "k"], [0]).with_classes(
        None, {"king": "K"}
    ).classes == ("K", "k")
    with pytest.raises(UserError, match="Unknown class 'car'"):
        build_dataset_from_labels(["Car", "CAR"], [0]).filter_classes(["car"])


def test_concatenate_keeps_case_variants_of_any_dataset():
    parts = [
        build_dataset_from_labels(["k"], [0]),
        build_dataset_from_labels(["K"], [0], directory="/b"),
        build_dataset_from_labels(CHESS_PIECES, [0, 2], directory="/c"),
    ]
    joined = concatenate(parts)
    assert (joined.classes, get_labels(joined)) == (("k", "K", "Q", "q"), [[0], [1], [1, 0]])
