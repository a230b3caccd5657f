import os

import pytest

from daod.data import images, open_dataset
from tests.data.exports import write_random_image


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DAOD_CACHE", str(tmp_path / "cache"))
    for name in "ab":
        write_random_image(tmp_path / "data" / f"{name}.bmp", 40, 20)
    return tmp_path / "data"


def read_sizes(directory):
    return open_dataset(directory, role="all").sizes.tolist()


def test_cache_rereads_only_changed_files(directory, monkeypatch):
    read_paths = []
    monkeypatch.setattr(
        "daod.data.formats.validation.read_image_header",
        lambda path: read_paths.append(path) or images.read_image_header(path),
    )
    assert read_sizes(directory) == read_sizes(directory) == [[40, 20]] * 2
    assert len(read_paths) == 2

    before = (directory / "b.bmp").stat()
    # The resolution of ctime is coarse.
    while (directory / "b.bmp").stat().st_ctime_ns == before.st_ctime_ns:
        write_random_image(directory / "b.bmp", 20, 40)
    os.utime(directory / "b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (directory / "b.bmp").stat().st_size == before.st_size
    assert read_sizes(directory) == [[40, 20], [20, 40]]
    assert read_paths[2:] == [str(directory / "b.bmp")]


def test_cache_writes_nothing_in_dataset_directory(directory):
    directory.chmod(0o555)
    read_sizes(directory)
    directory.chmod(0o755)
    assert sorted(path.name for path in directory.iterdir()) == ["a.bmp", "b.bmp"]


def test_cache_tolerates_corrupt_or_unwritable_file(directory, monkeypatch):
    expected = read_sizes(directory)
    [file] = (path for path in (directory.parent / "cache").rglob("*") if path.is_file())
    for content in (file.read_bytes()[:-3], b"\x93\x01\x02\x03", b""):
        file.write_bytes(content)
        assert read_sizes(directory) == expected
    monkeypatch.setenv("DAOD_CACHE", str(file / "below a file"))
    assert read_sizes(directory) == expected
