"""Reading and writing safetensors files with JSON metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from daod.utils.errors import UserError
from daod.utils.file_io import write_atomically


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Any) -> None:
    """Save `tensors` with `metadata`, which must be JSON-serializable."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        safetensors.torch.save_file(cpu_tensors, temporary_path, {"daod": json.dumps(metadata)})
        temporary_path.chmod(
            path.parent.stat().st_mode & 0o666
        )  # safetensors creates it with mode 0600


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the metadata that `write_tensors` saved."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})["daod"])
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is corrupt, or daod did not write it: {error}.") from error
