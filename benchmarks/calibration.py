"""How often a calibrated threshold keeps its precision on held-out images, and its recall.

    python benchmarks/calibration.py RUN DATA [--images 20 40] [--splits 200]

The detector runs once. Each split calibrates on random images of DATA, and tests on the others.
The naive threshold is the lowest that reaches the precision on the calibration images.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import daod
from daod.data.discovery.opening import open_evaluation_dataset
from daod.evaluation.calibration import calibrate_class
from daod.evaluation.scoring import rank_by_class
from daod.evaluation.voc import DetectionCounts, RankedDetections
from daod.inference.predictor import predict_dataset
from daod.pipelines.run_directory import RunDirectory


def select_images(ranking: RankedDetections, indices: np.ndarray) -> RankedDetections:
    is_kept = np.isin(ranking.image_indices, indices)
    return RankedDetections(
        ranking.is_true_positive[is_kept],
        ranking.image_indices[is_kept],
        ranking.gt_image_indices[np.isin(ranking.gt_image_indices, indices)],
        ranking.scores[is_kept],
    )


def find_naive_threshold(ranking: RankedDetections, min_precision: float) -> float:
    is_precise = ranking.compute_precision_envelope() >= min_precision
    return float(ranking.scores[is_precise].min(initial=1))


def format_results(results: Sequence[DetectionCounts], min_precision: float) -> str:
    """Summarize held-out results. A threshold that keeps no detection counts as a failure."""
    if not results:
        return "-"
    held_count = sum((counts.precision or 0) >= min_precision for counts in results)
    recall = np.mean([counts.recall or 0 for counts in results])
    return f"{held_count}/{len(results)}, recall {100 * recall:.0f}"


def print_rows(
    rankings: dict[str, RankedDetections], image_count: int, options: argparse.Namespace
) -> None:
    print("| class | images | held: certified | provisional | all | naive | images needed |")
    print("|---|---|---|---|---|---|---|")
    for name, ranking in rankings.items():
        for sample_size in options.images:
            rng = np.random.default_rng(options.seed)
            results, estimates = defaultdict(list), []
            for _ in range(options.splits):
                indices = np.split(rng.permutation(image_count), [sample_size])
                sample, held_out = (select_images(ranking, part) for part in indices)
                calibration = calibrate_class(sample, sample_size, options.min_precision)
                counts = held_out.count_at_threshold(calibration.threshold)
                kind = "certified" if calibration.status == "certified" else "provisional"
                results[kind].append(counts)
                results["all"].append(counts)
                naive_threshold = find_naive_threshold(sample, options.min_precision)
                results["naive"].append(held_out.count_at_threshold(naive_threshold))
                estimates += filter(None, [calibration.images_needed])
            kinds = "certified", "provisional", "all", "naive"
            cells = [format_results(results[kind], options.min_precision) for kind in kinds]
            estimate = f"{np.median(estimates):.0f}" if estimates else "-"
            print(f"| {name} | {sample_size} | {' | '.join(cells)} | {estimate} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--images", type=int, nargs="+", default=[20, 40])
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--min-precision", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    detector = daod.load(options.run, "auto")
    dataset = open_evaluation_dataset([options.data], None)
    dataset = dataset.with_classes(None, RunDirectory(options.run).read_config().map)
    rankings = rank_by_class(dataset, predict_dataset(detector, dataset), detector.classes)
    print_rows(rankings, len(dataset), options)


if __name__ == "__main__":
    main()
