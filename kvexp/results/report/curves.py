"""The figures for a paper: each press's curve against the ratio, and against bytes.

They use Matplotlib's object interface, so no backend or global state is touched.
"""

import io
import math
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import offset_copy

from kvexp.errors import printable
from kvexp.results.analysis.intervals import Estimate
from kvexp.results.analysis.pairing import is_baseline
from kvexp.results.analysis.points import Group, Point
from kvexp.results.report import wording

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
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#8c564b",
    "#a3a800",
    "#e7298a",
)
_UNCOMPRESSED = "#333333"
_MARKERS, _DASHES = "os^DvP<X>p", ("-", "--", "-.", ":")
_CURVES_A_PANEL = 10
_LABELS = {"nll": "NLL (nats a token)", "kl": "KL from no_press (nats a token)"}

Curves = dict[str, np.ndarray]  # by series, [x value low high, point]; NaN where there is no interval
Look = dict[str, Any]


@dataclass(frozen=True)
class Picture:
    name: str  # of its files
    caption: str
    files: dict[str, bytes]  # by format


def write_figures(groups: Sequence[Group], folder: Path, colours: dict[str, int]) -> dict[Group, list[Picture]]:
    """`colours` holds places in the palette by press, and gains the presses that it lacks."""
    looks, pictures = _looks(groups, colours), {}
    for number, group in enumerate(groups, 1):
        suffix, title = (f"_{number}", group.title) if len(groups) > 1 else ("", "")
        pictures[group] = list(_pictures(group, looks, suffix, title))
        for picture in pictures[group]:
            folder.mkdir(exist_ok=True)
            for kind, content in picture.files.items():
                (folder / f"{picture.name}.{kind}").write_bytes(content)
    return pictures


def _looks(groups: Sequence[Group], known: dict[str, int]) -> dict[str, Look]:
    """By series. A press's variants share its colour, and differ in dashes and markers."""
    variants: dict[str, dict[str, None]] = defaultdict(dict)
    for point in (point for group in groups for point in group.points):
        variants[point.cell.press][point.series] = None
    for press in [press for press in variants if press not in (*known, "no_press")]:
        here, anywhere = Counter(known.get(other) for other in variants), Counter(known.values())
        known[press] = min(range(len(_COLOURS)), key=lambda i: (here[i], anywhere[i]))
    looks, drawn = {}, Counter[int | None]()
    for press, names in variants.items():
        for i, series in enumerate(names):
            place = known.get(press)
            looks[series] = {
                "color": _UNCOMPRESSED if place is None else _COLOURS[place],
                "marker": _MARKERS[((place or 0) + drawn[place]) % len(_MARKERS)],
                "linestyle": _DASHES[i % len(_DASHES)],
            }
            drawn[place] += 1
    return looks


def _pictures(group: Group, looks: dict[str, Look], suffix: str, title: str) -> Iterator[Picture]:
    def main(point: Point) -> Estimate | None:
        return point.estimates["mean"] if point.estimates else None

    name = group.measure.name
    label = _LABELS.get(name, wording.measure_name(group.measure, group.runs))
    wanted = [(name, label, main, False)] + [(f"{name}_by_bytes", label, main, True)] * group.bytes_differ_from_ratios
    wanted += [("kl", _LABELS["kl"], _kl, False)] * (name != "kl")
    for name, label, measured, by_bytes in wanted:
        if files := _draw(group, looks, measured, label, title, by_bytes):
            yield Picture(name + suffix, f"{label} against {'bytes' if by_bytes else 'the achieved ratio'}", files)


def _kl(point: Point) -> Estimate | None:
    """Seeds' intervals cannot be pooled, so with several there is none."""
    found = [run.summary["fidelity"]["kl"] for run in point.runs if run.summary and "kl" in run.summary["fidelity"]]
    if len(found) < len(point.runs):
        return None
    return (
        found[0]
        if len(found) == 1
        else {**found[0], "value": fmean(f["value"] for f in found), "low": None, "high": None}
    )


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text with its own fonts
        yield


