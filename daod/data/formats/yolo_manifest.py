"""YOLO manifests (an Ultralytics yaml or a darknet `.data` file) and path resolution."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from daod.data.files import (
    get_suffix,
    list_directory,
    make_absolute,
    path_exists,
    read_file_header,
    read_lines,
    read_text,
)
from daod.data.formats.layout import DatasetLocation
from daod.data.formats.yolo_names import read_name_list
from daod.data.path_names import is_split_name
from daod.utils.errors import UserError

_MANIFESTS = (".yaml", ".yml", ".data")
_MAX_MANIFEST_BYTES = 4 << 20
_MANIFEST_KEY = re.compile(rb"""(?m)(^|[{,])\s*["']?(names|nc)["']?\s*[:=]""")
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_DATASETS = "datasets"  # the directory from which Ultralytics resolves a relative `path`


@dataclass(frozen=True, eq=False)
class Manifest:
    path: Path
    entries: dict[str, Any]


class ResolvedPath(NamedTuple):
    path: Path
    removed_prefix: tuple[str, ...] = ()  # the leading components dropped to find it


def find_manifest(path: Path) -> Path | None:
    """Return the manifest that `path` is or directly contains, if any."""
    if not path.is_dir():
        return path if path.suffix.lower() in _MANIFESTS else None
    files = [path / name for name in list_directory(path) if get_suffix(name) in _MANIFESTS]
    standard_files = [file for file in files if file.name.lower() in ("data.yaml", "obj.data")]
    files = standard_files or [
        file for file in files if _MANIFEST_KEY.search(read_file_header(file))
    ]
    if len(files) > 1:
        raise UserError(f"{path} has both {files[0].name} and {files[1].name}. Pass one of them.")
    return files[0] if files else None


def load_manifest(path: Path) -> Manifest:
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for _, line in read_lines(path, _MAX_MANIFEST_BYTES))
        return Manifest(path, {key.strip(): value.strip() for key, _, value in pairs})
    text = read_text(path, _MAX_MANIFEST_BYTES).expandtabs(2)
    try:
        # This loader builds only strings, so a class may be called `no` or `007`.
        entries = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or type(error).__name__
        line = mark.line + 1 if mark else 1
        raise UserError(f"{path}:{line}: this is not valid YAML ({cause}).") from error
    # CVAT writes its subsets' names as they are: `Train`, `Validation`.
    entries = {key.lower(): entries[key] for key in entries} if isinstance(entries, dict) else {}
    for key, expected_key in product(entries, {"names", *SPLIT_KEYS} - entries.keys()):
        if sorted(key) == sorted(expected_key):
            raise UserError(f"{path}: unknown key {key!r}. Did you mean {expected_key!r}?")
    if not entries.keys() & {"names", "nc", *SPLIT_KEYS}:
        raise UserError(
            f"{path} does not describe a YOLO dataset: it needs `train`, `val` and `names`."
        )
    return Manifest(path, entries)


def resolve_path(
    manifest: Manifest, entry: str, source: DatasetLocation | None = None
) -> ResolvedPath | None:
    """Resolve a manifest path, which may have been written on another machine."""
    manifest_directory, root = manifest.path.parent, manifest.entries.get("path")
    entry = entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part]
    split_index = max(
        (i for i, part in enumerate(parts) if is_split_name(part)), default=len(parts) - 1
    )
    # Each suffix keeps the component that names the split.
    suffixes = ["/".join(parts[start:]) for start in range(split_index + 1)]
    paths = []
    if root and isinstance(root, str):
        root = root.replace("\\", "/")
        paths += [manifest_directory / root / entry, manifest_directory / Path(root).name / entry]
        if Path(root).name:
            paths.insert(1, manifest_directory / _DATASETS / root / entry)
    # Roboflow writes ../train/images for a directory that is beside the yaml.
    paths += [manifest_directory / entry.removeprefix("../"), manifest_directory / entry]
    attempts = [*map(ResolvedPath, paths)]
    attempts += [
        ResolvedPath(manifest_directory / suffix, tuple(parts[:start]))
        for start, suffix in enumerate(suffixes)
    ]
    if source and "images" in source.options and get_suffix(entry) != ".txt":
        is_unsplit = manifest.entries.get("train") == manifest.entries.get("val") == "images"
        attempts = (
            [] if is_unsplit else [ResolvedPath(source.image_root / suffix) for suffix in suffixes]
        )
    return next(
        (
            ResolvedPath(make_absolute(path), removed_prefix)
            for path, removed_prefix in attempts
            if path_exists(path)
        ),
        None,
    )


def resolve_from_parent(manifest: Manifest, paths: list[str]) -> dict[str, ResolvedPath | None]:
    """Resolve `path` from the parent directory, for a manifest in `data/` or `configs/`."""
    root = manifest.entries.get("path")
    if not isinstance(root, str) or Path(root := root.replace("\\", "/")).name in ("", ".."):
        return {}
    project = manifest.path.parent.parent
    for base in (project / _DATASETS / root, project / root):
        targets = {entry: make_absolute(base / entry.replace("\\", "/")) for entry in paths}
        if any(map(path_exists, targets.values())):
            return {
                entry: ResolvedPath(path) for entry, path in targets.items() if path_exists(path)
            }
    return {}


def select_consistent_paths(resolved: dict[str, ResolvedPath]) -> dict[str, Path]:
    """Drop the paths that match only by coincidence after their prefix is removed.

    A dataset moves as a whole, so all paths must lose the same prefix, and no split may contain
    another.
    """
    paths = list(resolved.values())
    return {
        entry: path
        for entry, (path, removed_prefix) in resolved.items()
        if not removed_prefix
        or (
            removed_prefix == paths[0].removed_prefix
            and all(path not in other.path.parents for other in paths)
        )
    }


def count_keypoint_values(manifest: Manifest) -> int:
    match manifest.entries["kpt_shape"]:
        case [str(count), "2" | "3" as dimensions] if re.fullmatch("[0-9]{1,5}", count):
            return int(count) * int(dimensions)
    raise UserError(f"{manifest.path}: `kpt_shape` must be [keypoints, 2] or [keypoints, 3].")


def read_class_names(manifest: Manifest, label_files: list[str]) -> dict[int, str]:
    names = manifest.entries["names"]
    if (
        isinstance(names, str)
        and (file := resolve_path(manifest, names))
        and not file.path.is_dir()
    ):
        return read_name_list(file.path, label_files)
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and names
        and all(re.fullmatch("[0-9]{1,9}", key) for key in names)
        and all(isinstance(name, str) and name.strip() for name in names.values())
    ):
        raise UserError(
            f"{manifest.path}: `names` must be a list of class names, a map from ids to names, "
            "or the path of a file of names."
        )
    count = get_class_count(manifest)
    if count not in (None, len(names)):  # a missing comma shifts the ids
        raise UserError(
            f"{manifest.path}: `nc` is {count}, but `names` has {len(names)}. Correct one of them."
        )
    return dict(sorted((int(key), name) for key, name in names.items()))


def get_class_count(manifest: Manifest) -> int | None:
    count = manifest.entries.get("nc")
    return int(count) if isinstance(count, str) and re.fullmatch("[0-9]{1,5}", count) else None
