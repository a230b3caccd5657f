"""`daod reproduce`."""

from typing import Any

import click

import daod

from .data_options import classes_option, data_root_option, map_option
from .detector_options import build_precision_option, device_option, drop_unset_options
from .settings_options import domain_options, merge_set_options, model_options, preset_options


@click.command("reproduce")
@click.argument("names", metavar="[TABLE]...", nargs=-1)
@click.option(
    "--row", "rows", multiple=True, metavar="NAME", help="A row to train.  [default: all]"
)
@click.option("--out", metavar="DIR", help="Output directory.  [default: runs/reproduce]")
@domain_options
@click.option(
    "--val", metavar="DATA", help="The labelled dataset to evaluate on.  [default: the target's]"
)
@classes_option
@map_option
@preset_options
@model_options
@build_precision_option("auto")
@device_option
@data_root_option
def command(
    names: tuple[str, ...],
    set_options: list[dict[str, Any]],
    mapping: dict[str, str],
    **options: Any,
) -> None:
    """Run a paper's tables, and print the measured metrics next to the published ones.

    With no TABLE it lists them; "all" runs each. The preset is paper. With --src and --tgt the
    rows run on those datasets, with train's default preset. Finished rows are not run again.

    \b
    Examples:
      daod reproduce
      daod reproduce daf-table-2 --data-root /datasets
      daod reproduce divmatch-table-4 --src day/data.yaml --tgt night/data.yaml
    """
    from daod.api.experiments import load_experiments

    tables = load_experiments().tables
    if not names:
        for name, table in tables.items():
            pairs = ", ".join(dict.fromkeys(column.pair for column in table.columns))
            click.echo(f"{name:<18} {table.title} ({pairs}): {', '.join(table.published)}")
        return
    settings = merge_set_options(set_options, drop_unset_options({"map": mapping, **options}))
    daod.reproduce(list(tables) if names == ("all",) else names, **settings)
