"""`daod demo`."""

from typing import Any

import click

import daod

from .detector_options import device_option, drop_unset_options


@click.command("demo")
@click.option(
    "--out", metavar="DIR", help="Output directory for the data and runs.  [default: demo]"
)
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Training steps per detector.")
@device_option
def command(**options: Any) -> None:
    """Adapt a small detector from clear to foggy synthetic streets.

    It needs no network and takes a few minutes on two cores. An interrupted demo resumes if it is
    run again with the same --out.

    \b
    Example:
      daod demo --out demo
    """
    daod.run_demo(**drop_unset_options(options))
