"""Cityscapes and Foggy Cityscapes in the official layout. Boxes come from the instance maps."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daod.data.cache import map_with_cache
from daod.data.files import (
    find_child,
    get_file_name,
    get_parent_directory,
    get_stem,
    list_directory,
    path_exists,
    walk_directory,
)
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.images import is_image, open_image
from daod.data.record import Kind
from daod.utils.errors import UserError, build_unknown_name_error

CLASSES = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
CLEAR, FOGGY = "leftImg8bit", "leftImg8bit_foggy"
_DEFAULT_BETA = "0.02"
_STRIP_HEIGHT = 128  # rows
_BETA = re.compile(r"_foggy_beta_([0-9.]+)$")

_Instance = tuple[int, int, int, int, int]  # its value in the map, then x1, y1, x2, y2


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    """Find the clear images, unless only foggy ones exist or `,beta=` is set."""
    if source.path.name in (CLEAR, FOGGY):
        return read_layout(source, source.path)
    order = (FOGGY, CLEAR) if "beta" in source.options else (CLEAR, FOGGY)
    roots = (source.path, source.image_root) if source.path.is_dir() else ()
    matches = (find_official_directory(top, name) for top in reversed(roots) for name in order)
    images = next(filter(None, matches), None)
    return read_layout(source, images) if images else None


def find_official_directory(parent: Path, name: str) -> Path | None:
    """Return the directory `name` in `parent`, or in an unpacked archive there."""
    archive_directories = [
        parent / entry for entry in list_directory(parent) if re.match(r"\w+_trainval", entry)
    ]
    return next(
        filter(None, (find_child(root, name) for root in (parent, *archive_directories))), None
    )


def read_layout(source: DatasetLocation, images: Path) -> DatasetLayout:
    """Return the layout of `images`. For foggy images, labels may be in a sibling `cityscapes`."""
    roots = [source.path, *images.parents[:2]]
    roots += filter(None, [find_child(top, "cityscapes") for top in images.parents[:3]])
    map_directory = next(
        filter(None, (find_official_directory(top, "gtFine") for top in roots)), None
    )
    is_foggy = images.name.lower() == FOGGY.lower()
    beta = source.options.get("beta", _DEFAULT_BETA) if is_foggy else None
    splits = [name for name in list_directory(images) if (images / name).is_dir()]
    if not splits:
        raise UserError(f"{images} must contain SPLIT/CITY/*.png, and has no directories.")
    return DatasetLayout(
        {
            name: partial(_read_split, images / name, map_directory and map_directory / name, beta)
            for name in splits
        },
        options=("beta",) if is_foggy else (),
        has_image_list=True,
        allows_extra_images=True,
    )


def _read_split(
    directory: Path, map_directory: Path | None, beta: str | None, builder: DatasetBuilder
) -> None:
    paths = list(filter(is_image, walk_directory(directory)))
    if beta not in (None, "all") and paths:
        levels = [match[1] if (match := _BETA.search(get_stem(path))) else "" for path in paths]
        requested = str(beta).split("+")
        for level in requested:
            if level not in levels:
                known = [*sorted(set(levels) - {""}), "all"]
                raise UserError(
                    f"{directory}: {build_unknown_name_error('fog level (,beta=)', level, known)}"
                )
        paths = [path for path, level in zip(paths, levels, strict=True) if level in requested]
    images = [builder.add_image(path, path) for path in paths]
    if not builder.read_labels:
        return
    labels = dict(zip(CLASSES, builder.declare_classes(CLASSES.values()), strict=True))
    if directory.name == "test":  # its maps are blank
        return
    if map_directory is None or not path_exists(map_directory):
        builder.add_note("splits without labels (unpack gtFine beside the images)", str(directory))
        return
    builder.mark_split_labelled()

    builder.trusts_declared_sizes = True
    files = [
        f"{map_directory}{get_parent_directory(path).removeprefix(str(directory))}/"
        f"{get_stem(path).partition('_leftImg8bit')[0]}_gtFine_instanceIds.png"
        for path in paths
    ]
    unique_files = list(dict.fromkeys(files))
    result_type = tuple[int, int, list[_Instance]]
    results = map_with_cache(
        _read_instances, unique_files, name="cityscapes-1", result_type=result_type, threaded=True
    )
    by_file = dict(zip(unique_files, results, strict=True))
    for image, file in zip(images, files, strict=True):
        result = by_file[file]
        if isinstance(result, UserError):
            builder.label_errors.append(str(result))
        elif image is not None:
            width, height, instances = result
            builder.set_declared_size(image, width, height)
            for value, *box in instances:
                # A class id without an instance number marks a crowd region.
                class_id, kind = (
                    (value // 1000, Kind.OBJECT) if value >= 1000 else (value, Kind.CROWD)
                )
                builder.add_box(image, labels[class_id], box, kind)


def _read_instances(file: str) -> tuple[int, int, list[_Instance]]:
    """Return the map's width and height, and the box of each instance of an evaluated class."""
    if not path_exists(file):
        raise UserError(
            f"{get_parent_directory(file)}: {get_file_name(file)} is missing. Unpack gtFine again."
        )
    with open_image(file) as (image, _):
        if not image.mode.startswith("I"):
            raise UserError(f"{file}: an instance map has 16-bit grey pixels, not {image.mode}.")
        width, height = image.size
        starts, values = _encode_runs(image)
    lengths = np.diff(starts, append=width * height)
    is_evaluated = np.isin(np.where(values >= 1000, values // 1000, values), list(CLASSES))
    runs = np.flatnonzero(is_evaluated)[np.argsort(values[is_evaluated], kind="stable")]
    instance_ids, first_runs = np.unique(values[runs], return_index=True)
    y, x = np.divmod(starts[runs], width)
    low = np.minimum.reduceat(np.stack([x, y], 1), first_runs)
    high = np.maximum.reduceat(np.stack([x + lengths[runs], y + 1], 1), first_runs)
    return (
        width,
        height,
        [tuple(row) for row in np.column_stack([instance_ids, low, high]).tolist()],
    )


def _encode_runs(image: Image.Image) -> tuple[NDArray[np.intp], NDArray[np.integer]]:
    """Run-length encode each row, and return the flat start index and value of each run.

    There are about 100 times fewer runs than pixels. Strips keep the arrays in the CPU cache.
    """
    starts, values = [], []
    for top in range(0, image.height, _STRIP_HEIGHT):
        strip = image.crop((0, top, image.width, min(top + _STRIP_HEIGHT, image.height)))
        flat = np.asarray(strip).ravel()
        is_start = np.empty(flat.shape, bool)
        np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
        is_start[:: image.width] = True
        run_starts = np.flatnonzero(is_start)
        starts.append(run_starts + top * image.width)
        values.append(flat[run_starts])
    return np.concatenate(starts), np.concatenate(values)
