"""Traces that would give a wrong model are refused."""

import pytest
import torch

from daod import UserError
from daod.exporters.onnx_tracing import silence_exporter, trace_module


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, blocks, image_sizes, original_sizes):
        return self.function(blocks)


@pytest.mark.parametrize(
    "function",
    [
        lambda blocks: blocks * int(blocks.shape[2]),
        lambda blocks: blocks * int(blocks.shape[2] * blocks.shape[4]),
        lambda blocks: blocks + 1 if blocks.shape[2] % 2 == 0 else blocks - 1,
    ],
    ids=["constant_side", "constant_area", "parity"],
)
def test_trace_module_rejects_size_dependent_code(function):
    with silence_exporter(), pytest.raises(UserError, match=r"different code .* --input-size"):
        trace_module(FunctionModule(function).eval(), [(64, 96), (96, 128)], batch_size=1)
