"""The named benchmarks: their directories, classes, splits and metrics."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from daod.data.dataset import Dataset
from daod.data.discovery.spec import parse_spec
from daod.data.files import find_child, make_absolute
from daod.data.formats import bdd, cityscapes, kitti, voc
from daod.data.formats.builder import DatasetBuilder
from daod.data.formats.layout import UNSPLIT, DatasetLayout, DatasetLocation
from daod.data.record import Kind, compute_class_key
from daod.utils.errors import UserError

Options = Mapping[str, str]

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
STREET_CLASSES = tuple(cityscapes.CLASSES.values())
_SIX_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A public benchmark dataset.

    Attributes:
        directories: its possible directory names under the data root. "." is the root itself.
        find_layout: returns the layout of such a directory, or None.
        expected_layout, download_source: for the error message if it is missing.
        renames: maps the files' class names to `classes`.
        similar_classes: maps a class to the class for which its objects are ignored.
        default_splits: the split for each role, if not `train` or `val`.
        paper_target_split: the papers' target split, if it includes the evaluation images.
    """

    format: str
    directories: tuple[str, ...]
    find_layout: Callable[[DatasetLocation], DatasetLayout | None]
    classes: tuple[str, ...]
    expected_layout: str
    download_source: str
    metric: str | None = None
    renames: Options = field(default_factory=dict)
    similar_classes: Options = field(default_factory=dict)
    default_splits: Options = field(default_factory=dict)
    paper_target_split: str | None = None

    def locate_layout(self, root: Path, options: Options) -> DatasetLayout | None:
        directories = (root if name == "." else find_child(root, name) for name in self.directories)
        layouts = (
            self.find_layout(DatasetLocation(directory, options))
            for directory in directories
            if directory
        )
        return next(filter(None, layouts), None)

    def build_missing_error(self, name: str, root: Path) -> UserError:
        return UserError(
            f"The benchmark {name} is not in {root}. Expected there:\n  {self.expected_layout}\n"
            f"Get it from {self.download_source}, or set --data-root or $DAOD_DATA."
        )

    def apply_protocol(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the benchmark's classes and metric."""
        if dataset.classes or dataset.labelled:
            similar_labels = [
                label
                for label, name in enumerate(dataset.classes)
                if compute_class_key(name) in self.similar_classes
            ]
            kinds = dataset.kinds.copy()
            kinds[np.isin(dataset.labels, similar_labels)] = Kind.DIFFICULT
            mapping = {**self.renames, **self.similar_classes}
            dataset = replace(dataset, kinds=kinds).with_classes(self.classes, mapping)
        return replace(dataset, metric=self.metric)


def resolve_data_root(data_root: Path | None) -> Path:
    return make_absolute(data_root or os.environ.get("DAOD_DATA") or "data")


def add_paper_target_split(spec: str, data_root: Path | None) -> str:
    """Append the papers' target split to a `--tgt` value.

    Args:
        spec: a DATA string.
        data_root: as for `open_dataset`.

    Returns:
        `spec` with its benchmark's `paper_target_split`. It is unchanged if it already names a
        split, or is not a benchmark that has one.
    """
    parsed = parse_spec(spec)
    benchmark = BENCHMARKS.get(parsed.base.lower())
    if parsed.split or benchmark is None or benchmark.paper_target_split is None:
        return spec
    if benchmark.locate_layout(resolve_data_root(data_root), parsed.options) is None:
        return spec  # a directory that has the benchmark's name
    return f"{spec}:{benchmark.paper_target_split}"


def _build_cityscapes_finder(images: str) -> Callable[[DatasetLocation], DatasetLayout | None]:
    def find_layout(source: DatasetLocation) -> DatasetLayout | None:
        directory = cityscapes.find_official_directory(source.image_root, images)
        return cityscapes.read_layout(source, directory) if directory else None

    return find_layout


def _select_as_unsplit(layout: DatasetLayout | None, *splits: str) -> DatasetLayout | None:
    """Return the first of `splits` that `layout` has, as a layout without splits."""
    readers = [layout.splits[name] for name in splits if layout and name in layout.splits]
    return DatasetLayout({UNSPLIT: readers[0]}) if readers else None


def _find_sim10k(source: DatasetLocation) -> DatasetLayout | None:
    return _select_as_unsplit(voc.find_layout(source, use_lists=False), UNSPLIT)


def _find_kitti(source: DatasetLocation) -> DatasetLayout | None:
    return _select_as_unsplit(kitti.find_layout(source), "training", UNSPLIT)


def _find_artistic(source: DatasetLocation) -> DatasetLayout | None:
    """Find only the train and test lists. The boxes of the `extra` images are placeholders."""
    layout = voc.find_layout(source)
    if layout is None or not {"train", "test"} <= layout.splits.keys():
        return None
    return DatasetLayout({name: layout.splits[name] for name in ("train", "test")})


def _find_voc(source: DatasetLocation) -> DatasetLayout | None:
    devkit = find_child(source.path, "VOCdevkit") or source.path
    directories = [find_child(devkit, name) for name in ("VOC2007", "VOC2012")]
    years = [
        voc.find_layout(DatasetLocation(directory, source.options)) if directory else None
        for directory in directories
    ]
    splits_2007, splits_2012 = (year.splits if year else {} for year in years)
    if "trainval" not in splits_2007 or "trainval" not in splits_2012:
        return None

    def read_both_years(builder: DatasetBuilder) -> None:
        splits_2007["trainval"](builder)
        splits_2012["trainval"](builder)

    if "test" in splits_2007:
        return DatasetLayout({"trainval": read_both_years, "test": splits_2007["test"]})
    return DatasetLayout(
        {"trainval": read_both_years},
        missing_splits={"test": f"Unpack VOC 2007's test set in {devkit}."},
    )


def _build_artistic_benchmark(name: str, size: str, classes: tuple[str, ...]) -> Benchmark:
    return Benchmark(
        format="voc",
        directories=(name, name + size),
        find_layout=_find_artistic,
        classes=classes,
        metric="voc07",
        default_splits={"val": "test"},
        paper_target_split="train+test",
        expected_layout=f"{name}/{{JPEGImages,Annotations,ImageSets/Main/{{train,test}}.txt}}",
        download_source="https://github.com/naoto0804/cross-domain-detection",
    )


_GT_FINE = "cityscapes/gtFine/SPLIT/CITY/*_gtFine_instanceIds.png"

BENCHMARKS = {
    "cityscapes": Benchmark(
        format="cityscapes",
        directories=("cityscapes", "."),
        find_layout=_build_cityscapes_finder(cityscapes.CLEAR),
        classes=STREET_CLASSES,
        expected_layout=f"cityscapes/leftImg8bit/SPLIT/CITY/*_leftImg8bit.png\n  {_GT_FINE}",
        download_source="https://www.cityscapes-dataset.com (leftImg8bit and gtFine, trainvaltest)",
    ),
    "foggy": Benchmark(
        format="cityscapes",
        directories=(
            *("cityscapes", "foggy", "foggy_cityscapes", "foggy-cityscapes", "foggycityscapes"),
            *("cityscapes_foggy", "."),
        ),
        find_layout=_build_cityscapes_finder(cityscapes.FOGGY),
        classes=STREET_CLASSES,
        expected_layout="cityscapes/leftImg8bit_foggy/SPLIT/CITY/*_foggy_beta_0.02.png\n"
        f"  {_GT_FINE}",
        download_source="https://www.cityscapes-dataset.com "
        "(leftImg8bit_trainvaltest_foggy and gtFine)",
    ),
    "sim10k": Benchmark(
        format="voc",
        directories=("sim10k", "sim_10k"),
        find_layout=_find_sim10k,
        classes=("car",),
        metric="voc07",
        expected_layout="sim10k/VOC2012/{JPEGImages,Annotations}",
        download_source="https://fcav.engin.umich.edu/projects/driving-in-the-matrix",
    ),
    "kitti": Benchmark(
        format="kitti",
        directories=("kitti",),
        find_layout=_find_kitti,
        classes=("car",),
        similar_classes={"van": "car"},
        metric="voc07",
        expected_layout="kitti/training/{image_2,label_2}",
        download_source="https://www.cvlibs.net/datasets/kitti/eval_object.php "
        "(left colour images, labels)",
    ),
    "bdd100k": Benchmark(
        format="bdd",
        directories=("bdd100k",),
        find_layout=bdd.find_layout,
        classes=(*STREET_CLASSES, "traffic light", "traffic sign"),
        renames={"pedestrian": "person", "bike": "bicycle", "motor": "motorcycle"},
        expected_layout="bdd100k/images/100k/SPLIT/*.jpg\n  bdd100k/labels/det_20/det_SPLIT.json",
        download_source="http://bdd-data.berkeley.edu (100K images and Detection 2020 labels)",
    ),
    "voc": Benchmark(
        format="voc",
        directories=("voc", "pascal_voc", "."),
        find_layout=_find_voc,
        classes=VOC_CLASSES,
        metric="voc07",
        default_splits={"val": "test"},
        expected_layout="VOCdevkit/{VOC2007,VOC2012}/{JPEGImages,Annotations,ImageSets/Main/trainval.txt}",
        download_source="http://host.robots.ox.ac.uk/pascal/VOC "
        "(2007 trainval and test, 2012 trainval)",
    ),
    "clipart": _build_artistic_benchmark("clipart", "1k", VOC_CLASSES),
    "watercolor": _build_artistic_benchmark("watercolor", "2k", _SIX_CLASSES),
    "comic": _build_artistic_benchmark("comic", "2k", _SIX_CLASSES),
}
