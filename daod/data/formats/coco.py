"""COCO JSON: the official files, and the exports of CVAT, Roboflow, Label Studio and FiftyOne."""

import re
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from daod.data.files import get_file_name, read_file_header
from daod.data.formats.builder import MAX_COORDINATE, DatasetBuilder
from daod.data.formats.index_file import add_images, build_index_layout, find_index_files
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.markup import JSON_ERRORS, read_json
from daod.data.formats.parsing import parse_optional_number
from daod.data.formats.shapes import Box, enclose_polygon, enclose_rectangle
from daod.data.formats.signatures import identify_format
from daod.data.record import Kind
from daod.utils.errors import UserError, build_unknown_name_error

_KEYS = re.compile(rb'"(file_name|image_id|category_id|supercategory|images|annotations)"\s*:')
_NAMES = re.compile(r"(?i)(instances_.*|.*coco|annotations)\.json")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "labels_", "image_info_")
_EMPTY_LIST = msgspec.Raw(b"[]")
_MASK_ROLES = ("objects", "crowds")
_BATCH_SIZE = 1024
_MAX_TABLE_ID, _UNKNOWN = 1 << 22, -2
_MAX_ERROR_COUNT = 10_000  # locating an error is slow, and few are reported
_CROWD, _DIFFICULT = Kind.CROWD.value, Kind.DIFFICULT.value


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    width: Any = 0
    height: Any = 0


class _Category(msgspec.Struct):
    id: int | str
    name: str | int
    supercategory: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    iscrowd: float | bool | None = None
    ignore: float | bool | None = None
    difficult: float | bool | None = None
    segmentation: msgspec.Raw = _EMPTY_LIST
    attributes: Any = None
    score: Any = None
    confidence: Any = None


class _Images(msgspec.Struct):
    images: list[_Image]


class _File(_Images):
    # Annotations are decoded in batches, to save memory, and a bad batch again one at a time.
    annotations: list[msgspec.Raw] | None = None
    categories: list[_Category] | None = None


def find_coco_files(source: DatasetLocation) -> list[str]:
    files = [file for file in find_index_files(source, ".json") if not identify_format(file)]
    if source.path.is_dir():
        files = [file for file in files if _has_coco_signature(file)]
        if any(get_file_name(file).startswith("instances") for file in files):
            files = [file for file in files if not get_file_name(file).startswith(_OTHER_TASKS)]
    return files


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    files = find_coco_files(source)
    return (
        build_index_layout(source, files, _read_file, options=("bbox", "masks")) if files else None
    )


def _has_coco_signature(file: str) -> bool:
    """Match by content or by name, so that a corrupt file is reported and not skipped."""
    header = read_file_header(file)
    is_results = header.startswith(b"[")
    return not is_results and bool(_KEYS.search(header) or _NAMES.fullmatch(get_file_name(file)))


def _read_file(source: DatasetLocation, file: str, builder: DatasetBuilder) -> None:
    content = read_json(file, _File if builder.read_labels else _Images, "a COCO label file")
    entries: dict[int | str, _Image] = {}
    for entry in content.images:
        if entries.setdefault(_normalize_id(entry.id), entry).file_name != entry.file_name:
            builder.add_error(file, f"the image id {entry.id!r} is used twice. Use unique ids")
    names = [entry.file_name or f"{entry.id}.jpg" for entry in entries.values()]
    ids = [entry.id for entry in entries.values()]
    indices = add_images(
        builder, source, file, names, image_directories=("{}", "images/{}"), ids=ids
    )
    if not builder.read_labels:
        return
    for image, entry in zip(indices, entries.values(), strict=True):
        if image is not None:
            builder.set_declared_size(image, entry.width, entry.height)
    if content.annotations is None or not (content.annotations or content.categories):
        return
    builder.mark_split_labelled()
    first_row, mask_role = builder.box_count, source.options.get("masks", "objects")
    if mask_role not in _MASK_ROLES:
        raise build_unknown_name_error("value of ,masks=", mask_role, _MASK_ROLES)
    _read_annotations(builder, file, content, zip(entries, indices, strict=True), mask_role)
    _apply_bbox_format(builder, file, first_row, source.options.get("bbox"))


