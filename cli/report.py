"""`daod report`."""

from typing import Any

import click

import daod

from .data_options import data_root_option
from .detector_options import device_option, drop_unset_options, metric_option


@click.command("report")
@click.argument("runs", nargs=-1)
@click.option(
    "--data", metavar="DATA", help="Target images, labelled or not.  [default: the run's target]"
)
@click.option(
    "--src", metavar="DATA", help="Source images for the feature plot.  [default: the run's source]"
)
@click.option(
    "--out", metavar="PATH", help="An .html file or a directory.  [default: the first adapted run]"
)
@metric_option
@device_option
@data_root_option
def command(**options: Any) -> None:
    """Write one HTML page that shows whether adaptation worked.

    It covers the latest run unless others are passed. A source-only run among them is the
    baseline, and a run with --init is also compared with its initial model.

    \b
    Examples:
      daod report
      daod report runs/source-1 runs/daf-1 --out comparison.html
      daod report runs/daf-1 --data night/data.yaml:test
    """
    daod.report(**drop_unset_options(options))
