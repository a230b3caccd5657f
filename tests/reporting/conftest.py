import pytest

from tests import support


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """A directory with data/, and the runs source/ and daf/."""
    directory = tmp_path_factory.mktemp("trained")
    root = support.write_test_scenes(directory / "data")
    for method in ("source", "daf"):
        support.train_tiny_run(root, directory / method, method=method, val="foggy")
    return directory
