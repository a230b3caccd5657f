"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's sides."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import msgspec

from daod.data.files import (
    MAX_INDEX_BYTES,
    MODEL_LABELLED_NOTICE,
    get_file_name,
    read_bytes,
    read_file_header,
)
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.image_list import build_list_layout
from daod.data.formats.index_file import add_images, find_index_files
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.markup import read_json
from daod.data.formats.parsing import parse_numbers, parse_optional_number
from daod.data.formats.shapes import (
    SKIPPED_SHAPES,
    Box,
    enclose_ellipse,
    enclose_polygon,
    enclose_rectangle,
)
from daod.data.formats.signatures import LABEL_STUDIO, identify_format
from daod.data.images import is_image
from daod.data.path_names import normalize_file_name
from daod.utils.errors import UserError

_Region = dict[str, Any]  # a result's `value` and the image's size, as JSON-MIN writes them

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")
_LOCAL_FILES = re.compile(r".*/data/local-files/?\?d=")
_URL = re.compile(r"[a-z][\w+.-]+://[^/]*/([^?#]*).*", re.IGNORECASE)
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))")


class _Result(msgspec.Struct):
    id: int | str | None = None
    value: dict[str, Any] | None = None  # a relation has none
    original_width: Any = None
    original_height: Any = None


class _Annotation(msgspec.Struct):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


class _FullTask(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None
    completions: list[_Annotation] | None = None  # their name before Label Studio 1.0


@dataclass(order=True)
class _Submission:
    """One annotation of an image. Of several, the greatest is read."""

    is_ground_truth: bool
    updated_at: str
    task_index: int
    regions: list[_Region] = field(compare=False)


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    files = [
        file for file in find_index_files(source, ".json") if identify_format(file) == LABEL_STUDIO
    ]
    files = [file for file in files if not _is_pre_annotations(file)] or files
    return build_list_layout(source, files, _read_file) if files else None


def _is_pre_annotations(file: str) -> bool:
    """Return whether `file` has the tasks that `daod select` wrote, rather than their export."""
    if MODEL_LABELLED_NOTICE.encode() not in read_file_header(file, 1024):
        return False
    return b'"annotation' not in read_bytes(file, MAX_INDEX_BYTES)


def _read_file(
    selected_paths: Container[str] | None,
    source: DatasetLocation,
    file: str,
    builder: DatasetBuilder,
) -> None:
    submissions: dict[str, list[_Submission]] = {}
    for index, task in enumerate(read_json(file, list[dict[str, Any]], "a Label Studio export")):
        try:
            name, task_submissions = _parse_task(task, index, read_labels=builder.read_labels)
            submissions.setdefault(name, []).extend(task_submissions)
        except (UserError, msgspec.ValidationError) as error:
            builder.add_error(f"{file}: tasks[{index}]", error)

    if any(submissions.values()):
        builder.mark_split_labelled()
        builder.has_normalized_boxes = builder.drops_duplicates = True
        for name in [name for name, entries in submissions.items() if not entries]:
            builder.add_note("tasks that are cancelled or not annotated, excluded", name)
            del submissions[name]
    names = _resolve_uploads(list(submissions), source)
    images = add_images(
        builder,
        source,
        file,
        names,
        image_directories=("{}", "images/{}"),
        selected_paths=selected_paths,
    )
    for image, entries in zip(images, submissions.values(), strict=True):
        if image is None or not entries:
            continue
        if len(entries) > 1:
            description = (
                "images with several annotations, the ground truth or else the latest read"
            )
            builder.add_note(description, builder.paths[image])
        submission = max(entries)
        for region in submission.regions:
            try:
                _add_region(builder, image, region)
            except UserError as error:
                builder.add_error(f"{file}: tasks[{submission.task_index}]", error)


def _parse_task(
    task: dict[str, Any], index: int, *, read_labels: bool
) -> tuple[str, list[_Submission]]:
    """Return the task's image name, and its annotations that are not cancelled."""
    is_full = isinstance(task.get("data"), dict)
    name = _find_image_name(task["data"] if is_full else task)
    if not read_labels:
        return name, []
    if is_full:
        full_task = msgspec.convert(task, _FullTask, strict=False)
        return name, [
            _Submission(
                bool(entry.ground_truth), entry.updated_at or "", index, _merge_results(entry)
            )
            for entry in full_task.annotations or full_task.completions or ()
            if not entry.was_cancelled
        ]
    regions = [
        item
        for value in task.values()
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, dict)
    ]
    regions = list(filter(_has_geometry, regions))
    if task.get("was_cancelled") or not (regions or task.get("annotation_id")):
        return name, []
    return name, [_Submission(False, str(task.get("updated_at") or ""), index, regions)]


