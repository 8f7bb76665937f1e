"""Charts of one run's measurements."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from matplotlib import rcParams, ticker
from matplotlib.figure import Figure

from benchmarks.peers.report import Outcomes

_COLOURS = {"nkern": "#d9480f", "eager": "#495057", "compile": "#1971c2", "liger": "#2f9e44", "cupy": "#9c36b5"}
_COLOURS |= {"jax": "#e6a700", "peer": "#495057"}
_LABELS = {"eager": "torch eager", "compile": "torch.compile", "liger": "Liger", "cupy": "CuPy", "jax": "JAX"}
_LABELS["peer"] = "the dense peer"
_MOST_BARS, _PANELS_ACROSS = 12, 3

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nkern", "font.size": 9, "axes.spines.top": False})
rcParams.update({"axes.spines.right": False, "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"]})

Curves = dict[str, dict[str, dict[int, float]]]
"""By panel and by entrant, a height for each place."""


def charts(bandwidth: Outcomes, products: Outcomes) -> Iterator[tuple[str, Figure]]:
    """Each with a word for its file's name. Bandwidth is shown for the first dtype, on the largest inputs."""
    if bandwidth:
        dtype, most = next(iter(bandwidth)).dtype, max(case.rows * case.width for case in bandwidth)
        chosen = {case: t for case, t in bandwidth.items() if case.dtype == dtype and case.rows * case.width > most / 2}
        rates: Curves = defaultdict(lambda: defaultdict(dict))
        for case, timing in chosen.items():
            for name, seconds in ({"nkern": timing.seconds} | timing.rivals).items():
                rates[case.op][name][case.width] = timing.nbytes / seconds / 1e9
        copy = statistics.median(timing.copy_rate for timing in chosen.values()) / 1e9
        if swept := {op: curves for op, curves in rates.items() if len(curves["nkern"]) > 2}:
            yield "widths", _panels(swept, "width", f"GB/s, {dtype}", copy)
        elif len(rates) <= _MOST_BARS:
            yield "ops", _bars(rates, "GB/s at {0.rows} x {0.width}, {0.dtype}".format(next(iter(chosen))), copy)
    flops: Curves = defaultdict(lambda: defaultdict(dict))
    for product, race in products.items():
        panel = flops["{}, {} x {}".format(product.format, *product.shape)]
        panel["nkern"][product.rows] = race.flops / race.seconds / 1e12
        if race.peer_seconds and product.device != "webgpu":
            panel["peer"][product.rows] = race.flops / race.peer_seconds / 1e12
    if swept := {title: curves for title, curves in flops.items() if len(curves["nkern"]) > 3}:
        yield "rows", _panels(swept, "rows", "TFLOP/s", None)


def _panels(panels: Curves, across: str, up: str, copy: float | None) -> Figure:
    """Without a copy's rate to stand against, the heights span decades."""
    columns, rows = min(len(panels), _PANELS_ACROSS), -(-len(panels) // _PANELS_ACROSS)
    figure, handles = Figure((3 * columns + 0.5, 2.1 * rows + 0.7), layout="constrained"), {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title)
        for name, points in curves.items():
            (handles[name],) = axes.plot(*zip(*sorted(points.items())), ".-", color=_COLOURS[name])
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%d"))
        axes.xaxis.get_major_locator().set_params(numticks=5)
        if copy:
            handles["a copy"] = axes.axhline(copy, color="grey", linestyle=":")
            axes.set_ylim(0)
        else:
            axes.set_yscale("log")
    figure.supxlabel(across, size=9), figure.supylabel(up, size=9)
    labels = [_LABELS.get(name, name) for name in handles]
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure


def _bars(rates: Curves, across: str, copy: float) -> Figure:
    names = list(dict.fromkeys(name for curves in rates.values() for name in curves))
    figure, thickness = Figure((7, 0.13 * len(rates) * len(names) + 0.9), layout="constrained"), 0.8 / len(names)
    axes = figure.add_subplot(xlabel=across)
    for number, name in enumerate(names):
        lengths = [max(curves.get(name, {0: 0}).values()) for curves in rates.values()]
        places = [place - 0.4 + (number + 0.5) * thickness for place in range(len(rates))]
        axes.barh(places, lengths, thickness, color=_COLOURS[name], label=_LABELS.get(name, name))
    axes.axvline(copy, color="grey", linestyle=":", label="a copy")
    axes.set_yticks(range(len(rates)), rates)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(names) + 1, frameon=False)
    return figure
