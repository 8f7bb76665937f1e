"""The tables and charts that a section makes of its figures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Results = Mapping[Any, dict[str, Any]]
"""The figures of each of a section's cases."""
Cells = Mapping[tuple[Any, ...], Mapping[str, str]]
"""By what names a row, and by column."""


class Table(NamedTuple):
    title: str
    keys: Sequence[str]
    """The headings of the columns that name a row."""
    cells: Cells
    note: str = ""

    def __str__(self) -> str:
        """Markdown, padded so that it also reads well in a terminal. An empty column is left out."""
        columns = [name for name in _in_order(self.cells) if any(row.get(name) for row in self.cells.values())]
        lines = [[*self.keys, *columns]]
        lines += [[*map(str, key), *(row.get(name, "") for name in columns)] for key, row in self.cells.items()]
        widths = [max(3, *map(len, column)) for column in zip(*lines)]
        lines.insert(1, ["-" * (width - 1) + "-:"[place >= len(self.keys)] for place, width in enumerate(widths)])
        pads = [str.ljust] * len(self.keys) + [str.rjust] * len(columns)
        rows = ["| " + " | ".join(pad(*each) for pad, *each in zip(pads, line, widths)) + " |" for line in lines]
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, "\n".join(rows)]))


class Chart(NamedTuple):
    title: str
    panels: Mapping[str, Mapping[str, Mapping[int, float]]]
    """By panel and by line, a height for each place."""
    across: str
    level: tuple[str, float]
    """The name and height of a line to stand against."""


def grid(
    results: Results,
    row: Callable[[Any], tuple[Any, ...]],
    column: Callable[[Any], object],
    cell: Callable[[dict[str, Any]], str | None],
) -> Cells:
    """`row` and `column` take a case, and `cell` its figures."""
    cells: dict[tuple[Any, ...], dict[str, str]] = {}
    for case, figures in results.items():
        if text := cell(figures):
            cells.setdefault(row(case), {})[str(column(case))] = text
    return cells


def fastest_peer(figures: dict[str, Any]) -> str | None:
    """Figures have nkern's `seconds`, and those of each of the `peers`."""
    return min(figures["peers"], key=figures["peers"].get, default=None)


def speed_up(figures: dict[str, Any], peer: str | None = None) -> float | None:
    """A peer's time over nkern's: by default, the fastest's."""
    seconds = figures["peers"].get(peer or fastest_peer(figures))
    return seconds and seconds / figures["seconds"]


def share(figures: dict[str, Any]) -> float:
    """Of a copy's bandwidth."""
    return figures["bytes"] / figures["seconds"] / figures["copy rate"]


def lowest_speed_up(results: Results) -> str:
    """A table's note, for cases of an op on rows."""
    found = {case: each for case, figures in results.items() if (each := speed_up(figures))}
    case = min(found, key=found.__getitem__, default=None)
    return f"The lowest is {found[case]:.2f}: `{case.op}` on {case.rows} x {case.width}." if case else ""


def ratio(value: float | None) -> str:
    return f"{value:.2f}" if value else ""


def microseconds(seconds: float | None) -> str:
    return f"{seconds * 1e6:.{int(seconds < 1e-4)}f}" if seconds else ""


def _in_order(cells: Cells) -> list[str]:
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    return sorted(names, key=lambda name: (0, int(name)) if name.isdecimal() else (1, 0))


def tokens_table(results: Results, note: str) -> Table:
    """For a section on whole models."""
    first, cells = next(iter(results)), {}
    plain = next((figures["seconds"] for figures in results.values() if "limit" in figures), 0)
    for case, figures in results.items():
        rate = case.sequences * case.tokens / figures["seconds"]
        cells[case.work, case.quantize or case.dtype, case.sequences, case.tokens] = {
            "tokens/s": f"{rate:,.{int(rate < 100)}f}",
            "share of the limit": ratio(figures.get("limit", 0) / figures["seconds"]),
            "over plain decoding": ratio(rate * plain) if case.tokens == 1 and "limit" not in figures else "",
            "speed-up": ratio(speed_up(figures)),
        }
    return Table(f"{first.size} weights", ["work", "weights", "sequences", "tokens"], cells, note)
