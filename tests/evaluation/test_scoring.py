"""`score` and `print_scores`, on small cases with analytically known results."""

import json
import subprocess
import sys

import pytest

from daod.data import ANY_CLASS, Kind
from daod.evaluation import METRICS, Scores, print_scores, score
from daod.utils.errors import UserError

BOX, REGION, REGION_CORNER = (0, 0, 10, 10), (100, 100, 200, 200), (100, 100, 110, 110)
CAR = (*BOX, 0, Kind.OBJECT)


@pytest.fixture(params=METRICS)
def metric(request):
    return request.param


@pytest.fixture
def evaluate(build_dataset, build_detections, metric):
    def evaluate(ground_truth, predictions, classes=("car",), dataset_classes=None, **attributes):
        dataset = build_dataset(ground_truth, dataset_classes or classes, **attributes)
        return score(dataset, build_detections(predictions), classes, metric=metric)

    return evaluate


def test_score_is_zero_without_detections(evaluate):
    assert evaluate([[CAR], []], [[], []]).per_class == {"car": 0}


def test_score_counts_false_positives_on_empty_images(evaluate):
    assert evaluate([[CAR], []], [[(*BOX, 0, 0.5)], [(*BOX, 0, 0.9)]]).ap50 == pytest.approx(50)


@pytest.mark.parametrize(
    ("label", "kind", "box", "expected"),
    [
        (0, Kind.DIFFICULT, REGION, 100),
        (0, Kind.DIFFICULT, REGION_CORNER, 100 / 3),  # inside the region, at IoU 0.01
        (0, Kind.CROWD, REGION_CORNER, 100),
        (0, Kind.CROWD, (94, 100, 104, 110), 100 / 3),  # 40% inside the region
        (1, Kind.CROWD, REGION_CORNER, 100 / 3),
        (1, Kind.DIFFICULT, REGION, 100 / 3),
        (ANY_CLASS, Kind.CROWD, REGION_CORNER, 100),
        (ANY_CLASS, Kind.DIFFICULT, REGION, 100),
    ],
)
def test_ignore_region_matches_multiple_detections(evaluate, label, kind, box, expected):
    predictions = [(*box, 0, 0.9), (*box, 0, 0.8), (*BOX, 0, 0.7)]
    scores = evaluate([[CAR, (*REGION, label, kind)]], [predictions], ("car", "bus"))
    assert scores.per_class == {"car": pytest.approx(expected)}


def test_score_matches_object_inside_crowd_region(evaluate):
    ground_truth = [(*REGION, 0, Kind.CROWD), (*REGION_CORNER, 0, Kind.OBJECT)]
    assert evaluate([ground_truth], [[(100, 100, 110, 108, 0, 0.9)]]).ap50 == pytest.approx(100)


def test_score_matches_classes_by_name_and_reports_excluded(evaluate):
    ground_truth = [
        (*BOX, 2, Kind.OBJECT),
        (*REGION, 0, Kind.OBJECT),
        (*REGION_CORNER, 1, Kind.DIFFICULT),
    ]
    predictions = [(*BOX, 0, 0.5), (*REGION, 1, 0.9), (*REGION, 2, 0.9)]
    scores = evaluate(
        [ground_truth], [predictions], ("CAR", "tram", "bus"), ("truck", "bus", "Car")
    )
    assert scores.per_class == {"Car": pytest.approx(100)}
    assert scores.ap50 == pytest.approx(100)
    assert scores.notes == (
        "Excluded classes that are not in the dataset: tram.",
        "Excluded classes that are not in the detector: truck.",
        "Excluded classes without ground-truth objects: bus.",
    )


@pytest.mark.parametrize(
    ("ground_truth", "options", "message"),
    [
        ([CAR], {"dataset_classes": ["auto"]}, r"\(car\).*\(auto\).*--map"),
        ([], {"labelled": False}, "no labels.*--map"),
        ([], {}, "no objects.*--map"),
    ],
)
def test_score_rejects_dataset_without_evaluable_classes(evaluate, ground_truth, options, message):
    with pytest.raises(UserError, match=message):
        evaluate([ground_truth], [[]], **options)


