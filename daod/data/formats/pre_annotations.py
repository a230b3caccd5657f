"""Writers of detections as pre-annotations, which Label Studio and CVAT import for correction.

Neither output is readable as ground truth: Label Studio's boxes are `predictions`, which its reader
skips, and CVAT's XML is in a ZIP archive.
"""

import json
import zipfile
from abc import abstractmethod
from contextlib import ExitStack
from urllib.parse import quote
from xml.etree import ElementTree

from daod.data.files import MODEL_LABELLED_NOTICE
from daod.data.formats.writers import LabelledImage, Writer, to_xml_text

_LOCAL_FILES_URL = "/data/local-files/?d=images/"


class _ProjectWriter(Writer):
    """Collects the images, and writes its files after the last."""

    def _start_output(self, resources: ExitStack) -> None:
        self._images: list[LabelledImage] = []
        self.classes = [to_xml_text(name) for name in self.classes]  # both tools store XML
        resources.callback(self._write_project)

    def _write_labels(self, image: LabelledImage) -> None:
        self._images.append(image)

    @abstractmethod
    def _write_project(self) -> None: ...

    def _write_json(self, name: str, value: object) -> None:
        (self.output_directory / name).write_text(json.dumps(value, indent=1) + "\n")


class LabelStudioWriter(_ProjectWriter):
    """Writes `tasks.json`, and the labelling interface `config.xml`."""

    def _write_project(self) -> None:
        view = ElementTree.Element("View")
        _add_element(view, "Image", name="image", value="$image", zoom="true")
        labels = _add_element(view, "RectangleLabels", name="label", toName="image")
        for name in self.classes:
            _add_element(labels, "Label", value=name)
        (self.output_directory / "config.xml").write_bytes(_serialize_xml(view))
        self._write_json("tasks.json", [self._build_task(image) for image in self._images])

    def _build_task(self, image: LabelledImage) -> dict[str, object]:
        results = [
            {
                "id": f"box{index}",
                "type": "rectanglelabels",
                "from_name": "label",
                "to_name": "image",
                "original_width": image.width,
                "original_height": image.height,
                "image_rotation": 0,
                "score": score,
                "value": {
                    "x": 100 * x1 / image.width,
                    "y": 100 * y1 / image.height,
                    "width": 100 * (x2 - x1) / image.width,
                    "height": 100 * (y2 - y1) / image.height,
                    "rotation": 0,
                    "rectanglelabels": [self.classes[label]],
                },
            }
            for index, (x1, y1, x2, y2, score, label) in enumerate(image.boxes)
        ]
        return {
            "data": {"image": _LOCAL_FILES_URL + quote(str(image.name))},
            "predictions": [{"model_version": MODEL_LABELLED_NOTICE, "result": results}],
        }


class CvatWriter(_ProjectWriter):
    """Writes `annotations.zip` in the format "CVAT 1.1", and the task's `labels.json`."""

    def _write_project(self) -> None:
        root = ElementTree.Element("annotations")
        _add_element(root, "version").text = "1.1"
        task = _add_element(_add_element(root, "meta"), "task")
        _add_element(task, "name").text = MODEL_LABELLED_NOTICE
        labels = _add_element(task, "labels")
        for name in self.classes:
            _add_element(_add_element(labels, "label"), "name").text = name
        # CVAT numbers a task's frames in the order of their names.
        for frame, image in enumerate(sorted(self._images, key=lambda image: str(image.name))):
            entry = _add_element(
                root, "image", id=frame, name=image.name, width=image.width, height=image.height
            )
            for box in image.boxes:
                values = (f"{value:.2f}" for value in box[:4])
                corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), values, strict=True))
                name = self.classes[box.label]
                _add_element(entry, "box", label=name, source="auto", occluded=0, **corners)
        with zipfile.ZipFile(self.output_directory / "annotations.zip", "w") as archive:
            archive.writestr("annotations.xml", _serialize_xml(root))
        definitions = [
            {"name": name, "type": "rectangle", "attributes": []} for name in self.classes
        ]
        self._write_json("labels.json", definitions)


def _add_element(
    parent: ElementTree.Element, tag: str, **attributes: object
) -> ElementTree.Element:
    values = {name: to_xml_text(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, values)


def _serialize_xml(root: ElementTree.Element) -> bytes:
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8") + b"\n"
