import shutil
import subprocess
import sys

import pytest

from daod import UserError
from daod.data import concatenate, find_shared_images, open_dataset
from tests.data import exports
from tests.data.support import (
    build_dataset_from_labels,
    get_labels,
)


def test_dataset_indexing_returns_copies():
    dataset = build_dataset_from_labels(["a", "b"], [0, 1], [], [1])
    assert get_labels(dataset[::-1]) == [[1], [], [0, 1]]
    assert (dataset[-1].id, dataset[1].boxes.shape) == (2, (0, 4))
    dataset[0].boxes[:] = 0
    assert dataset[0].boxes.any()
    assert list(build_dataset_from_labels(["a"])) == []


def test_with_classes_renames_and_filters():
    dataset = build_dataset_from_labels(
        ["Car", "van", "Café"], [2, 1, -1, 0], [2], [1], category_ids=(5, 6, 7)
    )
    merged = dataset.with_classes(None, {"VAN": "car", "absent": "x"})
    assert (merged.classes, merged.category_ids) == (("Car", "Café"), None)
    assert get_labels(merged) == [[1, 0, -1, 0], [1], [0]]

    selected = dataset.with_classes(["bus", "CAR"], {"van": "car"})
    assert get_labels(selected) == [[1, -1, 1], [], [1]]
    assert selected[0].boxes[:, 0].tolist() == [1, 2, 3]
    assert dataset.with_classes(["cafe\N{COMBINING ACUTE ACCENT}", "car"]).category_ids == (7, 5)
    assert dataset.with_classes(None, {"car": "van", "van": "car"}).classes == (
        "van",
        "car",
        "Café",
    )
    with pytest.raises(UserError, match="named twice"):
        dataset.with_classes(["car", "CAR"])


def test_concatenate_merges_classes_by_name():
    first = build_dataset_from_labels(["car", "bus"], [0, 1], metric="voc07")
    combined = concatenate(
        [first, build_dataset_from_labels(["BUS", "van"], [0, 1, -1], directory="/b")]
    )
    assert (combined.classes, get_labels(combined)) == (("car", "bus", "van"), [[0, 1], [1, 2, -1]])
    assert (list(combined.ids), combined.metric, combined.labelled) == (
        ["a/0.jpg", "b/0.jpg"],
        None,
        True,
    )
    assert not concatenate([first, build_dataset_from_labels([], [], labelled=False)]).labelled


def test_fingerprint_depends_on_content_not_location():
    assert (
        build_dataset_from_labels(["a", "b"], [0]).compute_fingerprint()
        == build_dataset_from_labels(["a", "b"], [0], directory="/b").compute_fingerprint()
    )
    others = [
        build_dataset_from_labels(["a", "b"], [0]),
        build_dataset_from_labels(["a", "b"], [1]),
        build_dataset_from_labels(["b", "a"], [0]),
    ]
    others += [
        build_dataset_from_labels(["a", "b"], [0], []),
        build_dataset_from_labels(["a", "b"], [], [0]),
    ]
    assert len({dataset.compute_fingerprint() for dataset in others}) == 5


def test_find_shared_images_detects_same_paths_and_copies(tmp_path):
    for name in ("a/1.bmp", "a/2.bmp", "a/3.bmp", "b/1.bmp"):  # all of one size
        exports.write_random_image(tmp_path / name, 64, 64)
    shutil.copy(tmp_path / "a/2.bmp", tmp_path / "b/copy.bmp")
    (tmp_path / "b/near.bmp").write_bytes((tmp_path / "a/3.bmp").read_bytes()[:-4] + b"edit")
    a, b = (open_dataset(tmp_path / name, role="all") for name in "ab")
    assert find_shared_images(a, b) == [tmp_path / "a/2.bmp"]
    assert find_shared_images(a, a[2:]) == [tmp_path / "a/3.bmp"]


def test_data_package_does_not_import_torch():
    code = "import sys, daod.data.inspection_tables; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
