"""The thresholds file: a model's calibrated score thresholds, stored beside its model file.

The file holds the model file's SHA-256 digest, so it never applies to other weights.
"""

import hashlib
import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec

from daod.utils.file_io import write_atomically

logger = logging.getLogger(__name__)


class StoredThresholds(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of the thresholds file that daod reads. Other keys describe the calibration."""

    model_sha256: str
    thresholds: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1)] | None]


def get_thresholds_file(model_file: Path) -> Path:
    """Return the path of the thresholds file: model.thresholds.json for model.safetensors."""
    return model_file.with_suffix(".thresholds.json")


def compute_model_digest(model_file: Path) -> str:
    with model_file.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_thresholds(model_file: Path, model_digest: str, calibration: dict[str, Any]) -> None:
    """Replace the thresholds file of `model_file`.

    Args:
        model_digest: from `compute_model_digest`, before the calibrated model was loaded.
        calibration: JSON values, with each class's threshold or None under "thresholds".
    """
    content = msgspec.json.encode({**calibration, "model_sha256": model_digest})
    hint = "Make the run writable, or calibrate a copy of it."
    with write_atomically(get_thresholds_file(model_file), hint, concurrent=True) as path:
        path.write_bytes(msgspec.json.format(content) + b"\n")


def read_thresholds(model_file: Path) -> dict[str, float]:
    """Return the thresholds of `model_file` by class name, for its calibrated classes.

    A file that is unreadable, or was written for another model, is ignored with a warning.
    """
    path = get_thresholds_file(model_file)
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=StoredThresholds)
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        reason = f"it cannot be read ({error})"
    else:
        if stored.model_sha256 == compute_model_digest(model_file):
            return {name: value for name, value in stored.thresholds.items() if value is not None}
        reason = f"{model_file.name} has changed since the calibration"
    logger.warning("Ignoring %s: %s. Run `daod calibrate` again, or delete it.", path, reason)
    return {}
