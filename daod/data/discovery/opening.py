"""Opening a dataset from a DATA string."""

import difflib
import gc
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from daod.data.dataset import Dataset, concatenate
from daod.data.discovery.benchmarks import BENCHMARKS, Benchmark, resolve_data_root
from daod.data.discovery.format_detection import DetectedDataset, detect_dataset
from daod.data.discovery.spec import DatasetSpec, format_spec, parse_spec
from daod.data.discovery.splits import select_splits
from daod.data.files import list_directory, make_absolute, path_exists, walk_directory
from daod.data.formats import FORMATS
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation
from daod.data.formats.parsing import parse_optional_number
from daod.data.formats.signatures import describe_unsupported_format, find_unsupported_file
from daod.data.formats.validation import ImageRequirement, ReadOptions, build_dataset
from daod.data.intensity_estimation import estimate_intensity, parse_bands
from daod.data.path_names import find_split_word, normalize_split_name
from daod.utils.errors import UserError, build_unknown_name_error
from daod.utils.settings import PathLike
from daod.utils.text import escape_unprintable

Role = Literal["train", "val", "all"]

# The options that every format takes, with the values allowed.
_COMMON_OPTIONS = {
    "images": (),
    "format": tuple(FORMATS),
    "bad": ("skip",),
    "sizes": ("stated", "actual"),
    "min_score": (),
    "duplicates": ("keep", "drop"),
    "bands": (),
}


def open_dataset(
    spec: str | Path,
    *,
    role: Role,
    data_root: Path | None = None,
    labels: bool = True,
    images: bool = True,
) -> Dataset:
    """Read and validate a dataset.

    Args:
        spec: a benchmark's name or a path, with an optional `:SPLIT` and `,option=value`.
        role: the default split. A dataset without splits is used in full.
            "val" also leaves boxes unclipped, as reference evaluators do.
        data_root: the benchmark directory; by default `$DAOD_DATA`, or else `./data`.
        labels: if false, only the images are listed, and labels are not read.
        images: if false, images may be missing, provided that boxes can be read without them.

    Raises:
        UserError: with all errors found in the files.
    """
    requirement: ImageRequirement = "all" if images else "none"
    return open_splits(spec, role=role, data_root=data_root, labels=labels, images=requirement)[0]


def open_evaluation_dataset(
    specs: Sequence[PathLike], data_root: PathLike | None, *, images: bool = True
) -> Dataset:
    """Return the concatenated validation splits of `specs`."""
    root = Path(data_root) if data_root else None
    return concatenate(
        open_dataset(os.fspath(spec), role="val", data_root=root, images=images) for spec in specs
    )


def open_splits(
    spec: str | Path, *, role: Role, data_root: Path | None, labels: bool, images: ImageRequirement
) -> tuple[Dataset, dict[str, list[int]]]:
    """Return the result of `open_dataset`, and the image indices of each split read."""
    was_gc_enabled = gc.isenabled()
    gc.disable()  # the records have no cycles, and collection would rescan them repeatedly
    try:
        return _read_splits(
            parse_spec(str(spec)), role, resolve_data_root(data_root), labels, images
        )
    except UserError as error:  # the message may quote file names and contents
        raise UserError("\n".join(map(escape_unprintable, str(error).split("\n")))) from error
    except PermissionError as error:
        raise UserError(
            escape_unprintable(f"{error.filename}: no permission to read it.")
        ) from error
    finally:
        if was_gc_enabled:
            gc.enable()


def _read_splits(
    spec: DatasetSpec, role: Role, root: Path, labels: bool, images: ImageRequirement
) -> tuple[Dataset, dict[str, list[int]]]:
    options = _validate_options(spec.options)
    base, detected, benchmark = _locate_dataset(spec.base, options, root)
    layout, is_target = detected.layout, role == "train" and not labels
    for key in options:
        if key not in (*_COMMON_OPTIONS, *layout.options):
            error = build_unknown_name_error("option", key, [*_COMMON_OPTIONS, *layout.options])
            raise UserError(f"{spec.base}: {error}")

    requested = spec.split
    if benchmark and requested is None:
        requested = benchmark.default_splits.get("target" if is_target else role)
    elif requested:
        requested = _resolve_split_alias(requested, base, layout, benchmark)
    selected_splits = select_splits(layout, requested, role, spec.base, is_target=is_target)
    is_all = (
        selected_splits == [UNSPLIT] or requested == "all" or (requested is None and role == "all")
    )
    split = None if is_all else "+".join(selected_splits)
    name = escape_unprintable(format_spec(spec.base, spec.options))
    title = f"{name}:{split}" if split else name

    builder = DatasetBuilder(read_labels=labels)
    for split_name in selected_splits:
        builder.start_split(split_name)
        with builder.collect_errors():
            layout.splits[split_name](builder)
    for split_name in layout.missing_splits if is_all else ():
        builder.add_note("splits that are declared but missing, skipped", split_name)
    for note in detected.notes if labels else ():
        builder.add_note(*note)
    if is_all and not (benchmark or layout.allows_extra_images or "images" in options):
        _add_unlisted_images_note(builder, detected.source)
    is_train_only = list(map(normalize_split_name, selected_splits)) == ["train"]
    if is_target and is_train_only and not benchmark:
        _exclude_validation_images(builder, layout)
    read_options = ReadOptions(
        images,
        skip_bad="bad" in options,
        sizes=options.get("sizes"),
        min_score=_parse_min_score(options),
        duplicates=options.get("duplicates"),
        is_benchmark=benchmark is not None,
        clip=role != "val",
    )
    dataset, split_indices = build_dataset(builder, title, read_options)
    if not dataset:
        raise UserError(f"{title} has no images. Check the path and the split.")
    dataset = replace(
        dataset, name=name, spec=format_spec(base, options), format=detected.format, split=split
    )
    if images != "none":
        dataset = estimate_intensity(dataset, parse_bands(options.get("bands")))
    return (benchmark.apply_protocol(dataset) if benchmark else dataset), split_indices


