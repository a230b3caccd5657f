"""Options shared by the commands that open data."""

from pathlib import Path

import click


def _parse_classes(
    context: click.Context, option: click.Parameter, value: str | None
) -> tuple[str, ...] | None:
    if value is None:
        return None
    classes = tuple(name.strip() for name in value.split(",") if name.strip())
    if not classes:
        raise click.BadParameter("Pass at least one class, as in car,person.")
    return classes


def _parse_mapping(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for value in values:
        old, _, new = (part.strip() for part in value.partition("="))
        if not old or not new or "=" in new:
            raise click.BadParameter(
                f"{value!r} is not OLD=NEW. Pass one pair per option: --map van=car --map bus=car."
            )
        if mapping.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is mapped to two names. Keep one.")
    return mapping


data_root_option = click.option(
    "--data-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory of named benchmarks.  [default: $DAOD_DATA, or ./data]",
)
classes_option = click.option(
    "--classes",
    callback=_parse_classes,
    metavar="A,B",
    help="Keep only these classes, by their names after --map.",
)
map_option = click.option(
    "--map",
    "mapping",
    multiple=True,
    callback=_parse_mapping,
    metavar="OLD=NEW",
    help="Rename a class, or merge it into another. May be repeated.",
)
