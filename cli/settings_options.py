"""Options shared by the commands that train."""

import tomllib
from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]


def _parse_set_options(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[dict[str, Any]]:
    tables = []
    for value in values:
        try:
            tables.append(tomllib.loads(value))
        except tomllib.TOMLDecodeError:
            key, equals, text = value.partition("=")  # retry as an unquoted string
            try:
                tables.append(tomllib.loads(f"{key}{equals}'{text}'"))
            except tomllib.TOMLDecodeError as error:
                raise click.BadParameter(f"{value!r} is not KEY=VALUE, as in ema=0.1.") from error
    return tables


def _combine_options(*options: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


domain_options = _combine_options(
    click.option(
        "--src", multiple=True, metavar="DATA", help="A labelled source dataset. May be repeated."
    ),
    click.option(
        "--tgt", multiple=True, metavar="DATA", help="Unlabelled target images. May be repeated."
    ),
)
set_option = click.option(
    "--set",
    "set_options",
    multiple=True,
    callback=_parse_set_options,
    metavar="KEY=VALUE",
    help="Override any config key. May be repeated.",
)
preset_options = _combine_options(
    click.option(
        "--preset",
        metavar="NAME",
        help="fast, accurate or paper.  [default: accurate on a GPU, else fast]",
    ),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Random seed.  [default: 0]"),
    click.option("--config", metavar="FILE.toml", help="A config file. Options override it."),
    set_option,
)
model_options = _combine_options(
    click.option(
        "--model",
        metavar="NAME",
        help="r18-fpn, r50-fpn, vgg16, dinov2, tiny-fpn, timm:NAME or hf:ID.",
    ),
    click.option("--steps", type=click.IntRange(1), metavar="N", help="Training steps."),
    click.option("--batch", type=click.IntRange(1), metavar="N", help="Batch size per domain."),
    click.option(
        "--size", type=click.IntRange(32), metavar="PX", help="The shorter side of resized images."
    ),
    click.option(
        "--weights",
        metavar="FILE",
        help="The backbone's weights: a local file, imagenet or random. A file does not apply "
        "to the teacher.  [default: imagenet]",
    ),
)


def merge_set_options(set_options: list[dict[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    """Merge the settings from --set with the other `options`, which take precedence."""
    from daod.pipelines.config import ConfigSchema
    from daod.utils.settings import check_keys, merge_settings

    settings = merge_settings(*set_options)
    check_keys(ConfigSchema, settings)
    return merge_settings(settings, options)