@pytest.mark.parametrize("predictions", [[], [[(*BOX, 1, 0.5)]], [[(*BOX, -1, 0.5)]]])
def test_score_rejects_wrong_length_and_invalid_labels(evaluate, predictions):
    with pytest.raises(ValueError, match=r"images|indices"):
        evaluate([[CAR]], predictions)


def test_score_separates_classes_that_differ_in_case(evaluate):
    boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(4)]
    ground_truth = [(*box, label, Kind.OBJECT) for label, box in enumerate(boxes)]
    # K, Q and q are classified correctly; k is misclassified as K.
    predictions = [(*box, label, 0.9) for box, label in zip(boxes[:2], (3, 2), strict=True)]
    predictions += [(*boxes[2], 3, 0.5), (*boxes[3], 0, 0.5)]
    scores = evaluate([ground_truth], [predictions], ("q", "k", "Q", "K"), ("K", "Q", "k", "q"))
    assert scores.per_class == pytest.approx({"K": 100, "Q": 100, "k": 0, "q": 100})


@pytest.mark.parametrize("object_count", [100, 101, 2000])
def test_score_is_100_for_exact_detections_at_any_density(evaluate, metric, object_count):
    boxes = [(10 * index, 0, 10 * index + 10, 10, 0) for index in range(object_count)]
    scores = evaluate([[(*box, Kind.OBJECT) for box in boxes]], [[(*box, 0.5) for box in boxes]])
    assert scores.ap50 == pytest.approx(100)
    if metric == "coco":
        limit = "100" if object_count == 100 else "all"
        assert scores.protocol.endswith(f"; {limit} detections per image and class")


@pytest.mark.parametrize(("name", "expected"), [("coco", 5100 / 101), ("voc", 50)])
def test_score_applies_and_reports_max_detections(build_dataset, build_detections, name, expected):
    boxes = [(10 * index, 0, 10 * index + 10, 10, 0) for index in range(8)]
    dataset = build_dataset([[(*box, Kind.OBJECT) for box in boxes]])
    detections = build_detections([[(*box, 0.5) for box in boxes]])
    scores = score(dataset, detections, ["car"], metric=name, max_detections=4)
    assert scores.ap50 == pytest.approx(expected)
    assert scores.protocol.endswith("; 4 detections per image and class")
    assert "--max-detections 4" in scores.notes[0]
    with pytest.raises(UserError, match="--max-detections is 0"):
        score(dataset, detections, ["car"], metric=name, max_detections=0)


def test_score_prints_nothing_and_serializes_to_json(evaluate, metric, capsys):
    scores = evaluate([[CAR], []], [[(0, 0, 10, 7.2, 0, 0.5)], []], name="roads", split="val")
    assert capsys.readouterr().out == ""
    fields = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    limit = "; 100 detections per image and class" if metric == "coco" else ""
    assert fields.pop("protocol") == f"{METRICS[metric].title}; roads:val, 2 images{limit}"
    assert fields.pop("per_class") == {"car": pytest.approx(100)}
    assert fields.pop("notes") == []
    coco = {"ap": 50, "ap75": 0} if metric == "coco" else {}
    assert fields == pytest.approx({"ap50": 100} | coco)


def test_score_resolves_metric(build_dataset, build_detections):
    arguments = build_dataset([[CAR]], metric="voc07"), build_detections([[]]), ["car"]
    assert score(*arguments).protocol.startswith("VOC07")
    assert score(*arguments, metric="voc").protocol.startswith("VOC all-point")
    with pytest.raises(UserError, match="Did you mean 'coco'"):
        score(*arguments, metric="cocco")


def test_evaluation_imports_neither_torch_nor_pycocotools():
    code = "import sys, daod.evaluation; sys.exit(bool({'torch', 'pycocotools'} & {*sys.modules}))"
    subprocess.check_call([sys.executable, "-c", code])


def test_print_scores_escapes_markup_and_control_characters(capsys):
    name = "[red]x[/b]:car:\x1b[2J"
    print_scores(
        Scores(ap50=12.34, ap=5, ap75=6, per_class={name: 56.78}, protocol=name, notes=(name,))
    )
    output = capsys.readouterr().out
    assert output.count(r"[red]x[/b]:car:\x1b[2J") == 3
    assert all(text in output for text in ("12.3", "56.8", "AP 5.0, AP75 6.0"))
