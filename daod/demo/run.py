"""Trains two detectors from scratch on clear scenes, and evaluates them on foggy scenes."""

import logging
import os
import shlex
from pathlib import Path

from daod.api.train import train
from daod.demo.scenes import write_scenes
from daod.evaluation import Scores
from daod.pipelines.run_directory import RunDirectory
from daod.reporting import write_report
from daod.runtime.device import resolve_device
from daod.utils.progress import console_output

_DEFAULT_STEPS = 1200
_METHOD_BY_RUN_NAME = {"unadapted": "source", "adapted": "daf"}

logger = logging.getLogger(__name__)


def run_demo(
    out: str | os.PathLike[str] = "demo", *, steps: int = _DEFAULT_STEPS, device: str = "auto"
) -> dict[str, float]:
    """Write a synthetic dataset, an unadapted run, an adapted run and a report to `out`.

    Args:
        out: the output directory. Unfinished runs in it are resumed.
        steps: the number of training steps of each run.
        device: as for `daod.train`.

    Returns:
        The AP50 on the foggy validation split, by run name.
    """
    output_directory = Path(out)
    data_root = output_directory / "data"
    run_directories = {name: output_directory / name for name in _METHOD_BY_RUN_NAME}
    resolve_device(device)  # rejects an invalid device before any file is written
    with console_output(quiet=False), RunDirectory(output_directory).lock():
        logger.info("Generating clear and foggy synthetic street scenes in %s", data_root)
        write_scenes(data_root, train=200, val=60)
        for name, method in _METHOD_BY_RUN_NAME.items():
            logger.info("")
            logger.info("Training the %s detector", name)
            train(
                "cityscapes",
                "foggy,beta=0.01",
                out=run_directories[name],
                resume=True,
                report=False,
                data_root=data_root,
                method=method,
                model="tiny-fpn",
                preset="fast",
                steps=steps,
                size=128,
                device=device,
                optimizer={"lr": 2e-3},
            )
        report = write_report(
            list(run_directories.values()),
            out=output_directory / "report.html",
            metric="voc",
            device=device,
            quiet=True,
        )
        scores = {name: report.scores[directory] for name, directory in run_directories.items()}
        _log_summary(scores, report.path, data_root)
    return {name: run_scores.ap50 for name, run_scores in scores.items()}


def _log_summary(scores: dict[str, Scores], report_path: Path, data_root: Path) -> None:
    logger.info("")
    logger.info("AP50 on the foggy validation split (no foggy labels were used for training):")
    for name, method in _METHOD_BY_RUN_NAME.items():
        logger.info("  %-9s %-8s %5.1f", name, f"({method})", scores[name].ap50)
    logger.info("Protocol: %s", scores["adapted"].protocol)
    logger.info("The data is synthetic: these scores do not predict accuracy on real images.")
    logger.info("Report: %s", report_path)
    quoted_root = shlex.quote(str(data_root))
    logger.info("Next: daod train --src cityscapes --tgt foggy --data-root %s", quoted_root)