def _apply_bbox_format(
    builder: DatasetBuilder, file: str, first_row: int, box_format: str | None
) -> None:
    """Apply `,bbox=` to the boxes from `first_row` on. Without it, reject apparent xyxy boxes."""
    boxes = np.frombuffer(builder.boxes).reshape(-1, 4)[first_row:]
    if box_format == "xyxy":
        boxes[:, 2:] -= boxes[:, :2]
    elif box_format not in (None, "xywh"):
        raise build_unknown_name_error("value of ,bbox=", str(box_format), ("xywh", "xyxy"))
    elif box_format is None and len(boxes) >= 10 and (boxes[:, 2] >= 2 * boxes[:, 0]).all():
        image_indices = np.frombuffer(builder.tags, np.int64)[3 * first_row :: 3]
        sizes = np.frombuffer(builder.declared_sizes).reshape(-1, 2)[image_indices]
        corners = boxes[:, 2:] - boxes[:, :2]
        fits_as_corners = ((corners >= boxes[:, :2]) & (corners <= sizes + 1)).all()
        if fits_as_corners and (boxes[:, 2:] > 1.1 * sizes).any(1).mean() > 0.2:
            raise UserError(
                f"{file}: every bbox looks like x1, y1, x2, y2, but COCO's is x, y, width, height. "
                "Add ,bbox=xyxy to the DATA string if they are corners, or ,bbox=xywh if not."
            )


class _IdIndex(dict[int | str, int]):
    """Maps COCO ids to indices. `on_missing` handles an id that is absent after normalization."""

    def __init__(
        self, known: Iterable[tuple[int | str, int]], on_missing: Callable[[int | str], int]
    ):
        super().__init__(known)
        self._on_missing = on_missing
        table_entries = {
            key: index
            for key, index in self.items()
            if isinstance(key, int) and 0 <= key < _MAX_TABLE_ID
        }
        self._table = np.full(max(table_entries, default=0) + 2, _UNKNOWN, np.int32)
        self._table[list(table_entries)] = list(table_entries.values())

    def __missing__(self, key: int | str) -> int:
        self[key] = (
            self[_normalize_id(key)]
            if _normalize_id(key) in self
            else self._on_missing(_normalize_id(key))
        )
        return self[key]

    def get_indices(self, keys: list[Any]) -> NDArray[np.int32]:
        with suppress(TypeError, OverflowError):  # small numbers are much faster in an array
            indices = self._table.take(array("I", keys), mode="clip")
            if (indices != _UNKNOWN).all():
                return indices
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))


def _read_annotations(
    builder: DatasetBuilder,
    file: str,
    content: _File,
    indices: Iterable[tuple[int | str, int | None]],
    mask_role: str,
) -> None:
    categories = _index_categories(builder, file, content.categories or [])

    def raise_unknown_image(coco_id: int | str) -> int:
        raise UserError(f"image_id {coco_id!r} is not among the images")

    def declare_category(coco_id: int | str) -> int:
        if coco_id not in categories:
            known = ", ".join(map(str, list(categories)[:100])) or "none"
            raise UserError(f"category_id {coco_id!r} is not among the categories ({known})")
        return _declare_categories(builder, file, [categories[coco_id]])[0]

    # Roboflow adds a category that is only the parent of the others. It is a class if it is used.
    parents = {str(category.supercategory) for category in categories.values()} - {"none"}
    listed = [
        coco_id
        for coco_id, category in categories.items()
        if category.supercategory != "none" or category.name not in parents
    ]
    listed_labels = _declare_categories(builder, file, [categories[coco_id] for coco_id in listed])
    labels = _IdIndex(zip(listed, listed_labels, strict=True), declare_category)
    images = _IdIndex(
        ((coco_id, -1 if i is None else i) for coco_id, i in indices), raise_unknown_image
    )
    decode = msgspec.json.Decoder(list[_Annotation], strict=False).decode

    def add_batch(raw_entries: list[Any]) -> None:
        entries = decode(b"[%b]" % b",".join(raw_entries))
        image_indices = images.get_indices([entry.image_id for entry in entries])
        classes = labels.get_indices([entry.category_id for entry in entries])
        bboxes = [
            entry.bbox if entry.bbox and len(entry.bbox) == 4 else _compute_polygon_bbox(entry)
            for entry in entries
        ]
        boxes = np.fromiter(chain.from_iterable(bboxes), float, 4 * len(bboxes)).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise UserError("the bbox has a value that is not a finite number")
        boxes = boxes.clip(-MAX_COORDINATE, MAX_COORDINATE)
        boxes[:, 2:] += boxes[:, :2]
        kinds = [
            _CROWD if entry.iscrowd else _DIFFICULT if entry.ignore or entry.difficult else 0
            for entry in entries
        ]
        is_new = image_indices >= 0
        scores, mask_count = {}, 0
        for index, entry in enumerate(entries):
            if entry.attributes is entry.score is entry.confidence is None or not is_new[index]:
                continue
            attributes = entry.attributes if isinstance(entry.attributes, dict) else {}
            if degrees := parse_optional_number(attributes.get("rotation")):
                boxes[index] = _enclose_rotated(entry, boxes[index].tolist(), degrees)
            if mask_role == "objects" and _is_cvat_mask(entry, attributes):
                kinds[index] = _DIFFICULT if attributes.get("difficult") is True else 0
                mask_count += 1
            score = entry.confidence if entry.score is None else entry.score
            scores[index] = parse_optional_number(
                attributes.get("score") if score is None else score
            )

        rows = (builder.box_count + np.cumsum(is_new) - 1).tolist() if scores else []
        for index, score in scores.items():
            if score is not None:
                builder.set_score(rows[index], score)
        description = "CVAT masks marked iscrowd, read as objects (,masks=crowds ignores them)"
        builder.add_note(description, file, mask_count)
        builder.add_boxes(
            image_indices[is_new], classes[is_new], boxes[is_new], np.array(kinds)[is_new]
        )

    annotations = content.annotations or []
    for start in range(0, len(annotations), _BATCH_SIZE):
        batch = annotations[start : start + _BATCH_SIZE]
        try:
            add_batch(batch)
        except (UserError, *JSON_ERRORS):
            for position, raw_entry in enumerate(batch, start):
                try:
                    add_batch([raw_entry])
                except (UserError, *JSON_ERRORS) as error:
                    builder.add_error(
                        f"{file}: annotations[{position}]", str(error).replace("$[0]", "$")
                    )
        if len(builder.label_errors) > _MAX_ERROR_COUNT:
            return


