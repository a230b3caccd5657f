"""Streaming writers of detections as COCO, YOLO or VOC labels.

    with WRITERS["coco"](output_directory, classes) as writer:
        writer.add_image(name, source, width, height, boxes, scores, labels)

`daod predict` writes to a staging directory, and publishes it only if the block completes.
"""

import json
import logging
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
import yaml
from numpy.typing import ArrayLike

from daod.data.files import MODEL_LABELLED_NOTICE
from daod.data.path_names import normalize_file_name
from daod.utils.file_io import OUTPUT_ERROR_HINT, report_write_errors, write_atomically
from daod.utils.text import escape_unprintable

_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")

logger = logging.getLogger(__name__)


class _Box(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    score: float
    label: int


class LabelledImage(NamedTuple):
    name: PurePosixPath
    source: Path
    width: int
    height: int
    boxes: list[_Box]


class Writer(ABC):
    """A context manager that writes detections of `classes` under `output_directory`."""

    def __init__(self, output_directory: Path, classes: Sequence[str]) -> None:
        self.output_directory = Path(output_directory)
        self.classes = [str(name) for name in classes]
        self._reserved_names: set[str] = set()

    def __enter__(self) -> Self:
        with self._report_errors(), ExitStack() as resources:
            self.output_directory.mkdir(parents=True, exist_ok=True)
            self._start_output(resources)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        with self._report_errors():
            self._resources.__exit__(*exception_info)

    def add_image(
        self,
        name: PurePosixPath,
        source: Path,
        width: int,
        height: int,
        boxes: ArrayLike,
        scores: ArrayLike,
        labels: ArrayLike,
    ) -> None:
        """Write one image's [D, 4] xyxy boxes, clipped to it. Empty boxes are dropped.

        Args:
            name: the image's unique relative name, with its extension.
            source: the image file, which is not copied.
        """
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"`name` must be inside the output directory: {name}.")
        corners = np.asarray(boxes, np.float64).reshape(-1, 4).clip(0, (width, height) * 2)
        rows = zip(corners.tolist(), np.ravel(scores), np.ravel(labels), strict=True)
        detections = [
            _Box(x1, y1, x2, y2, float(score), int(label))
            for (x1, y1, x2, y2), score, label in rows
        ]
        detections = [
            box for box in detections if box.x1 < box.x2 and box.y1 < box.y2 and box.score >= 0
        ]
        with self._report_errors():
            self._write_labels(
                LabelledImage(name, Path(source), int(width), int(height), detections)
            )

    def _start_output(self, resources: ExitStack) -> None:  # noqa: B027
        """Write the header files. `resources` is closed after the last image."""

    @abstractmethod
    def _write_labels(self, image: LabelledImage) -> None: ...

    def _report_errors(self) -> AbstractContextManager[None]:
        return report_write_errors(self.output_directory, OUTPUT_ERROR_HINT)

    def _reserve_name(self, name: PurePosixPath) -> bool:
        """Reserve a file name, and return whether it was unused, ignoring case and Unicode form."""
        key = normalize_file_name(str(name))
        is_unused = key not in self._reserved_names
        self._reserved_names.add(key)
        return is_unused

    def _reserve_label_path(self, name: PurePosixPath, suffix: str) -> Path:
        """Reserve a label path: `labels/a.txt` for `a.jpg`, then `labels/a.png.txt` for `a.png`."""
        default_name = unique_name = name.with_suffix(suffix)
        while not self._reserve_name(unique_name):
            unique_name = unique_name.with_name(unique_name.stem + (name.suffix or "_") + suffix)
        if unique_name != default_name:
            self._warn_renamed(name, default_name, unique_name)
        return self.output_directory / "labels" / unique_name

    def _warn_renamed(
        self, name: PurePosixPath, default_name: PurePosixPath, unique_name: PurePosixPath
    ) -> None:
        message = (
            f"The labels of {name} are in {unique_name}, because {default_name} is already used. "
            "Other tools will not find them there: rename the image and predict again."
        )
        logger.warning(escape_unprintable(message))


