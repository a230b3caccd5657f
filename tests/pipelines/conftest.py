import pytest

from tests import support


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return support.write_test_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def trained_run(data_root, tmp_path_factory):
    """A run that is overfitted to its few training images."""
    settings = {"method": "source", "steps": 150, "size": 96, "optimizer": {"lr": 3e-3}}
    return support.train_tiny_run(data_root, tmp_path_factory.mktemp("trained"), **settings)
