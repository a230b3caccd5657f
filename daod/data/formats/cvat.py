"""CVAT's own XML for images, version 1.1."""

import re
from contextlib import suppress
from functools import partial
from xml.etree.ElementTree import Element

from daod.data.files import MAX_INDEX_BYTES, read_bytes, read_file_header
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.index_file import add_images, build_index_layout, find_index_files
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.formats.markup import XmlDocument
from daod.data.formats.parsing import parse_numbers, parse_optional_number
from daod.data.formats.shapes import (
    SKIPPED_SHAPES,
    enclose_ellipse,
    enclose_polygon,
    enclose_rectangle,
)
from daod.data.record import Kind
from daod.utils.errors import UserError

_MAX_BYTES = MAX_INDEX_BYTES // 8  # a tree takes many times the size of its file
_SHAPES = ("box", "polygon", "ellipse", "mask")
_FLAGS = {"difficult": Kind.DIFFICULT, "iscrowd": Kind.CROWD, "is_crowd": Kind.CROWD}


def find_layout(source: DatasetLocation) -> DatasetLayout | None:
    files = [
        file
        for file in find_index_files(source, ".xml")
        if re.search(rb"(?s)<annotations>.*?<(meta|image|track)[\s>]", read_file_header(file, 4096))
    ]
    if len(files) == 1:  # a project's one file holds all its subsets
        xml = _load_file(files[0])
        if len(subsets := _group_by_subset(xml)) > 1:
            splits = {
                name: partial(_read_subset, source, xml, name, subsets[name]) for name in subsets
            }
            return DatasetLayout(splits, label_file=files[0], has_image_list=True)
        return build_index_layout(
            source, files, lambda _, __, builder: _read_file(source, xml, builder)
        )
    if files:
        return build_index_layout(
            source, files, lambda _, file, builder: _read_file(source, _load_file(file), builder)
        )
    return None


def _load_file(file: str) -> XmlDocument:
    xml = XmlDocument(file, read_bytes(file, _MAX_BYTES))
    if xml.root.find("track") is not None:
        raise UserError(f"{file} holds video tracks. Export it as 'CVAT for images' or as COCO.")
    return xml


def _group_by_subset(xml: XmlDocument) -> dict[str, list[Element]]:
    subsets: dict[str, list[Element]] = {}
    for entry in xml.root.iterfind("image"):
        subsets.setdefault(entry.get("subset") or "default", []).append(entry)
    return subsets


def _read_file(source: DatasetLocation, xml: XmlDocument, builder: DatasetBuilder) -> None:
    for subset, entries in _group_by_subset(xml).items():
        _read_subset(source, xml, subset, entries, builder)


def _read_subset(
    source: DatasetLocation,
    xml: XmlDocument,
    subset: str,
    entries: list[Element],
    builder: DatasetBuilder,
) -> None:
    names = [entry.get("name", "") for entry in entries]
    split = None if subset == "default" else subset
    images = add_images(
        builder, source, xml.path, names, image_directories=("images/{}", "images"), split=split
    )
    if not builder.read_labels:
        return
    builder.mark_split_labelled()
    classes = (name.text or "" for name in xml.root.iterfind("meta/*/labels/label/name"))
    builder.declare_classes(name for name in classes if name.strip())
    for image, entry in zip(images, entries, strict=True):
        if image is None:
            continue
        builder.set_declared_size(image, entry.get("width"), entry.get("height"))
        for shape in entry:
            try:
                if shape.tag in _SHAPES:
                    label = builder.get_or_add_label(shape.get("label", ""))
                    builder.add_box(
                        image,
                        label,
                        _parse_box(shape),
                        _parse_kind(shape),
                        score=_parse_score(shape),
                    )
                elif shape.tag != "tag":
                    builder.add_note(SKIPPED_SHAPES, builder.paths[image])
            except UserError as error:
                builder.add_error(xml.get_location(shape), error)


def _parse_box(shape: Element) -> tuple[float, float, float, float]:
    if shape.tag == "polygon":
        return enclose_polygon(parse_numbers(re.split("[,;]", shape.get("points", ""))))
    if shape.tag == "mask":
        x, y, width, height = parse_numbers(map(shape.get, ("left", "top", "width", "height")))
        return x, y, x + width, y + height
    [degrees] = parse_numbers([shape.get("rotation", "0")])
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers(map(shape.get, ("cx", "cy", "rx", "ry")))
        return enclose_ellipse(x, y, radius_x, radius_y, degrees)
    return enclose_rectangle(parse_numbers(map(shape.get, ("xtl", "ytl", "xbr", "ybr"))), degrees)


def _parse_score(shape: Element) -> float | None:
    attributes = {entry.get("name"): entry.text for entry in shape.iterfind("attribute")}
    with suppress(UserError):  # attributes are user-defined, and may hold text
        return parse_optional_number(shape.get("score") or attributes.get("score"))
    return None


def _parse_kind(shape: Element) -> Kind:
    return max(
        (
            _FLAGS.get(flag.get("name", ""), Kind.OBJECT)
            for flag in shape.iterfind("attribute")
            if (flag.text or "").strip().lower() in ("1", "true")
        ),
        default=Kind.OBJECT,
    )
