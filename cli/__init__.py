"""The `daod` command. Each subcommand is the `command` of the module with its name."""

import importlib
import io
import sys
from typing import Any

import click

import daod

COMMANDS = (
    "demo",
    "train",
    "eval",
    "report",
    "select",
    "calibrate",
    "predict",
    "export",
    "inspect",
    "shift",
    "analyze",
    "reproduce",
    "doctor",
)


class CommandError(click.ClickException):
    exit_code = 2


class LazyGroup(click.Group):
    """Imports each subcommand on first use, and reports a `UserError` without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except daod.UserError as error:
            raise CommandError(str(error)) from error
        except PermissionError as error:
            raise CommandError(f"{error}. Choose another path, or fix its permissions.") from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(daod.__version__, prog_name="daod")
def main() -> None:
    """Train an object detector on a labelled source domain, and adapt it to an unlabelled target
    domain.

    \b
    Examples:
      daod demo
      daod train --src labelled/ --tgt unlabelled/
      daod eval
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names need not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
