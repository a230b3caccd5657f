"""Atomic file writes."""

import pytest

from daod import UserError
from daod.utils.file_io import write_atomically


def test_write_atomically_keeps_old_file_after_error(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")

    def write_and_fail():
        with write_atomically(path, "Retry.") as temporary_path:
            temporary_path.write_text("new")
            raise OSError("disk full")

    with pytest.raises(UserError, match=r"disk full\. Retry\."):
        write_and_fail()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_atomically_isolates_concurrent_writers(tmp_path):
    path = tmp_path / "file"
    with write_atomically(path, concurrent=True) as outer_path:
        outer_path.write_text("outer")
        with write_atomically(path, concurrent=True) as inner_path:
            inner_path.write_text("inner")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["outer"]
