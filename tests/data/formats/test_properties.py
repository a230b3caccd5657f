"""Properties that hold for every export of every format."""

import random
import re
import shutil
import unicodedata

import numpy as np
import pytest

from daod import UserError
from daod.data import open_dataset
from tests.data.exports import EXPORTS, generate_splits, get_format, get_scenes, list_text_files

parametrize_exports = pytest.mark.parametrize("export", EXPORTS)


def read_splits(root):
    return {role: get_scenes(open_dataset(root, role=role)) for role in ("train", "val")}


@parametrize_exports
@pytest.mark.parametrize("seed", range(3))
def test_exports_round_trip(tmp_path, export, seed):
    expected = generate_splits(seed)
    EXPORTS[export](tmp_path, expected)
    assert read_splits(tmp_path) == expected
    dataset = open_dataset(tmp_path, role="all")
    assert (dataset.format, dataset.labelled, dataset.notes) == (get_format(export), True, ())
    assert sorted(get_scenes(dataset)) == expected["train"] + expected["val"]


@pytest.mark.parametrize("export", sorted(EXPORTS.keys() - {"voc"}))
def test_splits_may_share_file_names(tmp_path, export):
    expected = generate_splits(0, {"train": ("0", "1", "2"), "val": ("0", "1", "2")})
    EXPORTS[export](tmp_path, expected)
    assert read_splits(tmp_path) == expected
    assert len({record.id for record in open_dataset(tmp_path, role="all")}) == 6

    next(
        path
        for path in tmp_path.rglob("2.[jp][pn]g")
        if re.search("(?i)val", str(path.relative_to(tmp_path))) and "image_3" not in path.parts
    ).unlink()
    try:
        actual = get_scenes(open_dataset(tmp_path, role="val"))
    except UserError as error:
        actual = "is missing" in str(error)
    # Never the other split's 2.jpg. In YOLO, the images define the dataset.
    assert actual == (
        expected["val"][:2] if export in ("yolo", "yolo_roboflow", "yolo_labelimg") else True
    )


@parametrize_exports
def test_readers_ignore_encoding_whitespace_and_case(tmp_path, export):
    names = {"train": ("a b", "café 1", "x.png"), "val": ("v[1]", "w%20")}
    expected = generate_splits(1, names)
    root = tmp_path / "my set (2), día"
    EXPORTS[export](root / "unzipped", expected)
    for path in list_text_files(root):
        text = path.read_text("utf-8")
        if path.suffix == ".txt" and re.match(r"\d ", text):
            text = text.replace(" ", " \t")
        text = "\n" + text.replace("\n", " \n\n")
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    for path in [path for path in root.rglob("*") if path.is_file()]:
        (path.parent / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        (path.parent / f"._{path.name}").write_bytes(b"\0\5\26\7")
        if path.suffix in (".jpg", ".png"):  # as macOS spells accents
            path.rename(
                path.with_name(unicodedata.normalize("NFD", path.stem) + path.suffix.upper())
            )
        elif path.stem in names["train"]:
            path.rename(path.with_suffix(path.suffix.upper()))
    shutil.copytree(root / "unzipped", root / "__MACOSX")

    actual = {
        split: [scene._replace(name=unicodedata.normalize("NFC", scene.name)) for scene in scenes]
        for split, scenes in read_splits(root).items()
    }
    assert actual == expected


@pytest.mark.parametrize("export", [name for name in EXPORTS if name[:3] in ("voc", "yol", "kit")])
@pytest.mark.parametrize("corruption", ["delete", "garble", "orphan"])
def test_unlabelled_read_is_independent_of_label_files(tmp_path, export, corruption):
    EXPORTS[export](tmp_path, generate_splits(2))
    before = open_dataset(tmp_path, role="train", labels=False)
    for path in list_text_files(tmp_path):
        if re.fullmatch(r"[tv]\d", path.stem):
            if corruption == "delete":
                path.unlink()
            else:
                path.with_stem("extra" if corruption == "orphan" else path.stem).write_bytes(
                    b"\xff<"
                )
    after = open_dataset(tmp_path, role="train", labels=False)
    assert [record.path.stem for record in after] == ["t0", "t1", "t2"]
    assert (after.paths, after.compute_fingerprint()) == (
        before.paths,
        before.compute_fingerprint(),
    )
    assert not after.labelled
    assert len(after.boxes) == 0


def mutate_token(data, rng):
    tokens = list(re.finditer(rb"[\w.-]+", data))
    if not tokens:
        return b"\0"
    start, end = rng.choice(tokens).span()
    replacement = rng.choice(
        [
            *(b"", b"-1", b"0", b"99", b"1e999", b"1e308", b"nan", b"NaN", b"9" * 400, b"null"),
            *(b"[]", b"{}", b'"', b"<", b"\n", b"\0", b"\xff", b"\x1b[2J", b"\\u0000", b"../.."),
            *(b"\\ud800", b"true", b"0,5", b"*a", b"&a", b"[" * 2000, data[start:end] + b" 1"),
        ]
    )
    return data[:start] if rng.random() < 0.1 else data[:start] + replacement + data[end:]


@parametrize_exports
@pytest.mark.filterwarnings("error")
def test_mutated_files_give_valid_dataset_or_user_error(tmp_path, export):
    tmp_path = tmp_path / "a" / "b" / "c"  # a mutated path may lead upwards
    EXPORTS[export](tmp_path, generate_splits(3))
    rng, files, outcomes = random.Random(export), list_text_files(tmp_path), set()
    for _ in range(60):
        path = rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutate_token(original, rng))
        try:
            dataset, message = open_dataset(tmp_path, role="all"), ""
        except UserError as error:
            dataset, message = None, str(error)
        path.write_bytes(original)
        outcomes.add(dataset is None)
        if dataset is None:
            assert str(tmp_path.parents[2]) in message
            assert "\x1b" not in message
            continue
        assert "\x1b" not in "".join(dataset.classes + dataset.notes)
        for record in dataset:
            low, high = record.boxes[:, :2], record.boxes[:, 2:]
            assert ((low >= 0) & (low < high) & (high <= (record.width, record.height))).all()
            assert np.isin(record.labels, range(len(dataset.classes))).all()
    assert outcomes == {True, False}