@_style()
def _draw(
    group: Group,
    looks: dict[str, Look],
    measured: Callable[[Point], Estimate | None],
    label: str,
    title: str,
    by_bytes: bool,
) -> dict[str, bytes]:
    """Empty where nothing but the baseline was measured."""
    places = {}
    for point in group.points:
        x, found = point.mean("cache_share" if by_bytes else "achieved_ratio"), measured(point)
        if found and x is not None and (x > 0 or not by_bytes):  # the axis of bytes is logarithmic
            places[point] = (x, found["value"], found["low"], found["high"])
    baseline = next((place for point, place in places.items() if is_baseline(point.cell)), None)
    by_press: dict[str, Curves] = defaultdict(dict)
    for series, points in group.series.items():
        if drawn := [places[point] for point in points if point in places and not is_baseline(point.cell)]:
            by_press[points[0].cell.press][series] = np.array(sorted(drawn, key=lambda p: p[0]), dtype=float).T
    panels: list[Curves] = []
    for curves in by_press.values():  # a press's variants stay together
        if not panels or len(panels[-1]) + len(curves) > _CURVES_A_PANEL:
            panels.append({})
        panels[-1] |= curves
    if not panels:
        return {}
    frontier = sorted(places[point][:2] for point in group.frontier if point in places) if by_bytes else []
    figure, grid = _lay_out(panels, title)
    for axes, curves in zip(grid, panels, strict=True):
        handles = _draw_curves(axes, curves, looks, np.ptp([place[1] for place in places.values()]))
        if baseline:
            handles.append(axes.axhline(baseline[1], color=_UNCOMPRESSED, linestyle=":", linewidth=1, label="no_press"))
            axes.plot(*baseline[:2], "*", color=_UNCOMPRESSED, visible=by_bytes, scalex=by_bytes)
        if frontier:
            xs, ys = zip(*frontier, strict=True)
            handles += axes.step(
                xs, ys, where="post", color="#bbbbbb", linewidth=4, alpha=0.6, zorder=1, label="frontier"
            )
        _label(
            axes, label, by_bytes, [x for point, (x, *_) in places.items() if by_bytes or not is_baseline(point.cell)]
        )
        below = offset_copy(axes.transAxes, figure, y=-0.4)
        options: Any = {"frameon": False, "fontsize": 7, "labelspacing": 0.3, "handlelength": 3, "borderpad": 0}
        axes.legend(
            handles=handles,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=below,
            ncols=_legend_shape(curves, len(panels))[0],
            **options,
        )
    if group.measure.scale == "score" and measured is not _kl:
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


def _draw_curves(axes: Axes, curves: Curves, looks: dict[str, Look], span: float) -> list[Line2D]:
    """Where later curves would hide a curve, it is drawn wider, so that it shows on both sides of them."""
    handles, everything = [], list(curves.values())
    lone = [series for series, curve in curves.items() if curve.shape[1] == 1]
    for i, (series, (xs, ys, lows, highs)) in enumerate(curves.items()):
        look: Look = {"color": looks[series]["color"]}
        hidden = np.zeros(len(xs))
        if series in lone:  # lone points that share a ratio stand side by side
            sharers = [other for other in lone if math.isclose(curves[other][0, 0], xs[0], rel_tol=0.02)]
            nudge = 5 * (sharers.index(series) - (len(sharers) - 1) / 2)
            look["transform"] = offset_copy(axes.transData, axes.get_figure(root=True), x=nudge, units="points")
            axes.plot([xs[0]] * 2, [lows[0], highs[0]], linewidth=0.9, alpha=0.5, **look)
            axes.update_datalim([(xs[0], y) for y in (ys[0], lows[0], highs[0])])
        else:
            axes.fill_between(xs, lows, highs, alpha=min(0.12, 0.35 / len(curves)), linewidth=0, **look)
            covers = [
                abs(np.interp(xs, *other[:2]) - ys) <= 0.012 * span
                for other in everything[i + 1 :]
                if other.shape[1] > 1
            ]
            covers = np.array(covers, dtype=bool).reshape(-1, len(xs))  # [later curve, point]
            hidden = covers.sum(0)
            for j, depth in enumerate((covers[:, :-1] & covers[:, 1:]).sum(0)):
                if depth:
                    axes.plot(xs[j : j + 2], ys[j : j + 2], linewidth=1.2 + 1.5 * depth, solid_capstyle="butt", **look)
        axes.plot(xs, ys, linewidth=1.2, linestyle=looks[series]["linestyle"], **look)
        for depth in np.unique(hidden):
            marker: Any = {"marker": looks[series]["marker"], "markersize": 4.5 + 2.5 * depth, "linestyle": ""}
            axes.plot(
                xs[hidden == depth], ys[hidden == depth], markeredgecolor="white", markeredgewidth=0.4, **marker, **look
            )
        handles.append(Line2D([], [], linewidth=1.2, markersize=4, label=_wrapped(series), **looks[series]))
    return handles


def _label(axes: Axes, label: str, by_bytes: bool, xs: list[float]) -> None:
    if by_bytes:
        axes.set_xscale("log", base=2)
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
