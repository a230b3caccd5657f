"""BDD100K and Scalabel JSON: a list of frames, which can be filtered by their attributes."""

import math
import re
from typing import Any

import msgspec

from daod.data.files import (
    get_file_name,
    get_parent_directory,
    get_stem,
    get_suffix,
    list_directory,
    read_file_header,
)
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.index_file import add_images, build_index_layout, find_index_files
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.markup import JSON_ERRORS, read_json
from daod.data.formats.parsing import parse_optional_number
from daod.data.formats.signatures import identify_format
from daod.data.record import Kind
from daod.utils.errors import UserError, build_unknown_name_error

FILTERS = ("timeofday", "weather", "scene")

# BDD100K scores these as ignored regions of the class that they resemble.
_SIMILAR_CLASSES = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_FRAME_KEYS = re.compile(rb'"(box2d|timeofday|videoName|frameIndex|labels)"\s*:')
_PER_IMAGE_SIGNATURE = re.compile(rb'"frames"\s*:\s*\[\s*{\s*"timestamp"\s*:\s*\d+\s*,\s*"objects"')
_PER_IMAGE_FILES = "*.json"  # placeholder for a directory of per-image files
_NULL = msgspec.Raw(b"null")


class _Box(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _Flags(msgspec.Struct, gc=False):
    crowd: bool | None = None
    ignored: bool | None = None


class _Label(msgspec.Struct, gc=False):
    category: str = ""
    box2d: _Box | None = None
    attributes: _Flags | None = None
    score: Any = None


class _Frame(msgspec.Struct, rename="camel"):
    name: str
    video_name: str | None = None
    attributes: dict[str, Any] | None = None
    size: dict[str, Any] | None = None
    labels: msgspec.Raw = _NULL


class _Project(msgspec.Struct):
    frames: list[_Frame]


class _PerImageFrame(msgspec.Struct):
    objects: msgspec.Raw = _NULL


class _PerImageFile(msgspec.Struct):
    """The variant with one file per image."""

    frames: list[_PerImageFrame]
    attributes: dict[str, Any] | None = None


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    directories = {get_parent_directory(file): file for file in source.list_label_files(".json")}
    per_image_directories = {
        directory
        for directory, file in directories.items()
        if _PER_IMAGE_SIGNATURE.search(read_file_header(file, 1024))
    }
    files = [
        file
        for file in find_index_files(source, ".json")
        if get_parent_directory(file) not in per_image_directories
    ]
    files = [
        file
        for file in files
        if _has_bdd_signature(read_file_header(file)) and not identify_format(file)
    ]
    files += [
        f"{directory}/{_PER_IMAGE_FILES}"
        for directory in sorted(per_image_directories)
        if source.path.is_dir()
    ]
    # The download holds the labels of other tasks too, and perhaps several releases of the boxes.
    for prefix in ("det_", "bdd100k_labels_images_", _PER_IMAGE_FILES):
        files = [file for file in files if get_file_name(file).startswith(prefix)] or files
    return (
        build_index_layout(source, files, _read_file, filters=FILTERS, merge_sibling_files=True)
        if files
        else None
    )


def _has_bdd_signature(header: bytes) -> bool:
    is_list = not header.startswith(b"{") or bool(re.search(rb'"frames"\s*:\s*\[', header))
    return is_list and b'"name"' in header and bool(_FRAME_KEYS.search(header))


def _load_frames(file: str, builder: DatasetBuilder) -> list[_Frame]:
    if get_file_name(file) != _PER_IMAGE_FILES:
        content = read_json(file, list[_Frame] | _Project, "a list of BDD100K frames")
        return content.frames if isinstance(content, _Project) else content
    frames = []
    for name in list_directory(get_parent_directory(file)):
        with builder.collect_errors():
            if get_suffix(name) == ".json":
                image_file = read_json(
                    f"{get_parent_directory(file)}/{name}", _PerImageFile, "a BDD100K label file"
                )
                labels = image_file.frames[0].objects if image_file.frames else _NULL
                frames.append(
                    _Frame(f"{get_stem(name)}.jpg", None, image_file.attributes, None, labels)
                )
    return frames


def _read_file(source: DatasetLocation, file: str, builder: DatasetBuilder) -> None:
    frames = _load_frames(file, builder)
    if builder.read_labels and any(frame.labels != _NULL for frame in frames):
        builder.mark_split_labelled()
    for key in FILTERS:
        if key in source.options:
            frames = _filter_frames(frames, key, source.options[key], file)
    names = [f"{frame.video_name or '.'}/{frame.name}".removeprefix("./") for frame in frames]
    images = add_images(builder, source, file, names, image_directories=("images/100k/{}",))
    if not builder.read_labels:
        return

    decode = msgspec.json.Decoder(list[_Label] | None, strict=False).decode
    for image, frame in zip(images, frames, strict=True):
        if image is None:
            continue
        if frame.size:
            builder.set_declared_size(image, frame.size.get("width"), frame.size.get("height"))
        try:
            for label in decode(frame.labels) or ():
                if label.box2d:  # lanes and drivable areas have none
                    _add_box(builder, image, label, label.box2d)
        except (UserError, *JSON_ERRORS) as error:
            builder.add_error(f"{file}: labels of {frame.name}", error)


def _add_box(builder: DatasetBuilder, image: int, label: _Label, box: _Box) -> None:
    if not math.isfinite(box.x1 + box.y1 + box.x2 + box.y2):
        raise UserError("a box2d has a value that is not a finite number")
    flags = label.attributes
    is_ignored = label.category in _SIMILAR_CLASSES or (flags and (flags.crowd or flags.ignored))
    builder.add_box(
        image,
        builder.get_or_add_label(_SIMILAR_CLASSES.get(label.category, label.category)),
        (box.x1, box.y1, box.x2 + 1, box.y2 + 1),  # the far corner is inclusive
        Kind.CROWD if is_ignored else Kind.OBJECT,
        score=parse_optional_number(label.score),
    )


def _filter_frames(frames: list[_Frame], key: str, option_value: str, file: str) -> list[_Frame]:
    """Return the frames whose attribute `key` is in `option_value`, such as `night+dawn/dusk`."""
    values = [str((frame.attributes or {}).get(key, "undefined")).lower() for frame in frames]
    requested = [word.strip().lower() for word in option_value.split("+")]
    for word in requested:
        if word not in values:
            raise UserError(f"{file}: {build_unknown_name_error(key, word, sorted(set(values)))}")
    return [frame for frame, value in zip(frames, values, strict=True) if value in requested]
