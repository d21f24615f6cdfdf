"""Pictures, as bytes. They use Matplotlib's object interface, so no backend or global state is touched."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from kvexp.results.analysis.intervals import Estimate
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.summary import Summary

_STYLE: Any = {
    "text.parse_math": False,  # names come from the user, and a dollar sign in one is not mathematics
    "svg.fonttype": "none",
    "svg.hashsalt": "kvexp",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MARKERS = "os^Dv"
_SERIES_PER_PANEL = 6  # with more, each press gets a panel of its own
_PANELS_ACROSS = 3

Point = tuple[float, Estimate]  # the achieved ratio, and what was measured there
Curves = dict[str, list[Point]]


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws an SVG's text with its own fonts
        yield


@_style()
def budget_histogram(name: str, summary: Summary) -> bytes:
    """A bar for each layer's budget and a dot for each of its heads, as PNG."""
    kept = np.array(summary["kept_per_head"])  # [layer, KV head]
    layers = np.arange(len(kept))
    figure = Figure(figsize=(8, 3.6))
    axes = figure.add_axes((0.09, 0.13, 0.89, 0.71))
    axes.vlines(layers, 0, kept.mean(1), color="#9ecae1", linewidth=400 / (len(kept) + 1))
    axes.plot(layers.repeat(kept.shape[1]), kept.ravel(), ".", color="#08306b", markersize=4, clip_on=False)
    axes.set(xlabel="layer", ylabel="pairs kept", xlim=(-1, len(kept)), ylim=(0, max(kept.max(), 1) * 1.05))
    axes.set_xticks(layers[:: math.ceil(len(kept) / 9)])
    axes.yaxis.set_major_locator(MaxNLocator(5))
    figure.text(0.09, 0.94, name, weight="bold")
    caption = f"Bars: mean over KV heads. Dots: single heads. Contexts average {summary['context_tokens']:,.0f} tokens."
    figure.text(0.09, 0.885, caption, color="#555555")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def heat_map(values: np.ndarray, colours: str, top: float) -> bytes:
    """One pixel a value, from 0 to `top`, as PNG. The page scales it."""
    buffer = io.BytesIO()
    imsave(buffer, values, vmin=0, vmax=top, cmap=colours, format="png")
    return buffer.getvalue()


@_style()
def against_ratio(
    analyses: Sequence[Analysis], measure: Callable[[Summary], Estimate | None], label: str
) -> bytes | None:
    """A curve with its band for each series, and the uncompressed model as a level line, as SVG.

    The runs must share their rows and their baseline. None where nothing was measured.
    """
    by_press: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    baseline, demoted = None, {analysis.series for analysis in analyses if analysis.run.cell.twin_key}
    for analysis in analyses:
        cell = analysis.run.cell
        if analysis.summary and (found := measure(analysis.summary)):
            if cell.key == cell.baseline_key:
                baseline = found
            else:
                by_press[cell.press][analysis.series].append((analysis.summary["achieved_ratio"], found))
    everything = {name: points for curves in by_press.values() for name, points in curves.items()}
    if not everything:
        return None
    panels = [everything] if len(everything) <= _SERIES_PER_PANEL else list(by_press.values())
    across = 2 if len(panels) == 4 else min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(7.6, 3.8) if len(panels) == 1 else (12, 0.5 + 2.8 * down), layout="constrained")
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, curves in zip(grid, panels, strict=False):
        for name in everything.keys() - curves.keys():
            ratios, values, _, _ = _columns(everything[name])
            axes.plot(ratios, values, color="#dddddd", linewidth=0.8, zorder=1)
        _draw_panel(axes, curves, baseline, demoted)
        axes.tick_params(labelbottom=True)
        if len(panels) == 1:
            axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        else:
            lines = axes.get_legend_handles_labels()[0][-len(curves) :]
            axes.legend(handles=lines, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    for axes in grid[len(panels) :]:
        axes.remove()
    achieved = [ratio for points in everything.values() for ratio, _ in points]
    grid[0].set_xlim(max(min(achieved) - 0.08, -0.02), min(max(achieved) + 0.08, 1.02))
    figure.supxlabel("achieved ratio (fraction of the cache removed)", fontsize=10, x=0.4 if len(panels) == 1 else 0.5)
    key = " (grey: the other presses" + "; dotted: uncompressed" * bool(baseline) + ")"
    figure.suptitle(label + key * (len(panels) > 1), fontsize=11, x=0.005, ha="left")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _draw_panel(axes: Axes, curves: Curves, baseline: Estimate | None, demoted: set[str]) -> None:
    if baseline:
        axes.axhline(baseline["value"], color="#333333", linestyle=":", linewidth=1.2, label="uncompressed")
        if baseline["low"] is not None and baseline["high"] is not None:
            axes.axhspan(baseline["low"], baseline["high"], color="#333333", alpha=0.05, linewidth=0)
    for i, (name, points) in enumerate(curves.items()):
        ratios, values, lows, highs = _columns(points)
        style: Any = {"color": f"C{i % 10}"}
        if len(points) > 1:
            bounds_only = all(found["note"] for _, found in points)  # so wide that they would hide each other
            axes.fill_between(ratios, lows, highs, alpha=0.05 if bounds_only else 0.14, linewidth=0, **style)
        else:
            # Lone points usually share one ratio, so each is nudged aside by a few pixels.
            nudge = 4 * (i - (len(curves) - 1) / 2)
            style["transform"] = offset_copy(axes.transData, axes.get_figure(root=True), x=nudge, units="points")
            axes.plot([ratios[0]] * 2, [lows[0], highs[0]], linewidth=1.2, alpha=0.6, **style)
            axes.update_datalim([(ratios[0], y) for y in (values[0], lows[0], highs[0])])
        marker = _MARKERS[(i + i // 10) % len(_MARKERS)]
        # Dashed and hollow, so that a twin with the same scores still shows beneath it.
        style |= {"linestyle": "--", "fillstyle": "none", "markersize": 7} if name in demoted else {"markersize": 4}
        axes.plot(ratios, values, marker=marker, label=textwrap.fill(name, 36), **style)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)


def _columns(points: list[Point]) -> np.ndarray:
    """Ratios, values, lows and highs, in order of ratio; NaN where there is no interval."""
    lines = [(ratio, found["value"], found["low"], found["high"]) for ratio, found in points]
    return np.array(sorted(lines, key=lambda line: line[0]), dtype=float).T
