"""The settings that are hashed into a directory name, such as shifts-HASH.

A setting that was added after run format 1 is hashed only where it differs from its default, so
adding one does not rename a directory that is already stored.
"""

from typing import Any

import msgspec

from daod.pipelines.config import TrainConfig
from daod.utils.settings import Settings

_FORMAT_1_KEYS = {
    "": "steps batch seed augment ema ema_grows accumulate checkpoint_every optimizer src tgt val "
    "data_root classes map method model preset weights init size max_size target_size crop shifts "
    "device precision adapt detector shift network",
    "optimizer": "kind lr pretrained_lr adaptation_lr weight_decay momentum clip warmup decay "
    "drop_at",
    "network": "width blocks skip tone norm discriminator_width pool identity cycle",
    "adapt": "image instance consistency reversal normalize image_width instance_width shifters "
    "folders match width shifter finetune_from imitate mosaics resize reuse burn_in labeller "
    "labeller_weights labeller_steps baseline_steps true_size erase choose",
}


def get_hashed_settings(config: Settings, table: str = "") -> dict[str, Any]:
    """Return `config` as nested plain values, without later additions that have their default.

    Args:
        config: a run's config, an image translator's config, or a table of either.
        table: the name of that table, or "" for the top level.
    """
    format_1_keys = _FORMAT_1_KEYS.get(table, "").split()
    values = {}
    options = None
    if isinstance(config, TrainConfig):
        config, options = config.to_schema(), config.adapt
    for field in msgspec.structs.fields(config):
        key, value = field.encode_name, getattr(config, field.name)
        has_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_factory else field.default
        if key not in format_1_keys and value == default:
            continue
        if key == "adapt" and options is not None:
            value = options
        is_table = isinstance(value, Settings)
        values[key] = get_hashed_settings(value, key) if is_table else msgspec.to_builtins(value)
    return values
