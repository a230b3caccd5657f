"""`daod inspect`."""

import json
from pathlib import Path
from typing import Any

import click

import daod

from .data_options import classes_option, data_root_option, map_option


@click.command("inspect")
@click.argument("data")
@click.argument("target", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--sheet",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw labelled samples into this .jpg or .png file.",
)
@classes_option
@map_option
@data_root_option
def command(
    data: str,
    target: str | None,
    as_json: bool,
    sheet: Path | None,
    mapping: dict[str, str],
    **options: Any,
) -> None:
    """Validate a dataset and print its statistics. With a TARGET, compare the two.

    DATA is a benchmark name or a path, with an optional :SPLIT and options such as ,images=DIR.

    \b
    Examples:
      daod inspect export/ --sheet samples.jpg
      daod inspect labels.json,images=photos/
      daod inspect cityscapes bdd100k:val,timeofday=night
    """
    statistics = daod.inspect(data, target, sheet=sheet, map=mapping, quiet=as_json, **options)
    if as_json:
        click.echo(json.dumps(statistics))
    elif sheet:
        click.echo(f"Wrote {sheet}")
