from pathlib import Path

import pytest

from daod.detector.serialization import save_detector
from tests import support


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """An untrained detector, in a new current directory."""
    monkeypatch.chdir(tmp_path)
    detector = support.build_test_detector(classes=("véhicule", "no"))
    detector.config = detector.config.with_size(64)
    save_detector(detector, file := Path("model.safetensors"))
    return file
