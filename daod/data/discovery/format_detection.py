"""Detecting the dataset at a path and its format. Anything skipped is reported in a note."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from daod.data.files import get_suffix, is_prediction_directory, list_directory
from daod.data.formats import FORMATS, yolo
from daod.data.formats.layout import DatasetLayout, DatasetLocation
from daod.data.path_names import find_split_word, is_dataset_subdirectory
from daod.utils.errors import UserError

_MAX_LISTED_DATASETS = 12

Note = tuple[str, str, int]  # description, first affected file, count


@dataclass(frozen=True)
class DetectedDataset:
    """A dataset's location, format and layout, with the warnings from detection."""

    source: DatasetLocation
    format: str
    layout: DatasetLayout
    notes: list[Note] = field(default_factory=list)


def detect_dataset(path: Path, options: dict[str, str]) -> DetectedDataset | None:
    """Return the dataset at `path`, or None if no format matches.

    Raises:
        UserError: `path` has several datasets that differ in format or have their own image lists.
    """
    source = DatasetLocation(_skip_wrapper_directories(path), options)
    detected = _detect_format(source)
    if not source.path.is_dir() or options.get("format") == "images":
        return detected
    if detected and _has_top_level_labels(detected):
        return _add_other_format_note(detected)

    nested = _detect_nested_datasets(source)
    labelled = [
        item for item in nested.values() if item.layout.label_file or item.layout.has_image_list
    ]
    with_images = [item for item in labelled if item.source.images and "images" not in options]
    is_mixed = with_images and len({item.format for item in labelled}) > 1
    independent = labelled if len(labelled) > 1 else with_images
    has_image_list = any(item.layout.has_image_list for item in independent)
    if len(nested) > 1 and (is_mixed or has_image_list):
        raise _build_multiple_datasets_error(path, nested)

    if len(with_images) == 1 and with_images[0].source.images == source.images:
        # Recurse, because the only nested dataset may itself contain several.
        only_dataset = detect_dataset(with_images[0].source.path, options)
        if only_dataset and only_dataset.layout.has_image_list:
            return only_dataset
    if detected and len(with_images) > 1:
        first_path = str(with_images[0].source.path)
        note = ("labelled directories, read as one dataset", first_path, len(with_images))
        detected = replace(detected, notes=[note])
    return detected and _add_other_format_note(detected)


def _detect_nested_datasets(source: DatasetLocation) -> dict[Path, DetectedDataset]:
    """Return the dataset in each child directory of `source` that contains one."""
    datasets = {}
    for name in list_directory(source.path):
        directory = source.path / name
        if find_split_word(name) or not directory.is_dir():
            continue
        if _may_contain_datasets(directory) and not is_prediction_directory(directory):
            location = DatasetLocation(_skip_wrapper_directories(directory), source.options)
            detected = _detect_format(location)
            if detected and detected.format != "video":  # such as the footage of a dataset
                datasets[directory] = detected
    return datasets


def _build_multiple_datasets_error(path: Path, datasets: dict[Path, DetectedDataset]) -> UserError:
    choices = [f"{directory} ({detected.format})" for directory, detected in datasets.items()]
    if omitted_count := len(choices[_MAX_LISTED_DATASETS:]):
        choices[_MAX_LISTED_DATASETS:] = [f"... and {omitted_count:,} more."]
    return UserError(
        "\n  ".join([f"{path} contains several datasets. Specify one of them:", *choices])
        + "\nTo train on more than one, repeat --src or --tgt."
    )


def _iterate_matching_formats(
    source: DatasetLocation, *, after: str | None = None
) -> Iterator[DetectedDataset]:
    if "format" in source.options:
        names = [source.options["format"]]
    else:  # a YOLO manifest goes first: its dataset may have been converted in place
        preferred = ["yolo"] if yolo.has_manifest_and_labels(source) else []
        names = list(dict.fromkeys([*preferred, *FORMATS]))
    for name in names[names.index(after) + 1 if after else 0 :]:
        if layout := FORMATS[name](source):
            yield DetectedDataset(source, name, layout)


def _detect_format(source: DatasetLocation) -> DetectedDataset | None:
    """Return the first matching format, preferring one that has label files."""
    layouts = _iterate_matching_formats(source)
    first = next(layouts, None)
    if first and not (first.layout.label_file or first.layout.has_image_list):
        return next((candidate for candidate in layouts if candidate.layout.label_file), first)
    return first


def _has_top_level_labels(detected: DetectedDataset) -> bool:
    """Return whether the labels belong to the directory itself, not to a nested dataset."""
    if detected.layout.label_file is None:
        return detected.format == "cityscapes"
    top, *remainder = Path(detected.layout.label_file).relative_to(detected.source.root).parts
    return not remainder or not _may_contain_datasets(Path(top))


def _may_contain_datasets(directory: Path) -> bool:
    return directory.name == "data" or not is_dataset_subdirectory(directory)


def _add_other_format_note(detected: DetectedDataset) -> DetectedDataset:
    """Add a note about labels in a second format, unless it has the same file type."""
    if detected.layout.label_file is None:
        return detected
    with suppress(UserError):
        for other in _iterate_matching_formats(detected.source, after=detected.format):
            label_file = other.layout.label_file
            if label_file and get_suffix(label_file) != get_suffix(detected.layout.label_file):
                description = (
                    f"labels in another format, skipped (,format={other.format} reads them)"
                )
                return replace(detected, notes=[*detected.notes, (description, label_file, 1)])
    return detected


def _skip_wrapper_directories(path: Path) -> Path:
    """Descend through single-child directories, which unpacking an archive creates."""
    for _ in range(3):
        children = [path / name for name in list_directory(path)]
        if len(children) != 1 or not children[0].is_dir() or is_dataset_subdirectory(children[0]):
            break
        path = children[0]
    return path
