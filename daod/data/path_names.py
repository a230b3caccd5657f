"""Naming conventions of dataset directories, splits and segmentation masks."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from daod.data.files import get_parent_directory, get_stem
from daod.data.images import is_image

_IMAGES = r"(jpeg|png)?(images?|imgs?)(_2)?|data"
_LABELS = r"annotations?|anns?|labels?(_2)?|xmls?"
_IMAGE_DIRECTORY, _LABEL_DIRECTORY = re.compile(_IMAGES), re.compile(_LABELS)
_CONTENT_AFFIX = re.compile(rf"(^|[ _-])({_IMAGES}|{_LABELS})$|^({_IMAGES}|{_LABELS})[ _-]")
_MASK_DIRECTORY = re.compile(r"(^|[ _-])(masks?|gt|seg(mentations?)?)$")
_MASK_SUFFIX = re.compile(r"[_-](mask|seg|gt|label)$")
_KNOWN_MASK_PATH = re.compile(r"/Segmentation(Class|Object)[^/]*/|_gt(Fine|Coarse)?_\w+\.png$")

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train_?val|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:_?\d{4})?(?![a-z])"
)
_CANONICAL_SPLIT_NAMES = {
    "train_val": "trainval",
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


def normalize_file_name(name: str) -> str:
    """Normalize the case and Unicode form of `name`, which differ between file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(directory: str) -> list[str]:
    """Return the normalized components of a POSIX or Windows path."""
    return [
        part
        for part in re.split(r"[/\\]", normalize_file_name(directory))
        if part not in ("", ".", "..")
    ]


def compute_directory_key(directory: str) -> tuple[str, ...]:
    """Return a key that is equal for `images/train`, `labels/train` and `train_labels`."""
    return tuple(filter(None, (_CONTENT_AFFIX.sub("", part) for part in split_path(directory))))


def is_image_directory(name: str) -> bool:
    return bool(_IMAGE_DIRECTORY.fullmatch(name.lower()))


def is_label_directory(directory: Path) -> bool:
    return bool(_LABEL_DIRECTORY.fullmatch(directory.name.lower()))


def is_dataset_subdirectory(directory: Path) -> bool:
    """Return whether `directory` is named like an image, label or split directory."""
    return (
        is_image_directory(directory.name)
        or is_label_directory(directory)
        or is_split_name(directory.name)
    )


def is_split_name(name: str) -> bool:
    return bool(_SPLIT_WORD.fullmatch(name.lower()))


def find_split_word(name: str) -> str | None:
    """Return the split name that occurs in `name`, such as `val2017` in `instances_val2017`."""
    words = [match[0] for match in _SPLIT_WORD.finditer(name.lower())]
    return words[-1] if words else None


def normalize_split_name(split: str) -> str:
    """Map `valid`, `Validation` or `val2017` to `val`, and so on. Lower-case other names."""
    match = _SPLIT_WORD.fullmatch(split.lower())
    return _CANONICAL_SPLIT_NAMES.get(match[1], match[1]) if match else split.lower()


def filter_out_masks(files: Iterable[str]) -> list[str]:
    """Return the images among `files`, without segmentation masks.

    A name alone is rarely conclusive: `mask/1.png` may show a face mask. A mask also needs a
    matching image, as `masks/a.png` has in `images/a.jpg`, or `a_mask.png` in `a.jpg`.
    """

    @functools.cache
    def classify_directory(directory: str) -> tuple[tuple[str, ...], bool]:
        """Return the directory key without mask components, and whether it may hold masks."""
        key = tuple(
            filter(
                None, (_MASK_DIRECTORY.sub("", part) for part in compute_directory_key(directory))
            )
        )
        in_labels = any(map(_LABEL_DIRECTORY.fullmatch, split_path(directory)[-3:]))
        return key, in_labels or key != compute_directory_key(directory)

    images = list(filter(is_image, files))
    masks, mask_candidates = set(), {}
    for path in images:
        if path.endswith((".png", ".PNG")):
            (directory_key, is_mask_directory), stem = (
                classify_directory(get_parent_directory(path)),
                get_stem(path),
            )
            if _KNOWN_MASK_PATH.search(path):
                masks.add(path)
            elif is_mask_directory or _MASK_SUFFIX.search(stem):
                mask_candidates[path] = directory_key, _MASK_SUFFIX.sub("", stem)
    if mask_candidates:
        image_keys = {
            (classify_directory(get_parent_directory(path))[0], get_stem(path))
            for path in images
            if path not in mask_candidates
        }
        masks.update(path for path, image_key in mask_candidates.items() if image_key in image_keys)
    return [path for path in images if path not in masks]
