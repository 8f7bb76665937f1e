"""Draws a report's chart."""

from pathlib import Path

from matplotlib import rcParams, ticker
from matplotlib.figure import Figure

from benchmarks.peers.report import Chart

_COLOURS = "#d9480f", "#495057", "#1971c2", "#2f9e44", "#9c36b5", "#e6a700"
_PANELS_ACROSS = 3

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nkern", "font.size": 9, "axes.spines.top": False})
rcParams.update({"axes.spines.right": False, "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"]})


def draw(chart: Chart, path: Path) -> None:
    columns, rows = min(len(chart.panels), _PANELS_ACROSS), -(-len(chart.panels) // _PANELS_ACROSS)
    figure, handles = Figure((3 * columns + 0.5, 2.1 * rows + 0.7), layout="constrained"), {}
    names = list(dict.fromkeys(name for lines in chart.panels.values() for name in lines))
    for number, (title, lines) in enumerate(chart.panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title)
        for name, points in lines.items():
            colour = _COLOURS[names.index(name) % len(_COLOURS)]
            (handles[name],) = axes.plot(*zip(*sorted(points.items())), ".-", color=colour)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%d"))
        axes.xaxis.get_major_locator().set_params(numticks=5)
        handles[chart.level[0]] = axes.axhline(chart.level[1], color="grey", linestyle=":")
        axes.set_ylim(0)
    figure.supxlabel(chart.across, size=9)
    figure.supylabel(chart.title, size=9)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(path, metadata={"Date": None})
