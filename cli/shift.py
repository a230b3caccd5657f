"""`daod shift`."""

from typing import Any

import click

import daod

from .data_options import data_root_option
from .detector_options import build_precision_option, device_option, drop_unset_options
from .settings_options import domain_options, merge_set_options, preset_options


@click.command("shift")
@domain_options
@click.option(
    "--out", metavar="DIR", help="Output directory.  [default: runs/shifts-HASH, as in train]"
)
@click.option(
    "--shifter",
    "shifters",
    multiple=True,
    metavar="NAME",
    help="An image translator: colour, reconstruction or both. May be repeated.  [default: all]",
)
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Training steps per translator.")
@preset_options
@build_precision_option("auto")
@device_option
@data_root_option
def command(set_options: list[dict[str, Any]], **options: Any) -> None:
    """Translate the source images to the target's style, for --method divmatch.

    It trains the image translators ("domain shifters") of Diversify and Match, applies them at full
    resolution and draws a contact sheet. A second run skips the finished work.

    \b
    Examples:
      daod shift --src cityscapes --tgt foggy
      daod shift --src day/data.yaml --tgt night_photos/ --out shifts --set shift.network.blocks=6
    """
    daod.shift(**merge_set_options(set_options, drop_unset_options(options)))
