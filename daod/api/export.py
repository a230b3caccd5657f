"""`daod.export`: a run's detector as ONNX or torchvision files, for inference without daod."""

import re
from contextlib import ExitStack
from pathlib import Path

from daod.detector.limits import set_max_detections
from daod.pipelines import latest_run
from daod.pipelines.export_limits import raise_limits_for_run
from daod.pipelines.relocation import relocate_run
from daod.pipelines.run_directory import RunDirectory, load
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.file_io import OUTPUT_ERROR_HINT, write_atomically
from daod.utils.settings import PathLike

_SUFFIXES = {"onnx": (".onnx",), "torchvision": (".pth", ".pt")}
_MAX_BATCH_SIZE = 256  # the graph has an NMS node per image
_MAX_INPUT_SIDE = 2**15


def export(
    run: PathLike | None = None,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    max_detections: int | None = None,
    score_threshold: float | None = None,
    input_size: str | tuple[int, int] | None = None,
    batch: int | None = None,
    force: bool = False,
) -> list[Path]:
    """Write a run's detector to the file `out`. Returns the files written, `out` first.

    Args:
        run: by default the latest.
        out: by default model.onnx or model.pth in the run.
        format: "onnx", or "torchvision" for a state dict and, in `out`.json, its constructor
            arguments. By default it follows the suffix of `out`, or else it is "onnx".
        max_detections: the maximum per image; by default enough for the run's data.
        score_threshold: the minimum score; by default each class's from `calibrate`, or else the
            detector's.
        input_size: (height, width) or "HxW" of the input images, for an ONNX model with static
            shapes. It implies a `batch` of 1.
        batch: the number of images per call, for an ONNX model with padded outputs.
        force: replace existing files.
    """
    run = latest_run.get_latest_run() if run is None else Path(run)
    if format is None:
        is_torch = out is not None and Path(out).suffix.lower() in _SUFFIXES["torchvision"]
        format = "torchvision" if is_torch else "onnx"
    if format not in _SUFFIXES:
        raise build_unknown_name_error("format", format, _SUFFIXES)
    if score_threshold is not None and not 0 <= score_threshold <= 1:
        raise UserError(f"--score-threshold is {score_threshold}. Give a number from 0 to 1.")
    image_size = None if input_size is None else _parse_input_size(input_size)
    if batch is None and image_size is not None:
        batch = 1
    if batch is not None:
        if not isinstance(batch, int) or not 1 <= batch <= _MAX_BATCH_SIZE:
            raise UserError(f"--batch is {batch!r}. Give an integer from 1 to {_MAX_BATCH_SIZE}.")
        if format != "onnx":
            raise UserError("--input-size and --batch apply only to ONNX. Remove them.")
    suffixes = _SUFFIXES[format]
    if out is None:
        out = (run if run.is_file() else run / "model").with_suffix(suffixes[0])
    out = Path(out)
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UserError(f"--out {out} must name a file that ends in {' or '.join(suffixes)}.")
    paths = [out] if format == "onnx" else [out, out.with_name(out.name + ".json")]
    existing_paths = [path for path in paths if path.exists()]
    if existing_paths and not force:
        raise UserError(
            f"{existing_paths[0]} exists. Choose another --out, or replace it with --force."
        )

    detector = load(run)
    set_max_detections(detector, max_detections)
    is_run_model_file = RunDirectory(run.parent).model_file == run
    run_directory = RunDirectory(run.parent if is_run_model_file else run)
    raise_limits_for_run(detector, relocate_run(run_directory))
    if format == "onnx":
        from daod.exporters.onnx_model import build_onnx_model

        model = build_onnx_model(
            detector, score_threshold=score_threshold, input_size=image_size, batch_size=batch
        )
        contents = [model.SerializeToString()]
    else:
        from daod.exporters.state_dict import serialize_for_torchvision

        contents = list(serialize_for_torchvision(detector, score_threshold))
    with ExitStack() as stack:  # no file is replaced until all are written
        for path, content in zip(paths, contents, strict=True):
            stack.enter_context(write_atomically(path, OUTPUT_ERROR_HINT)).write_bytes(content)
    return paths


def _parse_input_size(input_size: str | tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) of `--input-size`."""
    text = "x".join(map(str, input_size)) if isinstance(input_size, tuple | list) else input_size
    match = re.fullmatch(r"([0-9]{1,5})[xX]([0-9]{1,5})", str(text))
    if not match or not all(1 <= int(side) <= _MAX_INPUT_SIDE for side in match.groups()):
        raise UserError(
            f"--input-size is {input_size!r}. Give the images' height and width as in 480x640, "
            f"each from 1 to {_MAX_INPUT_SIDE}."
        )
    return int(match[1]), int(match[2])
