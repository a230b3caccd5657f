"""The result of each format's reader, and the helpers that the readers share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daod.data import Dataset
from daod.data.files import get_parent_directory
from daod.data.formats.image_matching import is_other_split_directory
from daod.data.formats.yolo_manifest import find_manifest, load_manifest, read_class_names
from daod.data.formats.yolo_names import read_name_list
from daod.data.path_names import is_split_name, normalize_split_name
from daod.evaluation import Detections
from daod.evaluation.scoring import get_dataset_name
from daod.utils.errors import UserError

LABELS_HINT = "If these are ground-truth labels, pass them with --tgt-labelled."


class PredictionTable(NamedTuple):
    """The D detections of a predictions file, on a target of N images."""

    detections: Detections  # in pixels, with labels that index `names`
    image_indices: np.ndarray  # [D] indices into the target, or `NO_MATCH`
    is_covered: np.ndarray  # [N] whether the file lists the image
    names: list[str]


def read_yolo_names(path: Path, label_files: Sequence[str] = ()) -> dict[int, str]:
    """Return the class name of each index, from a YOLO manifest or a list of one name per line."""
    if find_manifest(path):
        manifest = load_manifest(path)
        if "names" not in manifest.entries:
            raise UserError(f"{path} has no `names`. Add the detector's class names.")
        return read_class_names(manifest, list(label_files))
    names = read_name_list(path, label_files)
    if not names:
        raise UserError(f"{path} is empty. Write the detector's class names, one per line.")
    return names


def is_in_other_split(image_path: str, directory_names: Sequence[str], origin: Path) -> bool:
    """Return whether `directory_names`, listed in `origin`, name another split than the image's.

    This distinguishes the predictions for val/1.jpg from those for train/1.jpg.
    """
    splits = {normalize_split_name(name) for name in directory_names if is_split_name(name)}
    return bool(splits) and is_other_split_directory(
        get_parent_directory(image_path), str(origin), splits
    )


def build_no_common_image_error(path: Path, first_name: str, images: Dataset) -> UserError:
    return UserError(
        f"{path} has no image in common with the target {get_dataset_name(images)}: its first "
        f"entry is {first_name}, and the target's is {images.paths[0]}. Run the detector on the "
        "images of --tgt."
    )