class CocoWriter(Writer):
    """Writes `annotations.json`, which `daod eval --detections` also takes.

    Boxes stream to disk, and the list of images follows them at the end.

    Args:
        info: more keys for the file's `info` object.
    """

    def __init__(
        self,
        output_directory: Path,
        classes: Sequence[str],
        info: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(output_directory, classes)
        self._info = {"description": MODEL_LABELLED_NOTICE, **(info or {})}

    def _start_output(self, resources: ExitStack) -> None:
        categories = [
            {"id": number, "name": name, "supercategory": ""}
            for number, name in enumerate(self.classes, 1)
        ]
        header = {"info": self._info, "licenses": [], "categories": categories}
        path = self.output_directory / "annotations.json"
        temporary_path = resources.enter_context(write_atomically(path, OUTPUT_ERROR_HINT))
        self._file = resources.enter_context(temporary_path.open("wb"))
        self._file.write(f'{json.dumps(header)[:-1]},\n"annotations": ['.encode())
        self._box_count = self._image_count = 0
        spool = tempfile.TemporaryFile(dir=self.output_directory)  # noqa: SIM115
        self._image_entries = resources.enter_context(spool)  # on disk: a video has many frames
        resources.callback(self._write_image_list)

    def _write_labels(self, image: LabelledImage) -> None:
        self._image_count += 1
        entry = {
            "id": self._image_count,
            "file_name": str(image.name),
            "width": image.width,
            "height": image.height,
            # Distinguishes this image from another of the same name during evaluation.
            "file_bytes": image.source.stat().st_size if image.source.is_file() else None,
        }
        for x1, y1, x2, y2, score, label in image.boxes:
            self._box_count += 1
            row = {
                "id": self._box_count,
                "image_id": entry["id"],
                "category_id": label + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "segmentation": [],
                "score": score,
            }
            self._file.write(_format_list_item(row, self._box_count).encode())
        self._image_entries.write(_format_list_item(entry, self._image_count).encode())

    def _write_image_list(self) -> None:
        self._file.write(b'],\n"images": [')
        self._image_entries.seek(0)
        shutil.copyfileobj(self._image_entries, self._file)
        self._file.write(b"]}\n")


class YoloWriter(Writer):
    """Writes `labels/NAME.txt` and `data.yaml`, and `labels/classes.txt` for labelImg."""

    def _start_output(self, resources: ExitStack) -> None:
        config = {"train": "images", "val": "images", "names": dict(enumerate(self.classes))}
        _write_text(
            self.output_directory / "data.yaml",
            self._get_header() + yaml.safe_dump(config, sort_keys=False),
        )

    def _get_header(self) -> str:
        return f"# {MODEL_LABELLED_NOTICE}.\n"

    def _write_labels(self, image: LabelledImage) -> None:
        self._write_label_file(image)

    def _write_class_list(self, file: Path) -> None:
        _write_text(file, "".join(" ".join(name.splitlines()) + "\n" for name in self.classes))

    def _write_label_file(self, image: LabelledImage) -> Path:
        """Write the label file of `image`, and return its path."""
        if self._reserve_name(class_list := image.name.with_name("classes.txt")):
            self._write_class_list(self.output_directory / "labels" / class_list)
        # No scores: a sixth column is an error to Ultralytics and to labelImg.
        width, height = image.width, image.height
        rows = [
            f"{label} {(x1 + x2) / 2 / width:.8f} {(y1 + y2) / 2 / height:.8f} "
            f"{(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}\n"
            for x1, y1, x2, y2, _, label in image.boxes
        ]
        label_file = self._reserve_label_path(image.name, ".txt")
        _write_text(label_file, "".join(rows))
        return label_file


class VocWriter(Writer):
    """Writes `labels/NAME.xml`. With an `Annotations` directory, CVAT would require `ImageSets`."""

    def _write_labels(self, image: LabelledImage) -> None:
        root = ElementTree.Element("annotation")
        _add_children(root, folder=image.source.absolute().parent.name, filename=image.name.name)
        _add_children(ElementTree.SubElement(root, "source"), database=MODEL_LABELLED_NOTICE)
        size = ElementTree.SubElement(root, "size")
        _add_children(size, width=image.width, height=image.height, depth=3)
        _add_children(root, segmented=0)
        for x1, y1, x2, y2, score, label in image.boxes:
            item = ElementTree.SubElement(root, "object")
            _add_children(
                item, name=self.classes[label], pose="Unspecified", truncated=0, difficult=0
            )
            _add_children(item, score=f"{score:.4f}")
            # 1-based inclusive integer pixels.
            xmin, ymin = min(round(x1) + 1, image.width), min(round(y1) + 1, image.height)
            xmax, ymax = max(round(x2), xmin), max(round(y2), ymin)
            corners = ElementTree.SubElement(item, "bndbox")
            _add_children(corners, xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        ElementTree.indent(root)
        _write_text(
            self._reserve_label_path(image.name, ".xml"),
            ElementTree.tostring(root, "unicode") + "\n",
        )


WRITERS: dict[str, Callable[[Path, Sequence[str]], Writer]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
}


def to_xml_text(value: object) -> str:
    """Return `value` as a string, with the characters that XML forbids replaced."""
    return _NOT_XML.sub("\ufffd", str(value))


def _format_list_item(value: object, number: int) -> str:
    """Serialize `value` with its separator as item `number` (from 1) of a JSON list."""
    return ("\n" if number == 1 else ",\n") + json.dumps(value)


def _add_children(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        ElementTree.SubElement(parent, tag).text = to_xml_text(value)


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
