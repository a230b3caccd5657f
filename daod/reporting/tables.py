"""Tables of metrics, printed to stdout or plotted."""

from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from daod.data.fonts import get_font_paths, make_drawable
from daod.utils.file_io import OUTPUT_ERROR_HINT, report_write_errors
from daod.utils.text import escape_unprintable

MetricTable = dict[str, dict[str, float]]  # by row, then by column
_PrintableTable = Mapping[str, Mapping[str, float | str]]


def print_metrics(
    title: str, metrics: _PrintableTable, published: MetricTable | None = None
) -> None:
    """Print `metrics`, each followed by its `published` value in parentheses, if it has one."""
    published = published or {}
    table = Table("", box=box.SIMPLE, show_edge=False)
    columns = _list_columns(metrics, published)
    for column in columns:
        table.add_column(escape_unprintable(column), justify="right")
    for row_name, row in metrics.items():
        cells = [_format_cell(column, row, published.get(row_name, {})) for column in columns]
        table.add_row(escape_unprintable(row_name), *cells)
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    console.print(f"\n{escape_unprintable(title)}")
    console.print(table)


def plot_metrics(
    title: str, metrics: MetricTable, path: Path, *, is_line_chart: bool = False
) -> None:
    """Save a chart with the columns along the x axis, and bars or a line for each row."""
    from matplotlib import font_manager, rc_context
    from matplotlib.figure import Figure

    columns = _list_columns(metrics)
    font_families = []
    for font_path in get_font_paths():
        font_manager.fontManager.addfont(font_path)
        font_families.append(font_manager.get_font(font_path).family_name)
    with rc_context({"text.parse_math": False, "font.family": font_families}):
        figure = Figure(figsize=(max(6, 0.8 * len(columns)), 4), layout="constrained")
        axes = figure.subplots()
        legend_handles: list = []
        for row_index, row in enumerate(metrics.values()):
            values = [row.get(column, float("nan")) for column in columns]
            if is_line_chart:
                legend_handles += axes.plot(values, "o-")
            else:
                bar_width = 0.8 / len(metrics)
                offset = bar_width * (row_index + 0.5) - 0.4
                positions = [index + offset for index in range(len(columns))]
                legend_handles.append(axes.bar(positions, values, bar_width))
        labels = [make_drawable(column) for column in columns]
        axes.set_xticks(range(len(columns)), labels, rotation=30 if len(columns) > 6 else 0)
        axes.set_title(title, wrap=True, fontsize=10)
        axes.legend(legend_handles, list(metrics))
        with report_write_errors(path, OUTPUT_ERROR_HINT):
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=120)


def _list_columns(*tables: _PrintableTable) -> list[str]:
    return list(dict.fromkeys(key for table in tables for row in table.values() for key in row))


def _format_cell(
    column: str, row: Mapping[str, float | str], published_row: Mapping[str, float]
) -> str:
    value = row.get(column, "-")
    text = str(value) if isinstance(value, int | str) else f"{value:.1f}"
    return f"{text} ({published_row[column]})" if column in published_row else text
