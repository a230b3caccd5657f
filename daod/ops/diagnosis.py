"""The checks of `daod doctor`: build information, and each kernel against its reference."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType

import torch
from torch import Tensor

import daod
from daod import ops
from daod.ops import _library
from daod.utils.errors import UserError

# Runs one op of `daod.ops` or `daod.ops.reference` with the given device and feature dtype.
Probe = Callable[[ModuleType, torch.device, torch.dtype], tuple[Tensor, ...]]


@dataclass(frozen=True)
class KernelCheck:
    """The result of checking one op on one device. `problem` is None if it passed."""

    device: str
    subject: str
    problem: str | None


def describe_build() -> dict[str, str]:
    """Returns the library versions, the compiled kernels and the GPUs, by display name."""
    native = _library.native
    built_sets = ", ".join(native.built_instruction_sets())
    cuda = f"CUDA {native.cuda_version}, for {native.cuda_architectures}"
    return {
        "daod": daod.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "torchvision": metadata.version("torchvision"),
        "built with": f"{native.compiler}, against torch {native.torch_version}",
        "CPU kernels": f"{native.instruction_set()} in use; built for {built_sets}",
        "CUDA kernels": _library.cuda_error or cuda,
        "GPUs": ", ".join(map(torch.cuda.get_device_name, _list_gpus())) or "none",
    }


def check_kernels() -> Iterator[KernelCheck]:
    """Compares every op's outputs and gradients with its reference, on each available device."""
    for device in (torch.device("cpu"), *_list_gpus()):
        try:
            ops.require_device(device)
        except UserError as error:
            yield KernelCheck(str(device), "kernels", str(error))
            continue
        probes = PROBES | CPU_PROBES if device.type == "cpu" else PROBES
        for name, probe in probes.items():
            yield KernelCheck(str(device), name, _compare_with_reference(probe, device))


def _list_gpus() -> list[torch.device]:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(gpu_count)]


def _compare_with_reference(probe: Probe, device: torch.device) -> str | None:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
        try:
            actual_tensors = _run_probe(probe, ops, device, dtype)
            expected_tensors = _run_probe(probe, ops.reference, torch.device("cpu"), dtype)
            for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
                magnitude = float(expected.abs().max()) if expected.is_floating_point() else 0
                torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * magnitude)
        except (AssertionError, RuntimeError) as error:
            return f"in {dtype}: {' '.join(str(error).split())}"
    return None


def _run_probe(
    probe: Probe, module: ModuleType, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        return [result.detach().cpu() for result in probe(module, device, dtype)]


def _make_features(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(device, dtype, memory_format=torch.channels_last).requires_grad_()


def _make_boxes(device: torch.device, *shape: int) -> Tensor:
    corners = 100 * torch.rand(*shape, 2)
    return torch.cat([corners, corners + 1 + 60 * torch.rand(*shape, 2)], -1).to(device)


def _append_gradients(outputs: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
    grads = [torch.randn(output.shape).to(output) for output in outputs]
    return *outputs, *torch.autograd.grad(outputs, inputs, grads)


def _probe_roi_align(
    module: ModuleType, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    feature_maps = [_make_features(device, dtype, 2, 136, size, size) for size in (20, 10)]
    boxes = list(_make_boxes(device, 2, 12))
    pooled = module.multiscale_roi_align(feature_maps, boxes, 7, [1 / 8, 1 / 16], canonical_size=32)
    return _append_gradients((pooled,), *feature_maps)


def _probe_nms(module: ModuleType, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    scores, groups = torch.rand(2, 400).to(device, dtype), torch.randint(3, (2, 400)).to(device)
    return module.segmented_nms(_make_boxes(device, 2, 400), scores, groups, 0.4, 250, 0.1)


def _probe_match_boxes(
    module: ModuleType, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    boxes, gt_boxes = _make_boxes(device, 1500).to(dtype), _make_boxes(device, 2, 9)
    labels = torch.randint(-1, 4, (2, 9)).to(device)
    return (module.match_boxes(boxes, gt_boxes, labels, 0.3, 0.7, True),)


def _probe_grad_fork(
    module: ModuleType, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    features = _make_features(device, dtype, 2, 136, 5, 7)
    return _append_gradients(module.grad_fork(features, 0.3), features)


def _probe_patch_domain_loss(
    module: ModuleType, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    hidden = _make_features(device, dtype, 2, 136, 9, 11)
    domains = torch.tensor([0, 1], device=device)
    sizes = torch.tensor([[9, 11], [6, 7]], device=device)
    results: tuple[Tensor, ...] = ()
    for output_count in (1, 3):
        weight = (0.1 * torch.randn(output_count, 136)).to(device).requires_grad_()
        bias = torch.randn(output_count).to(device).requires_grad_()
        losses = module.patch_domain_loss(hidden, weight, bias, domains, sizes)
        results += _append_gradients(losses, hidden, weight, bias)
    return results


def _probe_conv(module: ModuleType, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Covers Winograd (stride 1) and the direct kernel (stride 2). Only bf16 uses autocast."""
    inputs = [
        _make_features(device, torch.float32, *shape) for shape in ((2, 32, 9, 11), (64, 32, 3, 3))
    ]
    with torch.autocast("cpu", enabled=module is ops and dtype == torch.bfloat16):
        outputs = tuple(module.conv2d(*inputs, None, stride, 1).float() for stride in (1, 2))
    return _append_gradients(outputs, *inputs)


CPU_PROBES: dict[str, Probe] = {"convolution": _probe_conv}
PROBES: dict[str, Probe] = {
    "ROI Align": _probe_roi_align,
    "NMS": _probe_nms,
    "matching": _probe_match_boxes,
    "gradient reversal": _probe_grad_fork,
    "patch domain loss": _probe_patch_domain_loss,
}
