"""`daod calibrate`."""

import json
from typing import TYPE_CHECKING, Any

import click

import daod

from .data_options import data_root_option, map_option
from .detector_options import (
    build_precision_option,
    device_option,
    drop_unset_options,
    size_option,
    tile_option,
)

if TYPE_CHECKING:
    from daod.api.calibrate import Calibration


@click.command("calibrate")
@click.argument("run")
@click.option(
    "--data", required=True, metavar="DATA", help="Labelled target images, sampled at random."
)
@click.option(
    "--min-precision",
    type=float,
    metavar="FRACTION",
    help="The required precision of each class, at IoU 0.5.  [default: 0.9]",
)
@click.option(
    "--confidence",
    type=float,
    metavar="FRACTION",
    help="The confidence level of the bound on the precision.  [default: 0.95]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@map_option
@size_option
@tile_option
@build_precision_option("fp32")
@device_option
@data_root_option
def command(as_json: bool, mapping: dict[str, str], **options: Any) -> None:
    """Calibrate score thresholds for a required precision.

    The thresholds are stored in the run, one per class. `daod predict` and `daod export` use them.

    \b
    Examples:
      daod calibrate runs/daf-1 --data night_labelled/
      daod calibrate runs/daf-1 --data night_labelled/ --min-precision 0.8 --json
    """
    calibration = daod.calibrate(**drop_unset_options({"map": mapping, **options}))
    if as_json:
        click.echo(json.dumps(calibration.to_dict()))
    else:
        _print_calibration(calibration)


def _print_calibration(calibration: "Calibration") -> None:
    from daod.reporting.tables import print_metrics

    rows: dict[str, dict[str, float | str]] = {}
    for name, result in calibration.classes.items():
        rows[name] = {
            "threshold": f"{result.threshold:.4f}",
            "precision": "-" if result.precision is None else 100 * result.precision,
            "recall": "-" if result.recall is None else 100 * result.recall,
            "objects": result.object_count,
            "status": result.status.replace("_", " "),
        }
    title = (
        f"Thresholds for {100 * calibration.min_precision:g}% precision at "
        f"{100 * calibration.confidence:g}% confidence, from {calibration.image_count} images"
    )
    print_metrics(title, rows)
    click.echo(f"Thresholds: {calibration.file}")
