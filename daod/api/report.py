"""`daod.report`: one page that shows whether adaptation worked."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from daod.api.arguments import resolve_runs
from daod.reporting import write_report
from daod.utils.progress import console_output
from daod.utils.settings import PathLike

logger = logging.getLogger(__name__)


def report(
    runs: PathLike | Sequence[PathLike] = (),
    data: PathLike | None = None,
    *,
    out: PathLike | None = None,
    src: PathLike | None = None,
    metric: str | None = None,
    data_root: PathLike | None = None,
    device: str | torch.device = "auto",
    quiet: bool = False,
) -> Path:
    """Write a self-contained HTML page on finished `runs`, by default the latest. Returns its path.

    The baseline is the first source-only run among them, or else the baseline inside a
    self-training run. A run with `init` is also compared with that model. If data is missing and
    the page would lose content that the one at `out` has, it is written to NAME-partial.html.

    Args:
        data: target images, labelled or not; by default those that `daod.evaluate` uses for the
            first adapted run.
        out: an .html file, or a directory for report.html; by default the first adapted run.
        src: source images for the feature plot; by default that run's source.
    """
    with console_output(quiet=quiet):
        result = write_report(
            resolve_runs(runs),
            data,
            out=out,
            src=src,
            metric=metric,
            data_root=data_root,
            device=device,
        )
        for line in result.summary:
            logger.info("%s", line)
        return result.path
