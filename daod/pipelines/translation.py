"""Applying an image translator to a dataset, and the contact sheet of its results."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from daod.data import Dataset, read_image
from daod.data.drawing import draw_boxes
from daod.runtime.device import autocast, report_memory_errors
from daod.utils.errors import UserError
from daod.utils.file_io import write_atomically
from daod.utils.prefetch import THREAD_COUNT, map_with_prefetch
from daod.utils.progress import track_progress

_SHEET_ROW_COUNT = 5
_TILE_SIZE = (320, 240)
_HEADING_HEIGHT = 18


def get_translated_dataset(source: Dataset, directory: Path) -> Dataset:
    """Return `source` with the paths of its translated images in `directory`."""
    common_directory = os.path.commonpath([Path(path).parent for path in source.paths])
    paths = [
        str(directory / f"{Path(path).relative_to(common_directory)}.jpg") for path in source.paths
    ]
    return replace(source, paths=paths, name=str(directory), intensity=())


@torch.no_grad()
def translate_images(
    generator: torch.nn.Module, source: Dataset, translated: Dataset, *, precision: str
) -> None:
    """Write each image of `source`, translated at full size, to its path in `translated`.

    Existing files are kept. An unreadable image stays missing, and training skips it as it does in
    the source.
    """
    output_paths = dict(zip(source.paths, map(Path, translated.paths), strict=True))
    pending_paths = [path for path, output_path in output_paths.items() if not output_path.exists()]
    device = next(generator.parameters()).device

    def read_pixels(path: str) -> np.ndarray | None:
        try:
            return np.array(read_image(Path(path), intensity=source.intensity))
        except UserError:
            return None

    def generate_images() -> Iterator[tuple[Path, np.ndarray]]:
        loader = map_with_prefetch(read_pixels, pending_paths, THREAD_COUNT)
        for path, pixels in zip(pending_paths, loader, strict=True):
            if pixels is not None:
                images = torch.from_numpy(pixels)[None].to(device).permute(0, 3, 1, 2)
                with autocast(device, precision):
                    images = generator(images / 127.5 - 1)
                images = images.add_(1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)
                yield output_paths[path], images[0].permute(1, 2, 0).contiguous().cpu().numpy()

    def write_image(item: tuple[Path, np.ndarray]) -> None:
        output_path, pixels = item
        with write_atomically(output_path) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, "JPEG", quality=95, subsampling=0)

    with (
        report_memory_errors("Downscale the source's images, or use --preset fast."),
        track_progress("image", len(pending_paths), quiet=not pending_paths) as report_progress,
    ):
        writes = map_with_prefetch(write_image, generate_images(), THREAD_COUNT)
        for written_count, _ in enumerate(writes, 1):
            report_progress(written_count, "")


def write_contact_sheet(
    source: Dataset, translated: Mapping[str, Dataset], target: Dataset, path: Path
) -> None:
    """Write an image with columns for the source, each translated copy, and the target."""
    columns = {"source": source, **translated, "target": target}
    width, height = (side + 4 for side in _TILE_SIZE)
    sheet = Image.new(
        "RGB", (width * len(columns), _HEADING_HEIGHT + height * _SHEET_ROW_COUNT), "white"
    )
    for column, (title, dataset) in enumerate(columns.items()):
        ImageDraw.Draw(sheet).text((column * width + 4, 1), title, "black", font_size=14)
        for row in range(_SHEET_ROW_COUNT):
            tile = _draw_tile(dataset, row * len(dataset) // _SHEET_ROW_COUNT)
            sheet.paste(tile, (column * width + 2, _HEADING_HEIGHT + row * height))
    with write_atomically(path) as temporary_path:
        sheet.save(temporary_path, "JPEG", quality=90)


def _draw_tile(dataset: Dataset, index: int) -> Image.Image:
    record = dataset[index]
    try:
        image = read_image(record.path, min_size=_TILE_SIZE, intensity=dataset.intensity)
    except UserError:
        return Image.new("RGB", _TILE_SIZE, "grey")
    image = ImageOps.contain(image, _TILE_SIZE)
    boxes = record.boxes * (image.width / record.width)
    return draw_boxes(image, boxes, [""] * len(boxes), record.labels)
