"""Curves with bands, 5.5 inches wide, as PDF, SVG and PNG.

It uses Matplotlib's object interface, so no backend or global state is touched.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import offset_copy

from kvexp.errors import printable

WIDTH = 5.5  # inches, like every length in the layout
_STYLE: Any = {
    "text.parse_math": False,  # names come from the user, and a dollar sign in one is not mathematics
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
    "svg.hashsalt": "kvexp",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 8,
}
_FORMATS: dict[str, Any] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
}
_LEGEND: Any = {"loc": "upper center", "frameon": False, "fontsize": 7, "labelspacing": 0.3, "handlelength": 3}
UNCOMPRESSED = "#333333"

Curves = dict[str, np.ndarray]  # by series, [x value low high, point]; NaN where there is no interval
Look = dict[str, Any]  # Matplotlib's color, marker and linestyle


@dataclass(frozen=True, kw_only=True)
class Plot:
    panels: list[Curves]
    looks: dict[str, Look]  # by series
    title: str
    label: str  # of the values
    is_score: bool
    by_bytes: bool  # else by the ratio
    baseline: tuple[float, float] | None
    frontier: list[tuple[float, float]]


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text with its own fonts
        yield


@_style()
def render(plot: Plot) -> dict[str, bytes]:
    """By format."""
    figure, grid = _lay_out(plot.panels, plot.title)
    xs, values = np.hstack([curve[:2] for curves in plot.panels for curve in curves.values()]).tolist()
    if plot.baseline:
        xs, values = xs + [plot.baseline[0]] * plot.by_bytes, [*values, plot.baseline[1]]
    for axes, curves in zip(grid, plot.panels, strict=True):
        handles = _draw_curves(axes, curves, plot.looks, near=0.012 * float(np.ptp(values)))
        if plot.baseline:
            handles.append(axes.axhline(plot.baseline[1], color=UNCOMPRESSED, ls=":", linewidth=1, label="no_press"))
            axes.plot(*plot.baseline, "*", color=UNCOMPRESSED, visible=plot.by_bytes)
        if plot.frontier:
            steps = np.transpose(plot.frontier)
            handles += axes.step(*steps, where="post", color="#d4d4d4", linewidth=4, zorder=1, label="frontier")
        _label(axes, plot.label, plot.by_bytes, xs)
        below, across = offset_copy(axes.transAxes, figure, y=-0.36), _legend_shape(curves, len(grid))[0]
        axes.legend(handles=handles, bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=across, **_LEGEND)
    if plot.is_score:
        low, high = grid[0].get_ylim()
        grid[0].set_ylim(max(low, -5), min(high, 105))
    files = {}
    for kind, options in _FORMATS.items():
        figure.savefig(buffer := io.BytesIO(), format=kind, **options)
        files[kind] = buffer.getvalue()
    return files


def _wrapped(series: str) -> str:
    return textwrap.fill(printable(series), 36)


def _legend_shape(curves: Curves, n_panels: int) -> tuple[int, int]:
    """Its columns, and at most how many lines of text high it is."""
    names = [_wrapped(series).splitlines() for series in curves] + [["no_press"], ["frontier"]]
    column = 0.56 + 0.058 * max(len(line) for lines in names for line in lines)
    across = min(len(names), max(1, int((WIDTH - 0.5) / min(n_panels, 2) / column)))
    return across, sum(sorted(map(len, names), reverse=True)[: math.ceil(len(names) / across)])


def _lay_out(panels: list[Curves], title: str) -> tuple[Figure, list[Axes]]:
    """By hand: a layout engine would draw the figure once more for every format."""
    across, plot = (1, 2.3) if len(panels) == 1 else (2, 1.6)
    title = textwrap.fill(printable(title), 90)
    tops = [0.08 + 0.16 * len(title.splitlines())]
    for i in range(0, len(panels), across):
        lines = max(_legend_shape(curves, len(panels))[1] for curves in panels[i : i + across])
        tops.append(tops[-1] + plot + 0.5 + 0.135 * lines)
    figure, grid = Figure(figsize=(WIDTH, tops[-1])), list[Axes]()
    figure.text(0.5, 1 - 0.04 / tops[-1], title, ha="center", va="top")
    for i in range(len(panels)):
        left, bottom = (i % across) / across + 0.55 / WIDTH, 1 - (tops[i // across] + plot) / tops[-1]
        box = (left, bottom, 1 / across - 0.67 / WIDTH, plot / tops[-1])
        grid.append(figure.add_axes(box, sharey=grid[0] if grid else None))
    return figure, grid


def _draw_curves(axes: Axes, curves: Curves, looks: dict[str, Look], near: float) -> list[Line2D]:
    """Where later curves come `near` enough to hide one, it is drawn wider, and shows on both sides of them."""
    lone = [series for series, curve in curves.items() if curve.shape[1] == 1]
    later = [curve for curve in curves.values() if curve.shape[1] > 1]
    widening, handles = min(1.5, 6 / len(curves)), []
    for series, (xs, ys, lows, highs) in curves.items():
        look: Look = {"color": looks[series]["color"]}
        hidden = np.zeros(len(xs))
        if series in lone:  # lone points that share a ratio stand side by side
            sharers = [other for other in lone if math.isclose(curves[other][0, 0], xs[0], rel_tol=0.02)]
            nudge = min(5, 20 / len(sharers)) * (sharers.index(series) - (len(sharers) - 1) / 2)
            look["transform"] = offset_copy(axes.transData, axes.get_figure(root=True), x=nudge, units="points")
            look["clip_on"] = False
            axes.plot([xs[0]] * 2, [lows[0], highs[0]], linewidth=0.9, alpha=0.5, **look)
            axes.update_datalim([(xs[0], y) for y in (ys[0], lows[0], highs[0])])
        else:
            axes.fill_between(xs, lows, highs, alpha=min(0.12, 0.35 / len(curves)), linewidth=0, **look)
            later = later[1:]
            covers = np.reshape([_covered(xs, ys, other, near) for other in later], (-1, len(xs))) > 0
            hidden, stretches = covers.sum(0), (covers[:, :-1] & covers[:, 1:]).sum(0)
            for i in np.flatnonzero(stretches):
                wide: Look = {"linewidth": 1.2 + widening * stretches[i], "solid_capstyle": "butt", "alpha": 0.55}
                axes.plot(xs[i : i + 2], ys[i : i + 2], **wide, **look)
        axes.plot(xs, ys, linewidth=1.2, linestyle=looks[series]["linestyle"], **look)
        look |= {"marker": looks[series]["marker"], "linestyle": "", "mec": "white", "mew": 0.4}
        for depth in np.unique(hidden):
            axes.plot(xs[hidden == depth], ys[hidden == depth], markersize=4.5 + 1.6 * widening * depth, **look)
        handles.append(Line2D([], [], linewidth=1.2, markersize=4, label=_wrapped(series), **looks[series]))
    return handles


def _covered(xs: np.ndarray, ys: np.ndarray, other: np.ndarray, near: float) -> np.ndarray:
    within = (xs >= 0.98 * other[0, 0]) & (xs <= 1.02 * other[0, -1])
    return within & (abs(np.interp(xs, *other[:2]) - ys) <= near)


def _label(axes: Axes, label: str, by_bytes: bool, xs: list[float]) -> None:
    if by_bytes:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set(xlabel="bytes, as a share of a 16-bit cache", xlim=(min(xs) / 1.5, max(xs) * 1.4))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set(xlabel="share of the cache removed", xlim=(min(xs) - 0.06, max(xs) + 0.06))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.set_ylabel(label)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
