import os
from pathlib import Path

import pytest

# onnxruntime and OpenVINO send usage data unless these are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real datasets beside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_cache(tmp_path_factory):
    """Keep tests, and the commands that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def disable_quantization(monkeypatch):
    """Runs CPU inference in fp32, for a comparison that is tighter than int16's rounding error."""
    monkeypatch.setenv("DAOD_QUANTIZE", "0")
