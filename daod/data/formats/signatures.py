"""Identifying a label file's format from its first bytes."""

import re
from collections.abc import Iterable

from daod.data.files import get_suffix, read_file_header

LABELME, LABEL_STUDIO = "LabelMe", "Label Studio"
COCO_RESULTS = "COCO results"

_MAX_SAMPLED_FILES = 50  # of each file type
_SIGNATURE_BYTES = 1 << 16

# For each file type: a format's name, and the patterns that all match the start of its files.
_SIGNATURES: dict[str, dict[str, tuple[bytes, ...]]] = {
    ".json": {
        LABEL_STUDIO: (
            rb"\A\[",
            rb'"(original_width|was_cancelled|annotation_id|from_name|total_annotations)"\s*:'
            rb'|"(rectanglelabels|polygonlabels)"\s*:|"data"\s*:\s*{\s*"image"\s*:',
        ),
        LABELME: (rb'"(shapes|imageData)"\s*:',),
        COCO_RESULTS: (rb"\A\[", rb'"image_id"\s*:', rb'"category_id"\s*:', rb'"score"\s*:'),
        "CreateML": (rb"\A\[", rb'"annotations?"\s*:', rb'"coordinates"\s*:'),
        "VGG Image Annotator (VIA)": (rb'"(_via_settings|shape_attributes)"\s*:',),
        "Supervisely": (rb'"(classTitle|geometry_config)"\s*:',),
        "Datumaro": (rb'"categories"\s*:\s*{\s*"(label|points|mask)"\s*:',),
        "VoTT": (rb'"asset"\s*:\s*{', rb'"regions"\s*:'),
        "Labelbox": (rb'"(data_row|Labeled Data)"\s*:',),
        "V7 Darwin": (rb'"schema_ref"\s*:\s*"[^"]*darwin',),
        "GeoJSON": (rb'"type"\s*:\s*"FeatureCollection"',),
    },
    ".csv": {
        "Open Images": (rb'\A"?ImageID"?,.*LabelName.*XMin',),
        "VGG Image Annotator (VIA)": (rb"\A.*region_shape_attributes",),
        "Label Studio CSV": (rb"\A(?=.*annotation_id).*lead_time",),
        "Google AutoML": (rb"(?i)\A((train(ing)?|validation|test|unassigned),)?gs://",),
    },
    ".txt": {
        "DOTA": (rb"\A(imagesource:|(-?[\d.]+[ \t]+){8}[A-Za-z][\w -]*\s*(\n|\Z))",),
        "MOTChallenge": (rb"\A\d+, ?-?\d+(, ?-?[\d.]+){7,8}\s*(\n|\Z)",),
        "VisDrone": (rb"\A(\d+,){7}\d+,?\s*(\n|\Z)",),
        "WIDER FACE": (rb"\A\S+\.jpg\n+\d+\n+\d+ \d+ \d+ \d+",),
        "Keras YOLO": (rb"(?i)\A.+\.(jpe?g|png) (\d+,){4}\d+",),
    },
    ".xml": {"LabelMe 3.0 XML": (rb"<annotation", rb"<polygon>[\s\S]*<pt>", rb"<deleted>")},
    ".jsonl": {"JSON Lines": ()},
    ".ndjson": {"JSON Lines": ()},
    ".manifest": {"SageMaker Ground Truth": (rb'"source-ref"',)},
    ".tfrecord": {"TFRecord": ()},
    ".tfrecords": {"TFRecord": ()},
    ".record": {"TFRecord": ()},
    ".odgt": {"ODGT": ()},
    ".parquet": {"Parquet": ()},
    ".xlsx": {"Excel": ()},
}
_COCO = re.compile(rb'(?s)\{.*("images"\s*:\s*\[|"(file_name|category_id)"\s*:)')
_SHARD = re.compile(r"-\d{5}-of-\d{5}$")
_ADVICE = {
    COCO_RESULTS: "These are detections: score them with `daod eval --detections`",
    "Excel": "Save it as CSV",
    "Label Studio CSV": "Export the project as JSON",
}


def identify_format(file: str) -> str | None:
    """Return the name of the file's format, if it has a signature here."""
    signatures = _SIGNATURES.get(_SHARD.sub("", get_suffix(file)))
    header = read_file_header(file, _SIGNATURE_BYTES) if signatures else b""
    if _COCO.match(header):  # converters copy the keys of other formats into it
        return None
    for name, patterns in (signatures or {}).items():
        if all(re.search(pattern, header) for pattern in patterns):
            return name
    return None


def find_unsupported_file(files: Iterable[str]) -> tuple[str, str] | None:
    """Return a file in a format that has no reader, and the format's name, from a sample."""
    files_by_type: dict[str, list[str]] = {}
    for file in files:
        files_by_type.setdefault(get_suffix(file), []).append(file)
    for group in files_by_type.values():
        for file in group[:: len(group) // _MAX_SAMPLED_FILES + 1]:
            if (name := identify_format(file)) not in (None, LABELME, LABEL_STUDIO):
                return file, str(name)
    return None


def describe_unsupported_format(name: str) -> str:
    """Return the error text and advice for the unsupported format `name`."""
    advice = _ADVICE.get(name, "Export or convert them to COCO, VOC, YOLO or CSV")
    return f"labels in the {name} format, which daod does not read. {advice}"
