"""`daod.shift`: image translation, the first stage of Diversify and Match."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from daod.methods.translation import TRANSLATORS
from daod.pipelines.config_resolution import resolve_config
from daod.pipelines.domains import open_domains, open_shifts
from daod.pipelines.latest_run import RUNS_DIRECTORY
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.progress import console_output
from daod.utils.settings import PathLike, merge_settings

logger = logging.getLogger(__name__)


def shift(
    src: PathLike | Sequence[PathLike] | None = None,
    tgt: PathLike | Sequence[PathLike] | None = None,
    *,
    out: PathLike | None = None,
    shifters: Sequence[str] = tuple(TRANSLATORS),
    steps: int | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Path:
    """Train image translators from `src` to `tgt`, and translate the source images.

    Finished outputs are kept, and interrupted training resumes.

    Args:
        shifters: the names of the translators.
        steps: the training steps of each translator. Its other settings go in `shift={...}`.
        settings: as for `daod.train`.

    Returns:
        The output directory.
    """
    for name in shifters:
        if name not in TRANSLATORS:
            raise build_unknown_name_error("shifter", name, TRANSLATORS)
    overrides = {**settings, "src": src, "tgt": tgt, "shifts": out}
    overrides = merge_settings(overrides, {} if steps is None else {"shift": {"steps": steps}})
    resolved = resolve_config(overrides if config else overrides | {"method": "source"}, config)
    train_config, device, precision = resolved.config, resolved.device, resolved.precision
    if not train_config.tgt:
        raise UserError("--tgt is missing. Pass the target images to translate the source to.")
    with console_output(quiet=quiet):
        logger.info("preset %s, device %s, precision %s", train_config.preset, device, precision)
        shifts = open_shifts(
            train_config, open_domains(train_config), parent_directory=RUNS_DIRECTORY
        )
        shifts.generate(shifters, device=device, precision=precision)
    return shifts.directory
