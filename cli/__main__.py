"""`python -m daod_cli`, for launchers that take a module."""

from . import main

main(prog_name="daod")
