"""`daod eval`."""

import json
from typing import Any

import click

import daod

from .data_options import classes_option, data_root_option, map_option
from .detector_options import (
    build_precision_option,
    device_option,
    drop_unset_options,
    metric_option,
    size_option,
    tile_option,
)


@click.command("eval")
@click.argument("run", required=False)
@click.option(
    "--data",
    metavar="DATA",
    help="The labelled dataset to evaluate on.  [default: the run's target]",
)
@click.option("--detections", metavar="FILE", help="Evaluate a COCO results file, not a run.")
@metric_option
@size_option
@tile_option
@click.option(
    "--max-detections",
    type=click.IntRange(min=1),
    metavar="N",
    help="A fixed limit on detections per image.  [default: from the dataset's object counts]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@classes_option
@map_option
@build_precision_option("fp32")
@device_option
@data_root_option
def command(as_json: bool, mapping: dict[str, str], **options: Any) -> None:
    """Evaluate a run, by default the latest, on a validation split.

    \b
    Examples:
      daod eval
      daod eval runs/daf-1 --data night/data.yaml:test --json
      daod eval --data instances_val.json --detections results.json
    """
    from daod.evaluation import print_scores
    from daod.utils.progress import console_output, is_quiet

    with console_output(quiet=False):
        scores = daod.evaluate(**drop_unset_options({"map": mapping, **options}))
        if is_quiet():  # under torchrun every rank gets the scores, and rank 0 prints them
            return
    if as_json:
        click.echo(json.dumps(scores.to_dict()))
    else:
        print_scores(scores)
