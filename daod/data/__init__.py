"""Datasets, images and label formats. Importing this package does not import torch."""

from daod.data.classes import NO_MATCH, match_class_names, merge_class_lists
from daod.data.dataset import Dataset, concatenate
from daod.data.discovery.opening import open_dataset
from daod.data.formats.image_directory import find_images
from daod.data.images import read_image
from daod.data.overlap import find_shared_images
from daod.data.record import ANY_CLASS, Kind, Record, compute_class_key

__all__ = [
    "ANY_CLASS",
    "NO_MATCH",
    "Dataset",
    "Kind",
    "Record",
    "compute_class_key",
    "concatenate",
    "find_images",
    "find_shared_images",
    "match_class_names",
    "merge_class_lists",
    "open_dataset",
    "read_image",
]
