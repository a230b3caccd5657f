"""Looking up the backbones named `timm:NAME` in timm's model registry, without network access."""

import difflib
from typing import Any

from daod.utils.errors import UserError

TIMM_PREFIX = "timm:"


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, which is ARCHITECTURE or ARCHITECTURE.TAG.

    Only registered names pass, so timm never reads a config from the hub or from a directory.
    """
    import timm

    if any(character in name for character in ":/\\"):
        raise UserError(
            f"--model {TIMM_PREFIX}{name} is a path or a hub repository, but must be a name in "
            f"timm.list_models(), such as {TIMM_PREFIX}convnext_tiny. Pass a model.safetensors "
            "of that architecture as --weights FILE."
        )
    architectures = timm.list_models()
    tagged_names = timm.list_models(include_tags=True)
    if name not in architectures and name not in tagged_names:
        candidates = tagged_names if "." in name else architectures
        matches = difflib.get_close_matches(name, candidates, n=3)
        hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
        raise UserError(
            f"--model {TIMM_PREFIX}{name}: timm {timm.__version__} has no model named {name!r}."
            f"{hint} timm.list_models(include_tags=True) lists the names."
        )
    return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
