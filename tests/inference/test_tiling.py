"""Tiling, with a detector of coloured rectangles whose true boxes are known."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn
from torchvision.ops import box_iou

from daod.data import Dataset, Kind, Record
from daod.detector import BaseDetectorConfig, Detector, SourceStatistics
from daod.detector.limits import set_max_detections
from daod.detector.structures import Features, PaddedDetections
from daod.detector.tiling.grid import MIN_OVERLAP, compute_tiles
from daod.detector.tiling.merging import merge_tiles
from daod.detector.tiling.tiler import Tiler
from daod.evaluation.detections import EMPTY_DETECTIONS
from daod.inference.predictor import predict_dataset
from daod.inference.tiling import TiledTeacher, select_dataset_tile_size, write_tiles
from daod.utils.errors import UserError
from tests.inference.support import make_detections


class RectangleDetector(Detector):
    """Finds the red and the green regions with sides of at least 6 input pixels."""

    def __init__(self):
        config = BaseDetectorConfig(backbone="none", size=128, max_size=512)
        super().__init__(config=config, classes=("red", "green"), backbone=nn.Identity())
        self.batch_sizes = []

    def extract_features(self, images, image_sizes):
        self.batch_sizes.append(len(images))
        return Features([images], (1,), image_sizes, images.shape[2:])

    def compute_losses(self, features, targets):
        raise NotImplementedError

    def predict_padded(self, features, *, score_threshold, max_detections):
        table = torch.zeros(len(features.image_sizes), max_detections + 1, 6)
        for image, rows in zip(features.maps[0].numpy(), table, strict=True):
            boxes = [
                (x.start, y.start, x.stop, y.stop, 0.95, channel + 1)
                for channel in (0, 1)
                for y, x in ndimage.find_objects(ndimage.label(image[channel] > 0.5)[0])
                if min(x.stop - x.start, y.stop - y.start) >= 6
            ][:max_detections]
            rows[: len(boxes)] = torch.tensor(boxes).reshape(-1, 6)
        scores = table[..., 4]
        return PaddedDetections(table[..., :4], scores, table[..., 5].long(), (scores > 0).sum(1))


def draw_rectangles(size, boxes):
    """Return an image in which `boxes` are red and green in turn."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        pixels[y1:y2, x1:x2, index % 2] = 255
    return pixels


def make_grid_boxes(size, side, seed=0):
    """Return disjoint squares at random offsets, so that they cross the seams in every way."""
    corners = np.mgrid[0 : size[0] - 100 : 100, 0 : size[1] - 100 : 100].reshape(2, -1).T
    corners = corners + np.random.default_rng(seed).integers(0, 95 - side, corners.shape)
    return np.hstack([corners, corners + side])


def make_dataset(size, path="a.png", boxes=()):
    boxes = np.reshape(boxes, (-1, 4)).astype(float)
    labels, kinds = np.arange(len(boxes)) % 2, np.zeros(len(boxes), np.uint8)
    return Dataset.from_records([Record(Path(path), 0, *size, boxes, labels, kinds)], ["r", "g"])


def set_training_sizes(detector, source_size, target_size=None):
    statistics = SourceStatistics.from_dataset(make_dataset(source_size), 128, 512)
    detector.source_statistics = statistics.with_target(target_size and make_dataset(target_size))


def assert_same_boxes(actual, expected, min_iou=0.8):
    assert len(actual) == len(expected)
    ious = box_iou(torch.as_tensor(actual).float(), torch.as_tensor(expected).float())
    assert ious.amax(0).min() >= min_iou


@pytest.fixture
def detector():
    return RectangleDetector().eval()


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_image_with_overlap(seed):
    width, height, tile_size = np.random.default_rng(seed).integers(32, 700, 3).tolist()
    tiles = compute_tiles((width, height), tile_size)
    is_covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in tiles:
        is_covered[y1:y2, x1:x2] = True
    assert is_covered.all()
    assert [*tiles.min(0)[:2], *tiles.max(0)[2:]] == [0, 0, width, height]
    assert (np.diff(np.unique(tiles[:, 0])) <= (1 - MIN_OVERLAP) * tile_size + 1).all()


@pytest.mark.parametrize(("seed", "side"), [(0, 12), (1, 24), (2, 40), (3, 70)])
def test_each_object_is_detected_once(detector, seed, side):
    boxes = make_grid_boxes((700, 500), side, seed)
    [prediction] = detector.predict(draw_rectangles((700, 500), boxes), tile=128)
    assert_same_boxes(prediction["boxes"], boxes, min_iou=0.9)
    assert prediction.names.count("red") == (len(boxes) + 1) // 2


def test_objects_larger_than_a_tile_are_reassembled(detector):
    boxes = [(20, 30, 880, 44), (100, 100, 520, 480), (700, 90, 712, 690), (300, 300, 320, 320)]
    boxes[1], boxes[2] = boxes[2], boxes[1]  # the square inside the large box has another class
    [prediction] = detector.predict(draw_rectangles((900, 700), boxes), tile=128)
    assert_same_boxes(prediction["boxes"], boxes, min_iou=0.95)


