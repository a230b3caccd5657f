"""`DomainSampler` and `iterate_batches`."""

import numpy as np
import pytest
import torch
from PIL import Image

from daod import UserError
from daod.data import Dataset, Kind, Record
from daod.dataloading import image_cache
from daod.dataloading.geometric import AUGMENTATIONS
from daod.dataloading.sampler import DomainSampler, iterate_batches


@pytest.fixture
def dataset(tmp_path):
    records = []
    for index in range(7):
        path, size = tmp_path / f"{index}.png", (100 + 20 * index, 80)
        Image.effect_noise(size, 60).save(path)
        boxes = np.array([[10.0, 10, 50, 50]] * 3)[: index % 4]
        kinds = np.array([Kind.OBJECT, Kind.DIFFICULT, Kind.CROWD], np.uint8)[: index % 4]
        records.append(Record(path, index, *size, boxes, np.ones(index % 4, np.int64), kinds))
    return Dataset.from_records(records, ["a", "b"])


def build_sampler(dataset, augment="flip", domain=0):
    augmentation = AUGMENTATIONS[augment]
    return DomainSampler(
        name=f"domain{domain}",
        dataset=dataset,
        size=40,
        max_size=160,
        augmentation=augmentation,
        seed=(0, domain),
    )


def test_sampler_visits_each_image_per_epoch_and_shuffles_domains_independently(dataset):
    samplers = [build_sampler(dataset, domain=0), build_sampler(dataset, domain=1)]
    names = np.array(
        [[path.stem for path in paths] for _, paths in iterate_batches({0: samplers}, 1, range(14))]
    )
    epochs = [tuple(epoch) for domain in names.T for epoch in (domain[:7], domain[7:])]
    assert all(sorted(order) == list("0123456") for order in epochs)
    assert len(set(epochs)) == 4


def test_batch_labels_start_at_one_and_mark_ignore_regions(dataset):
    batch, _ = next(iterate_batches({0: [build_sampler(dataset[3:4])]}, 1, range(1)))
    assert batch.labels[0, :4].tolist() == [2, -1, -1, 0]
    assert batch.image_sizes.tolist() == [[40, 80]]
    assert batch.domains == ("domain0",)
    assert batch.images.shape == (1, 3, 64, 96)
    assert batch.boxes[0, 0].tolist() in ([5, 5, 25, 25], [55, 5, 75, 25])


def test_batch_depends_only_on_step(dataset, monkeypatch):
    *_, (expected, _) = iterate_batches({0: [build_sampler(dataset, "strong")]}, 3, range(6))
    monkeypatch.setattr(image_cache, "MEMORY_BYTES", 0)
    actual, _ = next(iterate_batches({0: [build_sampler(dataset, "strong")]}, 3, range(5, 6)))
    assert all(map(torch.equal, actual.tensors, expected.tensors))


def test_sampler_skips_truncated_image_with_one_warning(dataset, caplog):
    truncated_path = dataset[2].path
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    sampler = build_sampler(dataset)
    assert truncated_path not in [sampler(position)[1] for position in range(21)]
    assert caplog.text.count("Training skips this image") == 1
    with pytest.raises(UserError, match=r"2\.png"):
        build_sampler(dataset[2:3])(0)