def _enclose_rotated(entry: _Annotation, corners: list[float], degrees: float) -> Box:
    """CVAT writes a rectangle's `bbox` before its rotation, and a mask's after it."""
    return enclose_rectangle(corners, 0 if _is_run_length(entry) else degrees)


def _is_run_length(entry: _Annotation) -> bool:
    return bytes(entry.segmentation).startswith(b"{")


def _is_cvat_mask(entry: _Annotation, attributes: dict[str, Any]) -> bool:
    """CVAT sets `iscrowd` on every run-length mask, and gives every shape an `occluded` flag."""
    is_mask = bool(entry.iscrowd) and _is_run_length(entry) and "occluded" in attributes
    is_marked_crowd = attributes.get("iscrowd") is True or attributes.get("is_crowd") is True
    return is_mask and not is_marked_crowd


def _index_categories(
    builder: DatasetBuilder, file: str, listed: list[_Category]
) -> dict[int | str, _Category]:
    categories: dict[int | str, _Category] = {}
    for category in listed:
        if categories.setdefault(_normalize_id(category.id), category).name != category.name:
            builder.add_error(file, f"the category id {category.id!r} has two names. Keep one")
    return categories


def _declare_categories(
    builder: DatasetBuilder, file: str, categories: list[_Category]
) -> list[int]:
    for category in categories:
        if not str(category.name).strip():
            raise UserError(f"{file}: category {category.id!r} has no name. Add a name.")
    labels = builder.declare_classes(str(category.name) for category in categories)
    for label, category in zip(labels, categories, strict=True):
        if isinstance(coco_id := _normalize_id(category.id), int):
            builder.category_ids.setdefault(label, set()).add(coco_id)
    return labels


def _compute_polygon_bbox(entry: _Annotation) -> tuple[float, float, float, float]:
    """Return the xywh box of an annotation that has only polygons."""
    if entry.bbox:
        raise UserError(f"a bbox is x, y, width and height, and this has {len(entry.bbox)} numbers")
    try:
        polygons = msgspec.json.decode(entry.segmentation, type=list[list[float]])
    except msgspec.ValidationError:
        polygons = []
    if not any(polygons):
        raise UserError("it has neither a bbox nor a polygon")
    x1, y1, x2, y2 = enclose_polygon([value for polygon in polygons for value in polygon])
    return x1, y1, x2 - x1, y2 - y1


def _normalize_id(value: int | str) -> int | str:
    """Convert a numeric string to an int, because some exporters quote ids inconsistently."""
    if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", value):
        return int(value)
    return value
