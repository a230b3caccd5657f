"""The result of an evaluation, and its JSON and table formats."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from daod.utils.text import escape_unprintable


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Average precision in percent, unrounded. Only the COCO metric has `ap` and `ap75`."""

    ap50: float
    ap: float | None = None
    ap75: float | None = None
    per_class: dict[str, float]  # AP50 of each class in the mean
    protocol: str  # the metric, the dataset and each condition that affects the result
    notes: tuple[str, ...] = ()  # warnings, such as excluded classes or data leakage

    def extend_protocol(self, conditions: Iterable[str], notes: Iterable[str] = ()) -> "Scores":
        """Return these scores with `conditions` appended to the protocol, and with `notes`."""
        protocol = "; ".join([self.protocol, *conditions])
        return replace(self, protocol=protocol, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `daod eval --json` prints."""
        fields = asdict(self) | {"notes": list(self.notes)}
        return {name: value for name, value in fields.items() if value is not None}


def print_scores(scores: Scores) -> None:
    """Print the per-class table, the protocol and the notes on stdout."""
    table = Table(box=box.SIMPLE, show_edge=False, show_footer=True)
    table.add_column("class", footer="mean", overflow="fold")
    table.add_column("AP50", footer=f"{scores.ap50:.1f}", justify="right")
    for name, ap50 in scores.per_class.items():
        table.add_row(Text(escape_unprintable(name)), f"{ap50:.1f}")

    lines = [] if scores.ap is None else [f"AP {scores.ap:.1f}, AP75 {scores.ap75:.1f}"]
    lines += [f"Protocol: {scores.protocol}", *(f"Note: {note}" for note in scores.notes)]
    console = Console()
    console.print(table)
    for line in lines:
        console.print(Text(escape_unprintable(line)), soft_wrap=True)
