"""Loads the compiled kernels, and reports load errors with instructions to fix them."""

import importlib
import os
from pathlib import Path
from typing import Any, NoReturn

import torch

from daod.utils.errors import UserError

REBUILD_HINT = "run `pip install --no-build-isolation -e .` in daod's source directory"
OP_NAMES = (  # the ops that have both a CPU and a CUDA kernel
    "roi_align",
    "roi_align_backward",
    "segmented_nms",
    "match_boxes",
    "reverse_gradient",
    "patch_domain_loss",
    "patch_domain_loss_backward",
)

try:
    native = importlib.import_module("daod._C")
except ImportError as error:
    raise ImportError(
        f"daod's kernels failed to load ({error}). To build them, {REBUILD_HINT}."
    ) from error


def _apply_instruction_set_override() -> None:
    name = os.environ.get("DAOD_CPU_ISA")
    if not name:
        return
    supported = native.supported_instruction_sets()
    if name not in supported:
        raise UserError(
            f"DAOD_CPU_ISA is {name!r}, but this CPU supports only {', '.join(supported)}."
        )
    native.set_instruction_set(name)


def _load_cuda_kernels() -> str | None:
    """Loads libdaod_cuda. Returns None on success, else an error message with the fix."""
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} has no CUDA support. "
            f"Install a CUDA build and {REBUILD_HINT}."
        )
    if not native.cuda_version:
        return (
            "daod was built without its CUDA kernels. Put the nvcc of CUDA "
            f"{torch.version.cuda} on PATH and {REBUILD_HINT}."
        )
    try:
        torch.ops.load_library(str(Path(native.__file__ or "").with_name("libdaod_cuda.so")))
    except OSError as error:
        cause = error.__cause__ or error
        return f"daod's CUDA kernels failed to load ({cause}). To rebuild them, {REBUILD_HINT}."
    return None


def _raise_cuda_error(*_arguments: Any) -> NoReturn:
    raise UserError(cuda_error)


_apply_instruction_set_override()
cuda_error = _load_cuda_kernels()
if cuda_error is not None:
    for _name in OP_NAMES:
        torch.library.impl(f"daod::{_name}", "CUDA", _raise_cuda_error)


def require_device(device: torch.device) -> None:
    """Raises `UserError` if daod's kernels cannot run on `device`."""
    if device.type == "cpu":
        return
    if device.type != "cuda":
        raise UserError(f"daod has no kernels for {device.type!r}. Use the device cpu or cuda.")
    if cuda_error is not None:
        raise UserError(cuda_error)
    gpu_count = torch.cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise UserError(
            f"There is no device {device}: torch.cuda.device_count() is {gpu_count}. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    # Launch a kernel to check that the driver and the GPU architecture are compatible.
    scalar = torch.ones((), device=device)
    try:
        torch.ops.daod.reverse_gradient(None, scalar, scalar)
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability(device)
        raise UserError(
            f"daod's kernels, built with CUDA {native.cuda_version} for architectures "
            f"{native.cuda_architectures}, do not run on {device} ({error}). With the nvcc of CUDA "
            f"{torch.version.cuda} on PATH and TORCH_CUDA_ARCH_LIST={major}.{minor}, "
            f"{REBUILD_HINT}."
        ) from error
