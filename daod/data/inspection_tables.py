"""Console output of `daod inspect`."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from daod.data.inspection import PERCENTILES
from daod.utils.text import escape_unprintable

_STATISTIC_TITLES = {
    "shorter_side_px": "shorter side of an image, px",
    "object_size_percent": "object size, % of that side",
    "objects_per_image": "objects per non-empty image",
    "brightness_percent": "brightness, %",
    "contrast_percent": "contrast, %",
    "saturation_percent": "saturation, %",
}


def print_description(summary: dict[str, Any]) -> None:
    """Print the result of `inspection.describe_dataset`."""
    sizes = ", ".join(
        "{width}x{height} ({images:,})".format(**size) for size in summary["image_sizes"]
    )
    _print_line(f"{summary['name']}: {summary['format']}, {summary['images']:,} images", "bold")
    if sizes:
        _print_line(f"Most common sizes: {sizes}")

    splits = dict(summary["splits"])
    if len(splits) != 1:
        splits["all" if splits else "count"] = summary
    size_heading = f"size, px ({'/'.join(map(str, PERCENTILES))}%)"
    table = _create_table("", *splits, *([size_heading] if summary["box_sizes"] else []))

    def add_row(title: str, counts: Sequence[int], *extra_cells: str) -> None:
        table.add_row(escape_unprintable(title), *(f"{count:,}" for count in counts), *extra_cells)

    add_row("images", [split["images"] for split in splits.values()])
    if summary["boxes"]:
        add_row("  without objects", [split["images_without_objects"] for split in splits.values()])
        table.add_section()
        for name in summary["boxes"]:
            size = summary["box_sizes"].get(name)
            size_cells = [" / ".join(f"{side:.0f}" for side in size)] if size else []
            add_row(name, [split["boxes"][name] for split in splits.values()], *size_cells)
        table.add_section()
        add_row("objects", [sum(split["boxes"].values()) for split in splits.values()])
    for key, title in (("difficult", "  difficult, not scored"), ("ignored", "ignored regions")):
        if summary[key]:
            add_row(title, [sum(split[key].values()) for split in splits.values()])
    _create_console().print(table)

    if not summary["boxes"]:
        _print_line("No labels were found. It can serve as --tgt.")
    for note in summary["repairs"]:
        _print_line(f"Note: {note}")
    _print_overlaps(summary)


def print_comparison(summary: dict[str, Any]) -> None:
    """Print the result of `inspection.compare_datasets`."""
    table = _create_table("median", "source", "target")
    for key, title in _STATISTIC_TITLES.items():
        values = (summary[side][key] for side in ("source", "target"))
        table.add_row(title, *("" if value is None else f"{value:g}" for value in values))
    _create_console().print(table)
    for side in ("source", "target"):
        if names := summary[f"only_in_{side}"]:
            _print_line(f"Only in the {side}: {', '.join(names)}. Match them with --map OLD=NEW.")
    _print_overlaps(summary)


def _print_overlaps(summary: dict[str, Any]) -> None:
    for overlap in summary["overlaps"]:
        _print_line(
            f"Warning: images in both {overlap['trained']} and {overlap['scored']} inflate scores: "
            f"{len(overlap['images']):,} (first: {overlap['images'][0]})",
            "yellow",
        )


def _create_table(first: str, *others: str) -> Table:
    table = Table(box=box.HORIZONTALS)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(escape_unprintable(heading), justify="right", overflow="fold")
    return table


def _print_line(text: str, style: str | None = None) -> None:
    _create_console().print(escape_unprintable(text), style=style, soft_wrap=True)


def _create_console() -> Console:
    """Return a console with markup disabled, because names come from the user's files."""
    return Console(markup=False, emoji=False, highlight=False)
