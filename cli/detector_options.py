"""Options shared by the commands that run a detector."""

from collections.abc import Callable
from typing import Any

import click

device_option = click.option(
    "--device", metavar="D", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"
)
size_option = click.option(
    "--size",
    type=int,
    metavar="PX",
    help="The shorter side to which an image or a tile is resized.  [default: the model's]",
)
tile_option = click.option(
    "--tile",
    metavar="auto|off|PX",
    help="Predict on overlapping tiles with sides of PX image pixels. auto tiles an image if "
    "shrinking it would lose its objects.  [default: auto]",
)
metric_option = click.option(
    "--metric",
    type=click.Choice(["coco", "voc07", "voc"]),
    help="The AP protocol.  [default: the benchmark's, or coco]",
)


def build_precision_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16", "fp16"]),
        help=f"auto is 16-bit on hardware with native support.  [default: {default}]",
    )


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user set, so that defaults are defined only in the API."""
    return {name: value for name, value in options.items() if value not in (None, (), {})}
