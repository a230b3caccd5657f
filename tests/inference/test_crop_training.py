"""Fitting the crop classifier."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import box_iou

from daod.data import Dataset, Record
from daod.detector.ensemble.building import build_ensemble
from daod.detector.ensemble.crop_classifier import CropClassifier
from daod.inference import crop_training
from tests.detector.test_ensemble import CLASSIFIER, build_member

BOX = np.array([[20.0, 10, 60, 50]])


def write_squares(directory, count):
    """Write grey images with a square that is red for class 0 and blue for class 1."""
    records = []
    for index in range(count):
        image, label = Image.new("RGB", (128, 80), "grey"), index % 2
        image.paste(("red", "blue")[label], (20, 10, 60, 50))
        image.save(path := directory / f"{index}.png")
        records.append(Record(path, index, 128, 80, BOX, np.array([label]), np.zeros(1, "u1")))
    return Dataset.from_records(records, ["red", "blue"])


def test_background_crops_do_not_overlap_objects(tmp_path):
    crops = crop_training.sample_crops(write_squares(tmp_path, 40), seed=0)
    ious = box_iou(torch.tensor(crops.boxes), torch.tensor(BOX))[:, 0].numpy()
    assert np.bincount(crops.labels)[1:].tolist() == [20, 20]
    assert 0 < ious[crops.labels == 0].max() < 0.3


def test_logistic_regression_reaches_a_stationary_point():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 4, generator=generator)
    labels = torch.randint(3, (60,), generator=generator)
    with torch.no_grad():
        weights = crop_training.fit_logistic_regression(features, labels, 3)
    inputs = F.pad(features, (0, 1), value=1)
    residuals = (inputs @ weights.T).softmax(1) - F.one_hot(labels)
    assert (residuals.T @ inputs / 60).abs().max() < 1e-3


def test_fitted_classifier_names_the_source_objects(tmp_path):
    torch.manual_seed(0)
    source = write_squares(tmp_path, 16)
    classifier = CropClassifier(config=CLASSIFIER, class_count=2, weights="random")
    ensemble = build_ensemble([build_member()], source.classes)
    crop_training.fit_crop_classifier(classifier, ensemble, source, seed=0, precision="fp32")
    features, labels = crop_training.extract_box_features(classifier, ensemble, source, "fp32")
    assert classifier.head(features).argmax(1).tolist() == (labels + 1).tolist()


def test_class_confusion_ignores_unknown_classes():
    class_scores = torch.tensor([[0.9, 0.1, 0], [0, 0.3, 0.6]])
    assert round(crop_training.compute_class_confusion(class_scores), 6) == 0.3
