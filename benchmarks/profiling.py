"""The time profile of a CPU training step, and the cost of its matmuls at torch's peak rate."""

import math
import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.measure import measure_seconds

TORCH_MATMUL_PATTERN = re.compile(r"aten::.*(conv|mm$)")
CONV_3X3, OTHER_MATMULS = "3x3 layers of stride 1", "other convolutions and matmuls"


def _classify_conv(event):
    """Return the category and the FLOP count of a profiler event of daod's convolution."""
    shapes, arguments = event.input_shapes, event.concrete_inputs
    if event.name == "daod::conv":
        (image_count, _, *input_size), weight = shapes[:2]
        *output_size, stride, _, transposed = arguments[5:10]
        kernel_size = weight[2:]
        multiplications = (
            image_count * math.prod(input_size if transposed else output_size) * math.prod(weight)
        )
    else:
        *kernel_size, stride = arguments[3:6]
        multiplications = math.prod(shapes[0]) * shapes[1][1] * math.prod(kernel_size)
    return CONV_3X3 if (kernel_size, stride) == ([3, 3], 1) else OTHER_MATMULS, 2 * multiplications


def measure_matmul_flops(dtype, side=2048):
    """Return the FLOP/s of torch's matmul on large matrices, as the best of five calls."""
    matrix = torch.rand(side, side).to(dtype)
    return 2 * side**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(5))


def profile_step(step, dtype):
    """Describe a step's time by category, and that of OTHER_MATMULS at torch's FLOP/s."""
    options = {"record_shapes": True, "with_flops": True}
    with profile(activities=[ProfilerActivity.CPU], **options) as profiler, record_function("step"):
        step()
    times, matmul_operations = Counter(), 0
    for event in profiler.events():
        category, operations = event.name, 0
        if category in ("daod::conv", "daod::conv_gradients"):
            category, operations = _classify_conv(event)
        elif category == "GeneratedBackwardFor_daod_conv_default":  # runs the forward kernel
            category, _ = _classify_conv(event.cpu_parent)
        elif TORCH_MATMUL_PATTERN.match(category):
            category, operations = OTHER_MATMULS, event.flops or 0
        times[category] += event.self_cpu_time_total
        if category == OTHER_MATMULS:
            matmul_operations += operations
    total, flops = times.total(), measure_matmul_flops(dtype)
    matmul_times = {category: times.pop(category, 0) for category in (CONV_3X3, OTHER_MATMULS)}
    reported_times = matmul_times | {"other ops": times.total()} | dict(times.most_common(4))
    return (
        ", ".join(f"{category} {time / total:.0%}" for category, time in reported_times.items())
        + f"; the other matmuls are {matmul_operations / 1e9:.0f} GFLOP, "
        f"or {matmul_operations / flops * 1e3:.0f} ms at torch's {flops / 1e9:.0f} GFLOP/s"
    )