def _resolve_split_alias(
    split: str, base: str, layout: DatasetLayout, benchmark: Benchmark | None
) -> str | None:
    """Return the split that `split` refers to, or None if that is the entire dataset."""
    if list(layout.splits) == [UNSPLIT] and _is_named_after_split(base, split, benchmark):
        return None
    if benchmark and "trainval" in layout.splits and normalize_split_name(split) == "train":
        return "trainval"
    return split


def _add_unlisted_images_note(builder: DatasetBuilder, source: DatasetLocation) -> None:
    if source.path.is_dir() and (unlisted := set(source.images).difference(builder.paths)):
        builder.add_note("other images in the directory, skipped", min(unlisted), len(unlisted))


def _exclude_validation_images(builder: DatasetBuilder, layout: DatasetLayout) -> None:
    """Exclude a target's validation images from training, unless no image would remain."""
    validation_builder = DatasetBuilder(read_labels=False)
    for name, read in layout.splits.items():
        if normalize_split_name(name) == "val":
            validation_builder.start_split(name)
            with suppress(UserError):  # reported at evaluation
                read(validation_builder)
    paths = set(validation_builder.paths)
    shared = [image for image, path in enumerate(builder.paths) if path in paths]
    if shared:
        builder.excluded_images = shared if len(shared) < len(builder.paths) else []
        outcome = "excluded" if builder.excluded_images else "kept, as there are no others"
        description = f"images that are in the validation split too, {outcome}"
        builder.add_note(description, builder.paths[shared[0]], len(shared))


def _is_named_after_split(base: str, split: str, benchmark: Benchmark | None) -> bool:
    """Return whether an unsplit dataset is named after `split`, as `instances_val.json` is."""
    if benchmark:  # SIM10k and KITTI use all images for training and for evaluation
        return normalize_split_name(split) in ("train", "val")
    words = (find_split_word(Path(base).stem), find_split_word(Path(base).parent.name))
    return normalize_split_name(split) in [normalize_split_name(word) for word in words if word]


def _validate_options(options: dict[str, str]) -> dict[str, str]:
    """Validate the common options, and return a copy in which `images` is absolute."""
    options = dict(options)
    for key, value in options.items():
        if _COMMON_OPTIONS.get(key) and value not in _COMMON_OPTIONS[key]:
            raise build_unknown_name_error(f"value of ,{key}=", value, _COMMON_OPTIONS[key])
    if "images" in options:
        directory = make_absolute(options["images"])
        if not (path_exists(directory) and directory.is_dir()):
            raise UserError(f"images={options['images']}: no such directory. Check the path.")
        options["images"] = str(directory)
    return options


def _parse_min_score(options: dict[str, str]) -> float | None:
    try:
        return parse_optional_number(options.get("min_score"))
    except UserError as error:
        raise UserError(f",min_score=: {error}.") from error


def _locate_dataset(
    base: str, options: dict[str, str], root: Path
) -> tuple[str, DetectedDataset, Benchmark | None]:
    """Return the absolute DATA base, the detected dataset, and its benchmark if any."""
    benchmark = BENCHMARKS.get(base.lower())
    if benchmark and (layout := benchmark.locate_layout(root, options)):
        detected_benchmark = DetectedDataset(
            DatasetLocation(root, options), benchmark.format, layout
        )
        return base.lower(), detected_benchmark, benchmark
    path = make_absolute(base)
    if not path_exists(path):
        if benchmark:
            raise benchmark.build_missing_error(base, root)
        if not path_exists(root / base):
            raise _build_not_found_error(base, path)
        path = make_absolute(root / base)
    if detected := detect_dataset(path, options):
        return str(path), detected, None
    if unsupported := find_unsupported_file(walk_directory(path) if path.is_dir() else [str(path)]):
        raise UserError(f"{unsupported[0]} contains {describe_unsupported_format(unsupported[1])}.")
    names = [options["format"]] if "format" in options else FORMATS
    raise UserError(
        f"{base}: found no data in any of the formats {', '.join(names)}. Pass a dataset's "
        "directory, a COCO, BDD100K or Label Studio json, a CVAT xml, a YOLO yaml, a CSV file, a "
        "video or a directory of images"
        + (", and unpack archives first." if path.suffix in (".zip", ".tar", ".gz") else ".")
    )


def _build_not_found_error(base: str, path: Path) -> UserError:
    is_bare_name = base == path.name
    known = [*list_directory(path.parent), *(BENCHMARKS if is_bare_name else ())]
    suggestions = difflib.get_close_matches(path.name, known, n=1)
    hint = f" Did you mean {str(Path(base).parent / suggestions[0])!r}?" if suggestions else ""
    benchmark_hint = f" The benchmarks are {', '.join(BENCHMARKS)}." if is_bare_name else ""
    return UserError(
        f"{base}: no such file or directory.{hint or ' Check the path.'}{benchmark_hint}"
    )
