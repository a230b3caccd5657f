"""`daod analyze`."""

from typing import Any

import click

import daod

from .data_options import data_root_option
from .detector_options import device_option, drop_unset_options, metric_option


@click.command("analyze")
@click.argument("runs", nargs=-1)
@click.option(
    "--data",
    metavar="DATA",
    help="The labelled dataset to evaluate on.  [default: the first run's target]",
)
@click.option(
    "--study",
    "studies",
    multiple=True,
    metavar="NAME",
    help="ap, errors-daf, errors-divmatch, stages or scale. May be repeated.  [default: all]",
)
@click.option(
    "--size",
    "sizes",
    multiple=True,
    type=click.IntRange(32, 16384),
    metavar="PX",
    help="A shorter side for the scale study. May be repeated.  [default: 0.5x to 2x]",
)
@click.option(
    "--out", metavar="DIR", help="Output directory.  [default: the first run's analysis/]"
)
@metric_option
@device_option
@data_root_option
def command(**options: Any) -> None:
    """Analyze the errors of runs, in tables and plots.

    \b
    Examples:
      daod analyze
      daod analyze runs/source-1 runs/daf-1 --study errors-daf --study stages --out plots
    """
    daod.analyze(**drop_unset_options(options))
