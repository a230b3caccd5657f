"""The domain slices of a batch."""

import pytest
import torch

from tests import support


@pytest.fixture
def batch():
    return support.make_batch(4, 2, domains=("src", "tgt", "look"))


def test_select_domains_returns_named_images(batch):
    selected = batch.select_domains("tgt", "look")
    assert selected.domains == ("tgt", "look")
    assert torch.equal(selected.images, batch.images[2:])
    assert batch.compute_domain_indices().tolist() == [0, 0, 1, 1, 2, 2]


def test_select_domains_rejects_nonconsecutive_domains(batch):
    with pytest.raises(ValueError, match="not consecutive"):
        batch.select_domains("src", "look")


def test_split_images_takes_one_image_per_domain(batch):
    _, micro_batch = batch.split_images()
    assert micro_batch.domains == batch.domains
    assert torch.equal(micro_batch.select_domains("tgt").images, batch.images[3:4])