@pytest.mark.parametrize(("part_count", "expected_count"), [(2, 3), (3, 3)])
def test_shrunk_detection_is_added_unless_it_is_a_group_of_objects(part_count, expected_count):
    tiles = compute_tiles((200, 100), 100)
    parts = make_detections(
        *[(10 * x, 20, 10 * x + 8, 28, 0.9, 0) for x in range(1, part_count + 1)]
    )
    whole = make_detections((5, 5, 190, 95, 0.6, 1))
    merged = merge_tiles([parts, EMPTY_DETECTIONS, EMPTY_DETECTIONS], tiles, whole, (200, 100))
    assert len(merged.scores) == expected_count


@pytest.mark.parametrize("training_size", [None, (160, 128)])
@pytest.mark.parametrize("size", [(1400, 1000), (3000, 120)])
def test_auto_finds_objects_that_shrinking_loses(detector, size, training_size):
    if training_size:
        set_training_sizes(detector, training_size)
    boxes = make_grid_boxes(size, 16)
    pixels = draw_rectangles(size, boxes)
    assert len(detector.predict(pixels, tile="off")[0]["boxes"]) == 0
    for image in (pixels, torch.tensor(pixels).permute(2, 0, 1) / 255):
        assert_same_boxes(detector.predict(image)[0]["boxes"], boxes, min_iou=0.7)


def test_auto_finds_objects_in_one_corner(detector):
    boxes = make_grid_boxes((350, 350), 16) + np.array([1000, 600, 1000, 600])
    [prediction] = detector.predict(draw_rectangles((1400, 1000), boxes))
    assert_same_boxes(prediction["boxes"], boxes, min_iou=0.7)


def test_auto_keeps_result_for_large_image_of_large_objects(detector):
    pixels = draw_rectangles((1600, 1200), [(100, 100, 800, 700), (900, 500, 1500, 1100)])
    actual = detector.predict(pixels)
    assert detector.batch_sizes == [1]
    torch.testing.assert_close(actual, detector.predict(pixels, tile="off"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("source_size", "target_size", "is_tiled"),
    [
        ((700, 500), None, False),
        ((160, 128), (700, 500), False),
        ((160, 128), (200, 150), True),
        ((160, 128), (1400, 1000), True),  # such a target's objects were lost in training too
    ],
)
def test_auto_skips_images_like_the_training_images(detector, source_size, target_size, is_tiled):
    set_training_sizes(detector, source_size, target_size)
    detector.predict(draw_rectangles((700, 500), make_grid_boxes((700, 500), 16)))
    assert (sum(detector.batch_sizes) > 1) == is_tiled


def test_limit_and_thresholds_apply_to_merged_detections(detector):
    pixels = draw_rectangles((500, 400), make_grid_boxes((500, 400), 16))
    detector.calibrated_thresholds = {"red": 0.99}
    assert set(detector.predict(pixels, tile=128)[0].names) == {"green"}
    assert len(detector.predict(pixels, tile=128, score_threshold=0.5)[0].names) == 12
    set_max_detections(detector, 5)
    assert len(detector.predict(pixels, tile=128, score_threshold=0.5)[0].names) == 5


def test_prediction_is_a_dict_of_tensors_that_torch_loads(detector):
    [prediction] = detector.predict(draw_rectangles((128, 128), [(0, 0, 9, 9), (20, 20, 40, 40)]))
    assert list(prediction) == ["boxes", "scores", "labels"]
    torch.save(prediction, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded.names == prediction.names == ["red", "green"]


@pytest.mark.parametrize("tile", ["on", 0, -64, 31, 64.5, True, "32"])
def test_invalid_tile_option_is_rejected(detector, tile):
    with pytest.raises(UserError, match="--tile"):
        detector.predict(np.zeros((2700, 2700), np.uint8), tile=tile)


def test_dataset_is_tiled_for_pseudo_labels_and_training(detector, tmp_path):
    class Teacher:
        def predict_dataset(self, dataset):
            return predict_dataset(detector, dataset, tiler=Tiler(detector, "off"), quiet=True)

    size, boxes = (1000, 900), make_grid_boxes((1000, 900), 16)
    Image.fromarray(draw_rectangles(size, boxes)).save(path := tmp_path / "a.png")
    dataset = make_dataset(size, path, boxes)
    tile_size = select_dataset_tile_size(detector, dataset, "fp32")
    [detections] = TiledTeacher(teacher=Teacher(), tile_size=tile_size).predict_dataset(dataset)
    assert_same_boxes(detections.boxes, boxes, min_iou=0.7)

    tiles = write_tiles(dataset, tile_size, tmp_path / "tiles")
    assert (tiles.kinds == Kind.OBJECT).sum() >= len(boxes)
    for record in tiles:
        pixels = np.asarray(Image.open(record.path))
        for box, label in zip(record.boxes.astype(int), record.labels, strict=True):
            assert pixels[box[1] : box[3], box[0] : box[2], label].mean() > 200