def _merge_results(annotation: _Annotation) -> list[_Region]:
    """Join the results of each region: its shape, labels and choices share an id."""
    regions: dict[object, _Region] = {}
    for index, result in enumerate(annotation.result or ()):
        value = result.value or {}
        geometry = tuple(str(value.get(key)) for key in ("x", "y", "width", "height", "points"))
        region = regions.setdefault((index,) if result.id is None else (result.id, geometry), {})
        region |= {key: item for key, item in value.items() if item != []}
        if result.original_width is not None:
            region["original_width"] = result.original_width
            region["original_height"] = result.original_height
    return list(filter(_has_geometry, regions.values()))


def _has_geometry(region: _Region) -> bool:
    return not region.keys().isdisjoint(("x", "points", "rle", "sequence"))


def _find_image_name(data: dict[str, Any]) -> str:
    """Return the path of the task's image, without the server's part of its URL."""
    names = {key: _strip_url(value) for key, value in data.items() if isinstance(value, str)}
    if "image" in names:
        return names["image"]
    image_keys = [key for key, name in names.items() if is_image(name)]
    if len(set(map(names.get, image_keys))) != 1:
        raise UserError(
            f"a task needs one image, and this has {len(image_keys)}. "
            "Rename the field of the annotated image to `image`"
        )
    return names[image_keys[0]]


def _strip_url(url: str) -> str:
    if match := _LOCAL_FILES.match(url):
        return unquote(url[match.end() :]).lstrip("/")
    return unquote(match[1]) if (match := _URL.fullmatch(url)) else url


def _resolve_uploads(names: list[str], source: DatasetLocation) -> list[str]:
    """Give each uploaded image its original name, unless the server's copy exists.

    The server adds a random prefix to a name, turns its spaces into `_` and drops punctuation.
    """
    uploads = [_UPLOAD.fullmatch(unquote(name)) for name in names]
    if not any(uploads):
        return names
    present_names = set(map(get_file_name, source.images))
    originals: dict[str, list[str]] = {}
    for name in present_names:
        originals.setdefault(
            re.sub(r"[^-\w.]", "", normalize_file_name(name).replace(" ", "_")), []
        ).append(name)

    def resolve_upload(upload: re.Match[str]) -> str:
        stored_name, original_name = upload.groups()
        if stored_name in present_names:
            return stored_name
        matches = originals.get(normalize_file_name(original_name), [])
        return matches[0] if len(matches) == 1 else original_name

    pairs = zip(names, uploads, strict=True)
    return [resolve_upload(upload) if upload else name for name, upload in pairs]


def _add_region(builder: DatasetBuilder, image: int, region: _Region) -> None:
    if "rle" in region or "sequence" in region:
        raise UserError(
            "brush masks and video tracks are not read. Export the project as COCO, or draw boxes"
        )
    if not region.keys() & {"height", "radiusX", "points"}:
        builder.add_note(SKIPPED_SHAPES, builder.paths[image])
        return
    names = next((region[key] for key in _LABEL_KEYS if region.get(key)), None)
    if not (isinstance(names, list) and len(names) == 1):
        raise UserError(
            f"a region needs exactly one label, and this has {str(names or 'none')[:80]}"
        )
    builder.add_box(image, builder.get_or_add_label(str(names[0])), _enclose_region(region))


def _enclose_region(region: _Region) -> Box:
    """Return the box around a rectangle, an ellipse or a polygon, in fractions of the image."""
    if "points" in region:
        try:
            points = msgspec.convert(region["points"], list[tuple[float, float]], strict=False)
        except msgspec.ValidationError as error:
            raise UserError("a polygon's `points` must be pairs of x and y") from error
        return enclose_polygon(
            parse_numbers(str(value / 100) for point in points for value in point)
        )

    # A rotation is rigid in pixels, and not in percentages.
    degrees = parse_optional_number(region.get("rotation")) or 0
    width, height = _get_numbers(region, "original_width", "original_height") if degrees else (1, 1)
    if min(width, height) < 1:
        raise UserError("a rotated region needs a positive `original_width` and `original_height`")
    size_keys = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    percentages = _get_numbers(region, "x", "y", *size_keys)
    x, y, dx, dy = (
        percentage * side / 100
        for percentage, side in zip(percentages, (width, height) * 2, strict=True)
    )
    if "radiusX" in region:
        x1, y1, x2, y2 = enclose_ellipse(x, y, dx, dy, degrees)
    else:
        x1, y1, x2, y2 = enclose_rectangle((x, y, x + dx, y + dy), degrees, pivot=(x, y))
    return enclose_polygon(
        parse_numbers(map(str, (x1 / width, y1 / height, x2 / width, y2 / height)))
    )


def _get_numbers(region: _Region, *keys: str) -> list[float]:
    for key in keys:
        if region.get(key) is None:
            raise UserError(f"a region has no `{key}`")
    return parse_numbers(str(region[key]) for key in keys)
