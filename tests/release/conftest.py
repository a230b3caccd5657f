import json
import lzma
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("format1")


def unpack_fixtures(root):
    """Restore in `root` the data and the run directories that make_fixtures.py packed."""
    for path in FIXTURES.rglob("*"):
        if path.is_dir():
            continue
        content, destination = path.read_bytes(), root / path.relative_to(FIXTURES)
        if path.suffix == ".xz":
            content, destination = lzma.decompress(content), destination.with_suffix("")
        elif path.suffix in (".toml", ".json"):
            content = content.replace(b"${ROOT}", bytes(root))
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(content)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with data/ and runs/ as the release left them."""
    unpack_fixtures(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def settings():
    """The arguments of `daod.train` that started each run."""
    return json.loads((FIXTURES / "settings.json").read_text())


@pytest.fixture
def expected():
    """Results that the release computed from the stored runs."""
    return json.loads((FIXTURES / "expected.json").read_text())
