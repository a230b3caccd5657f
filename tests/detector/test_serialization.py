"""The model file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from daod import UserError
from daod.data import Dataset, Kind, Record
from daod.detector import MODELS, SourceStatistics
from daod.detector.serialization import load_detector, save_detector
from daod.runtime.tensor_io import read_tensors, write_tensors
from tests import support


@pytest.fixture
def model_file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("model", MODELS)
def test_load_detector_restores_outputs_and_preserves_rng_state(model_file, model):
    detector = support.build_test_detector(model, width=32, score_threshold=0.0).eval()
    save_detector(detector, model_file)
    batch = support.make_batch(1)
    rng_state = torch.get_rng_state()
    loaded = load_detector(model_file)
    assert torch.equal(torch.get_rng_state(), rng_state)
    with torch.no_grad():
        actual = loaded(batch.images, batch.image_sizes)
        expected = detector(batch.images, batch.image_sizes)
    assert_close(actual, expected, rtol=0, atol=0)


def test_load_detector_reads_untagged_config_as_faster_rcnn(model_file):
    save_detector(support.build_test_detector(), model_file)
    state_dict, metadata = read_tensors(model_file)
    assert metadata["detector"].pop("family") == "faster_rcnn"
    write_tensors(model_file, state_dict, metadata)
    loaded = load_detector(model_file)
    assert loaded.config == MODELS["tiny-fpn"]
    assert loaded.source_statistics is None


def test_load_detector_rejects_unknown_family(model_file):
    save_detector(support.build_test_detector(), model_file)
    state_dict, metadata = read_tensors(model_file)
    metadata["detector"]["family"] = "detr"
    write_tensors(model_file, state_dict, metadata)
    with pytest.raises(UserError, match="Unknown detector family 'detr'"):
        load_detector(model_file)


def test_model_file_stores_source_statistics(model_file):
    boxes = np.array([[0.0, 0, side, side] for side in (20, 40, 60, 99)])
    kinds = np.array([Kind.OBJECT] * 3 + [Kind.CROWD], np.uint8)
    record = Record(Path("a.png"), 0, 200, 100, boxes, np.zeros(4, np.int64), kinds)
    detector = support.build_test_detector()
    detector.source_statistics = SourceStatistics.from_dataset(
        Dataset.from_records([record], ["a", "b"]), size=50, max_size=200
    )
    save_detector(detector, model_file)
    statistics = load_detector(model_file).source_statistics
    assert (statistics.image_count, statistics.object_counts) == (1, (3, 0))
    assert statistics.size_quantiles == (pytest.approx((12, 15, 20, 25, 28)), ())
