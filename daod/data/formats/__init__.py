"""Label format readers and writers.

Each reader module's `find_layout` returns the layout of a dataset in its format, or None.
"""

from collections.abc import Callable

from daod.data.formats import (
    bdd,
    cityscapes,
    coco,
    csv_boxes,
    cvat,
    image_directory,
    kitti,
    label_studio,
    labelme,
    video_frames,
    voc,
    yolo,
)
from daod.data.formats.layout import DatasetLayout, DatasetLocation

# In order of precedence.
FORMATS: dict[str, Callable[[DatasetLocation], DatasetLayout | None]] = {
    "cityscapes": cityscapes.find_layout,
    "bdd": bdd.find_layout,
    "coco": coco.find_layout,
    "cvat": cvat.find_layout,
    "kitti": kitti.find_layout,
    "voc": voc.find_layout,
    "yolo": yolo.find_layout,
    "labelme": labelme.find_layout,
    "label-studio": label_studio.find_layout,
    "csv": csv_boxes.find_layout,
    "images": image_directory.find_layout,
    "video": video_frames.find_layout,
}
