"""Device and precision selection, autocast, and memory management."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from daod import ops
from daod.runtime import distributed
from daod.utils.errors import UserError, build_unknown_name_error

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device `name` after checking that it is usable. "auto" prefers a GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and distributed.get_launched_world_size() > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    hint = "Use cpu, cuda or cuda:N."
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"--device {name} is not a device. {hint}") from error
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"--device {name}: daod has no kernels for it. {hint}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Use --device cpu, or run `daod doctor` to check the installation."
        )
    ops.require_device(device)
    return device


def resolve_precision(name: str, device: torch.device) -> str:
    """Return the precision `name`. "auto" is a 16-bit one if `device` supports it natively."""
    if name in DTYPES:
        return name
    if name != "auto":
        raise build_unknown_name_error("precision", name, ["auto", *DTYPES])
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Compute in `precision`, overriding any enclosing autocast."""
    dtype = DTYPES[resolve_precision(precision, device)]
    if dtype == torch.float32:
        with torch.autocast(device.type, enabled=False), disable_tf32():
            yield
    else:
        # A weight that was first cast under no_grad must not be reused where it needs a gradient.
        with torch.autocast(device.type, dtype, cache_enabled=False):
            yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run fp32 convolutions in fp32. By default, cuDNN rounds their inputs to 10 mantissa bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


def configure_malloc() -> None:
    """Keep freed memory in malloc's heap, so that each step does not page-fault it in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the maximum of glibc's dynamic threshold


@contextmanager
def report_memory_errors(hint: str) -> Iterator[None]:
    """Convert an out-of-memory error into a `UserError` that ends with `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_oom_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_oom_type and "can't allocate memory" not in str(error):  # torch's CPU allocator
            raise
        raise UserError(f"Out of memory. {hint}") from error
