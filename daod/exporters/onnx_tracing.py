"""Tracing a detector with `torch.onnx.export`, for one padded size or for any."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from daod.exporters.onnx_ops import OPSET, TRANSLATIONS
from daod.utils.errors import UserError
from daod.utils.geometry import PAD_MULTIPLE

_STATIC_SIZE_HINT = "Export it for one image size, with --input-size HxW."


@torch.no_grad()
def trace_module(
    module: nn.Module, padded_sizes: Sequence[tuple[int, int]], batch_size: int
) -> Any:
    """Return the ONNX IR of `module`, which takes the outputs of `preprocess_images`.

    Args:
        padded_sizes: one (height, width) for a static trace. With more, the sizes are symbolic, and
            the trace is checked against each of them.

    Raises:
        UserError: if `module` cannot be traced, or its trace holds for only some sizes.
    """
    grid_sizes = [(height // PAD_MULTIPLE, width // PAD_MULTIPLE) for height, width in padded_sizes]
    rows, columns = grid_sizes[0]
    is_dynamic = len(grid_sizes) > 1
    dynamic_shapes = None
    if is_dynamic:
        rows = max(rows, 2)  # torch specializes on a size of 1, and on equal sizes
        columns = rows + 1
        dynamic_shapes = dict.fromkeys((2, 4), torch.export.Dim.AUTO), None, None
    blocks = torch.zeros(batch_size, 3, rows, PAD_MULTIPLE, columns, PAD_MULTIPLE)
    image_sizes = torch.tensor([[rows, columns]] * batch_size) * PAD_MULTIPLE
    try:
        with _keep_transformers_sizes_symbolic(module):
            program: Any = torch.onnx.export(
                module,
                (blocks, image_sizes, image_sizes.clone()),
                dynamo=True,
                dynamic_shapes=dynamic_shapes,
                custom_translation_table=TRANSLATIONS,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        hint = _STATIC_SIZE_HINT if is_dynamic else "Train with another --model."
        raise UserError(f"torch.onnx cannot export this detector ({cause}). {hint}") from error
    if is_dynamic and _is_specialized(program.exported_program, grid_sizes):
        raise UserError(
            f"This detector runs different code for different image sizes. {_STATIC_SIZE_HINT}"
        )
    return program.model


@contextmanager
def silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, which are about torch's internals and not about the run."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


@contextmanager
def _keep_transformers_sizes_symbolic(module: nn.Module) -> Iterator[None]:
    """Replace transformers' `torch_int`, which would turn a symbolic size into the example's."""
    names = {type(submodule).__module__ for submodule in module.modules()}
    namespaces = [vars(sys.modules[name]) for name in names if name.startswith("transformers.")]
    originals = [(space, space["torch_int"]) for space in namespaces if "torch_int" in space]
    for namespace, _ in originals:
        namespace["torch_int"] = torch.sym_int
    try:
        yield
    finally:
        for namespace, original in originals:
            namespace["torch_int"] = original


def _is_specialized(program: Any, grid_sizes: Sequence[tuple[int, int]]) -> bool:
    """Return whether the trace assumes an equation that one of `grid_sizes` does not satisfy.

    The exporter drops these assumptions, so its model would be wrong at that size. Inequalities are
    not checked, since they mostly exclude a shortcut of the general path, such as for a size of 1.
    """
    [blocks] = [node.meta["val"] for node in program.graph.nodes if node.name == "blocks"]
    sizes = blocks.shape[2], blocks.shape[4]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        return True
    shape_env = sizes[0].node.shape_env
    assumptions = [guard.expr for guard in shape_env.guards]
    for assertions in shape_env.deferred_runtime_asserts.values():
        assumptions += [assertion.expr for assertion in assertions]
    symbols = [size.node.expr for size in sizes]
    for grid_size in grid_sizes:
        values = dict(zip(symbols, grid_size, strict=True))
        if any(shape_env.var_to_range[symbol].upper < size for symbol, size in values.items()):
            return True
        results = [equation.subs(values) for equation in assumptions if equation.is_Equality]
        if not all(result for result in results if not result.free_symbols):
            return True
    return False
