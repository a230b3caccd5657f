"""`daod select`."""

import json
from typing import Any

import click

import daod

from .data_options import data_root_option
from .detector_options import (
    build_precision_option,
    device_option,
    drop_unset_options,
    size_option,
    tile_option,
)


@click.command("select")
@click.argument("run")
@click.argument("data")
@click.option("--out", required=True, metavar="DIR", help="A new or empty output directory.")
@click.option("--count", type=int, metavar="N", help="The number of images.  [default: 20]")
@click.option(
    "--exclude",
    multiple=True,
    metavar="DATA",
    help="Images that are already labelled. May be repeated.",
)
@click.option(
    "--score-threshold",
    type=float,
    metavar="SCORE",
    help="The minimum score of a pre-annotation.  [default: the calibrated thresholds, or 0.5]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@size_option
@tile_option
@build_precision_option("fp32")
@device_option
@data_root_option
def command(as_json: bool, **options: Any) -> None:
    """Select the unlabelled images to label next.

    Writes copies of them, with pre-annotations that Label Studio and CVAT import.

    \b
    Examples:
      daod select runs/daf-1 night_photos/ --count 20 --out round-1
      daod select runs/daf-1 new_photos/ --exclude round-1/images --out round-2
    """
    selection = daod.select(**drop_unset_options(options))
    if as_json:
        click.echo(json.dumps(selection.to_dict()))
        return
    out = options["out"]
    click.echo(f"Selected {len(selection.images)} of {selection.candidate_count} images: {out}")
    click.echo("Correct the model-labelled boxes in label-studio/ or cvat/, then export them.")
