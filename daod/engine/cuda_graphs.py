"""The forward and backward pass of a training step as CUDA graphs, one per batch shape."""

import gc
import logging
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from daod.dataloading.batch import Batch
from daod.engine.train_module import Losses

_EAGER_STEP_COUNT = 2  # of each batch shape before its capture, so that rare shapes stay eager
_MAX_GRAPH_COUNT = 32
# Graphs keep their activations allocated, in addition to those of eager steps and validation.
_MAX_MEMORY_FRACTION = 1 / 3
_MAX_RELATIVE_ERROR = 0.02  # of a replay against the eager pass; cuDNN's backward uses atomics

logger = logging.getLogger(__name__)


def is_enabled(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("DAOD_CUDA_GRAPHS") != "0"


class _CapturedPass(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch  # the static input
    losses: Losses  # the static output
    parameters: list[nn.Parameter]  # those that get a gradient


class GraphedForwardBackward:
    """Replays `forward_backward` from CUDA graphs, with the random numbers of an eager call.

    The first replay of each graph is checked against an eager pass. After a mismatch or a capture
    error, all steps run eagerly.

    Args:
        forward_backward: sets the gradients of `parameters` and returns the detached losses. It
            must not synchronize, and its control flow may depend only on the batch's shapes.
        parameters: on one GPU, and without gradients at each call.
    """

    def __init__(
        self, forward_backward: Callable[[Batch], Losses], parameters: Sequence[nn.Parameter]
    ) -> None:
        self._forward_backward = forward_backward
        self._parameters = parameters
        self._device = parameters[0].device
        self._stream = torch.cuda.Stream(self._device)
        self._pool = torch.cuda.graph_pool_handle()
        self._gradients: dict[nn.Parameter, Tensor] = {}  # shared by all graphs
        self._step_counts = Counter[Hashable]()
        self._has_failed = False
        self.graphs: dict[Hashable, _CapturedPass] = {}

    def __call__(self, batch: Batch) -> Losses:
        key = batch.domains, tuple((tensor.shape, tensor.dtype) for tensor in batch.tensors)
        self._step_counts[key] += 1
        with torch.cuda.device(self._device):
            if self._step_counts[key] == _EAGER_STEP_COUNT + 1 and self._has_capacity():
                self._add_graph(key, batch)
            if key in self.graphs:
                return self._replay(self.graphs[key], batch)
            return self._forward_backward(batch)

    def _has_capacity(self) -> bool:
        max_bytes = _MAX_MEMORY_FRACTION * torch.cuda.get_device_properties().total_memory
        return (
            not self._has_failed
            and len(self.graphs) < _MAX_GRAPH_COUNT
            and torch.cuda.max_memory_allocated() < max_bytes
        )

    def _add_graph(self, key: Hashable, batch: Batch) -> None:
        """Capture and check a graph. The random state and the gradients are left unchanged."""
        rng_state = torch.cuda.get_rng_state()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                expected = self._pop_outputs(self._forward_backward(batch))
                if not all(tensor.isfinite().all() for tensor in expected):
                    self._step_counts[key] = 0  # an fp16 overflow: retry on a later batch
                    return
                captured = self._capture(batch)
                torch.cuda.set_rng_state(rng_state)
                actual = self._pop_outputs(self._replay(captured, batch))
                for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
                    error = (actual_tensor - expected_tensor).norm() / expected_tensor.norm()
                    if not error <= _MAX_RELATIVE_ERROR:
                        raise RuntimeError(f"a replay differs from the eager pass by {error:.1%}")
            self.graphs[key] = captured
        except RuntimeError as error:
            logger.warning("Training continues without CUDA graphs: %s", str(error).split("\n")[0])
            self._has_failed = True
            self.graphs.clear()
            self._clear_gradients()
            _end_failed_capture(self._device)
        finally:
            torch.cuda.synchronize()
            torch.cuda.set_rng_state(rng_state)

    def _capture(self, batch: Batch) -> _CapturedPass:
        self._gradients = self._gradients or {p: torch.empty_like(p) for p in self._parameters}
        static_batch = batch.map_tensors(torch.clone)
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # destroying an earlier training's graph during the capture would abort it
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            losses = self._forward_backward(static_batch)
            gradients = {p: p.grad for p in self._parameters if p.grad is not None}
            torch._foreach_copy_([self._gradients[p] for p in gradients], list(gradients.values()))
        self._clear_gradients()
        return _CapturedPass(graph, static_batch, losses, list(gradients))

    def _replay(self, captured: _CapturedPass, batch: Batch) -> Losses:
        """The losses and gradients are valid until the next replay."""
        for static_tensor, tensor in zip(captured.batch.tensors, batch.tensors, strict=True):
            static_tensor.copy_(tensor)
        captured.graph.replay()
        for parameter in captured.parameters:
            parameter.grad = self._gradients[parameter]
        return captured.losses

    def _pop_outputs(self, losses: Losses) -> tuple[Tensor, Tensor]:
        """Return the losses and the gradients as two vectors, and clear the gradients."""
        gradients = torch.cat([p.grad.flatten() for p in self._parameters if p.grad is not None])
        self._clear_gradients()
        return torch.stack(list(losses.values())), gradients

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def _end_failed_capture(device: torch.device) -> None:
    """Take torch's generator out of capture mode, which only a successful capture does."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
        torch.zeros(1, device=device)
