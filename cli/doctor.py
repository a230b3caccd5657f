"""`daod doctor`."""

import click

import daod


@click.command("doctor")
def command() -> None:
    """Describe the installation, and check every kernel on each device.

    The exit status is 1 if a check fails.

    \b
    Examples:
      daod doctor
      DAOD_CPU_ISA=baseline daod doctor
    """
    if not daod.doctor().healthy:
        raise SystemExit(1)
