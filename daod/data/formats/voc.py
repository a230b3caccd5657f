"""PASCAL VOC XML: in the official layout, beside the images, or in nested directories."""

import math
import os
import re
from contextlib import suppress
from functools import partial
from xml.etree.ElementTree import Element

from daod.data.files import get_stem, read_bytes, read_file_header
from daod.data.formats.builder import DatasetBuilder, check_box_count
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation
from daod.data.formats.markup import XmlDocument
from daod.data.formats.parsing import parse_numbers, parse_optional_number
from daod.data.formats.shapes import Box, enclose_rectangle
from daod.data.formats.sidecar import SidecarReader
from daod.data.formats.signatures import find_unsupported_file
from daod.data.record import Kind
from daod.utils.errors import UserError

_LIST = re.compile(r"(?i)(.*)/ImageSets/(?:Main/)?[^/]+\.txt")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_FIELDS = ("cx", "cy", "w", "h", "angle")
_BOOLEANS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def find_layout(source: DatasetLocation, *, use_lists: bool = True) -> DatasetLayout | None:
    if not source.path.is_dir():
        return None
    labels = source.list_root_files(".xml")
    stems = set(map(get_stem, source.images))
    labels = [
        label
        for label in labels
        if get_stem(label) in stems or b"<annotation" in read_file_header(label)
    ]
    official_images = [
        image for image in source.images if "/jpegimages/" in _get_relative_path(source, image)
    ]
    lists = find_image_sets(source) if use_lists else {}
    # An empty file is a failed export, which must be reported.
    headers = (read_file_header(label) for label in labels)
    if not (
        lists
        or official_images
        or any(b"<annotation" in header or not header for header in headers)
    ):
        return None
    if find_unsupported_file(labels[:1]):
        return None
    images = official_images or source.images
    if not lists:
        return _create_reader(images, labels).build_layout(source)

    def create_part_reader(root: str) -> SidecarReader:
        """Create the reader of one dataset in a VOCdevkit, each of which has its own lists."""
        part_images = (
            images
            if "images" in source.options
            else [image for image in images if image.startswith(root)]
        )
        return _create_reader(part_images, [label for label in labels if label.startswith(root)])

    parts = {
        root: create_part_reader(root)
        for root in {root for files in lists.values() for root in files}
    }

    def read_split(files: dict[str, str], builder: DatasetBuilder) -> None:
        for root, file in files.items():
            parts[root].read_list(builder, file)

    if list(lists) == ["default"]:  # CVAT's name for no split at all
        lists = {UNSPLIT: lists["default"]}
    splits = {name: partial(read_split, files) for name, files in lists.items()}
    return DatasetLayout(splits, label_file=min(labels, default=None), has_image_list=True)


def find_image_sets(source: DatasetLocation) -> dict[str, dict[str, str]]:
    """Return the `ImageSets` list files of each split, keyed by their dataset root."""
    lists: dict[str, dict[str, str]] = {}
    for file in source.list_root_files(".txt"):
        match = _LIST.fullmatch(file.replace(os.sep, "/"))
        if match and (header := read_file_header(file, 4096)):
            # `car_train.txt` marks each image of a split with 1, 0 or -1. It is not a split.
            rows = [row for row in header.splitlines()[:40] if row.strip()]
            if "_" in get_stem(file) and all(re.search(rb"\s(-?1|0)\s*$", row) for row in rows):
                continue
            lists.setdefault(get_stem(file), {})[file[: match.end(1) + 1]] = file
    return lists


def _get_relative_path(source: DatasetLocation, image: str) -> str:
    return image.removeprefix(str(source.image_root)).replace(os.sep, "/").lower()


def _create_reader(images: list[str], labels: list[str]) -> SidecarReader:
    return SidecarReader(images, labels, _parse_file, read_image_name=_read_image_name)


def _load_file(file: str) -> XmlDocument:
    data = read_bytes(file)
    check_box_count(data.count(b"</object>"), file)
    return XmlDocument(file, data)


def _read_image_name(file: str) -> str:
    with suppress(UserError):  # reported when the file is read for its boxes
        return _get_text(_load_file(file).root, "filename")
    return ""


def _parse_file(builder: DatasetBuilder, image: int, file: str) -> None:
    xml = _load_file(file)
    if xml.root.tag.lower() not in ("annotation", "annotations"):
        raise UserError(f"{file}: a VOC file starts with <annotation>, not <{xml.root.tag}>.")
    builder.set_declared_size(
        image, _get_text(xml.root, "size/width"), _get_text(xml.root, "size/height")
    )
    for entry in xml.root.iter("object"):
        try:
            _add_object(builder, image, entry, file)
        except UserError as error:
            builder.add_error(xml.get_location(entry), error)


def _add_object(builder: DatasetBuilder, image: int, entry: Element, file: str) -> None:
    attributes = {
        _get_text(attribute, "name"): _get_text(attribute, "value")
        for group in entry.findall("attributes")
        for attribute in group
    }
    box = _parse_box(entry, parse_optional_number(attributes.get("rotation")) or 0)
    if box is None:
        builder.add_note("boxes that are empty or outside the image, dropped", file)
        return
    difficult = _get_text(entry, "difficult") or _get_text(entry, "Difficult")
    if difficult.lower() not in _BOOLEANS:
        raise UserError(f"<difficult> is {difficult[:40]!r}, and must be 0 or 1")
    kind = Kind.DIFFICULT if _BOOLEANS[difficult.lower()] else Kind.OBJECT
    score = _get_text(entry, "score") or _get_text(entry, "confidence") or attributes.get("score")
    label = builder.get_or_add_label(_get_text(entry, "name"))
    builder.add_box(image, label, box, kind, score=parse_optional_number(score))


def _parse_box(entry: Element, degrees: float) -> Box | None:
    """Return the box of an object that CVAT has rotated by `degrees`, or None if it is a point."""
    box = entry.find("bndbox")  # the object's own, and not that of a <part>
    if box is None and (rotated := entry.find("robndbox")) is not None:  # roLabelImg
        x, y, width, height, radians = parse_numbers(map(rotated.findtext, _ROTATED_FIELDS))
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return enclose_rectangle(corners, math.degrees(radians % math.tau))
    fields = [None if box is None else box.findtext(corner) for corner in _CORNERS]
    if None in fields:
        raise UserError(f"the object has no <bndbox> with <{_CORNERS[fields.index(None)]}>")
    x1, y1, x2, y2 = parse_numbers(fields)
    if x1 == x2 and y1 == y2:
        return None
    # Pixels count from 1 and both ends are inclusive, so the lower end of each side moves.
    x1, x2 = (x1 - 1, x2) if x1 <= x2 else (x1, x2 - 1)
    y1, y2 = (y1 - 1, y2) if y1 <= y2 else (y1, y2 - 1)
    return enclose_rectangle((x1, y1, x2, y2), degrees)


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
