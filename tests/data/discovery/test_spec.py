"""The DATA string, and the choice of splits."""

import pytest

from daod import UserError
from daod.data import open_dataset
from daod.data.discovery.spec import DatasetSpec, parse_spec
from tests.data import exports
from tests.data.exports import generate_splits, write_file, write_random_image


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DAOD_DATA", raising=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("foggy", DatasetSpec("foggy", None, {})),
        ("foggy:val,beta=all", DatasetSpec("foggy", "val", {"beta": "all"})),
        ("foggy,beta=all:val", DatasetSpec("foggy", "val", {"beta": "all"})),
        ("foggy:beta=all", DatasetSpec("foggy", None, {"beta": "all"})),
        ("x:a+b,scene=dawn/dusk,k=v", DatasetSpec("x", "a+b", {"scene": "dawn/dusk", "k": "v"})),
        ("C:\\data\\x.json", DatasetSpec("C:\\data\\x.json", None, {})),
        ("at 12:30", DatasetSpec("at 12:30", None, {})),
        ("lr=1,seed=2:val", DatasetSpec("lr=1,seed=2", "val", {})),
        ("x,images=at 12:30", DatasetSpec("x", None, {"images": "at 12:30"})),
        ("x,images=at 12:30:val", DatasetSpec("x", "val", {"images": "at 12:30"})),
    ],
)
def test_parse_spec_separates_base_split_and_options(tmp_path, text, expected):
    for name in ("at 12:30", "lr=1,seed=2"):
        (tmp_path / name).mkdir()
    assert parse_spec(text) == expected


def test_open_dataset_selects_splits(tmp_path, monkeypatch):
    exports.write_coco_roboflow(tmp_path / "set", generate_splits(0))
    for text, role, split, count in [
        ("set", "train", "train", 3),
        ("set", "val", "valid", 2),
        ("set:Val", "train", "valid", 2),
        ("set:train+val", "val", "train+valid", 5),
        ("set:all", "val", None, 5),
        ("set/valid", "train", None, 2),
        ("set/valid/_annotations.coco.json:val", "train", None, 2),
    ]:
        dataset = open_dataset(text, role=role)
        assert (dataset.split, len(dataset)) == (split, count)
    monkeypatch.chdir(tmp_path / "set")
    assert open_dataset(dataset.spec, role="val").paths == dataset.paths


def test_open_dataset_reads_shared_image_once(tmp_path):
    exports.write_voc(tmp_path, generate_splits(0))
    write_file(tmp_path / "ImageSets/Main/trainval.txt", "t0\nt1\nt2\nv0\nv1\nv1")
    assert list(open_dataset(tmp_path, role="all").ids) == ["t0", "t1", "t2", "v0", "v1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("streets", "has no val split, only test, train. Specify the split"),
        ("streets:trian", "Unknown split 'trian'. Did you mean 'train'"),
        ("streets/test:val", "has no splits"),
        ("streets,image=.", "Unknown option 'image'. Did you mean 'images'"),
        ("streets,beta=all", "Unknown option 'beta'"),
        ("streets,bad=skp", "Did you mean 'skip'"),
        ("streets,images=nowhere", "images=nowhere: no such directory"),
        ("streest:train", "Did you mean 'streets'"),
        ("cityscape", "Did you mean 'cityscapes'"),
        ("empty", "found no data"),
        ("set.zip", "unpack archives first"),
        ("", "DATA is empty"),
        ("x" * 5000, "no such file"),
    ],
    ids=lambda value: value[:20],
)
def test_open_dataset_rejects_invalid_spec(tmp_path, text, message):
    for name in ("streets/train/a.jpg", "streets/test/b.jpg"):
        write_random_image(tmp_path / name)
    (tmp_path / "empty").mkdir()
    write_file(tmp_path / "set.zip", "PK")
    with pytest.raises(UserError, match=message):
        open_dataset(text, role="val")


def test_open_dataset_accepts_directory_named_like_benchmark(tmp_path):
    write_random_image(tmp_path / "foggy" / "a.jpg")
    assert open_dataset("foggy", role="train").spec == str(tmp_path / "foggy")
