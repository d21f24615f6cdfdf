"""The figures for a paper: each press's curve against the ratio, and against bytes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from kvexp.results.analysis.intervals import Estimate
from kvexp.results.analysis.pairing import is_baseline
from kvexp.results.analysis.points import Group, Point
from kvexp.results.report import wording
from kvexp.results.report.plot import UNCOMPRESSED, Curves, Look, Plot, render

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
_MARKERS, _DASHES = "os^DvP<X>p", ("-", "--", "-.", ":")
_CURVES_A_PANEL = 10
_LABELS = {"nll": "NLL (nats a token)", "kl": "KL from no_press (nats a token)"}
Place = tuple[float, float, float | None, float | None]  # x, the value, and its interval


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
                "color": UNCOMPRESSED if place is None else _COLOURS[place],
                "marker": _MARKERS[((place or 0) + drawn[place]) % len(_MARKERS)],
                "linestyle": _DASHES[i % len(_DASHES)],
            }
            drawn[place] += 1
    return looks


def _pictures(group: Group, looks: dict[str, Look], suffix: str, title: str) -> Iterator[Picture]:
    """None in which nothing but the baseline was measured."""
    main = group.measure.name
    wanted = [(main, False), *[(main, True)] * group.bytes_differ_from_ratios, *[("kl", False)] * (main != "kl")]
    for name, by_bytes in wanted:
        places = _places(group, _main if name == main else _kl, by_bytes)
        if panels := _panels(group, places):
            label = _LABELS.get(name, wording.measure_name(group.measure, group.runs))
            plot = Plot(
                panels=panels,
                looks=looks,
                title=title,
                label=label,
                is_score=name == "score",
                by_bytes=by_bytes,
                baseline=next((place[:2] for point, place in places.items() if is_baseline(point.cell)), None),
                frontier=sorted(places[point][:2] for point in group.frontier if by_bytes and point in places),
            )
            caption = f"{label} against {'bytes' if by_bytes else 'the achieved ratio'}"
            yield Picture(name + "_by_bytes" * by_bytes + suffix, caption, render(plot))


def _main(point: Point) -> Estimate | None:
    return point.estimates["mean"] if point.estimates else None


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


def _places(group: Group, measured: Callable[[Point], Estimate | None], by_bytes: bool) -> dict[Point, Place]:
    places = {}
    for point in group.points:
        x, found = point.mean("cache_share" if by_bytes else "achieved_ratio"), measured(point)
        if found and x is not None and (x > 0 or not by_bytes):  # the axis of bytes is logarithmic
            places[point] = (x, found["value"], found["low"], found["high"])
    return places


def _panels(group: Group, places: dict[Point, Place]) -> list[Curves]:
    by_press: dict[str, Curves] = defaultdict(dict)
    for series, points in group.series.items():
        if drawn := [places[point] for point in points if point in places and not is_baseline(point.cell)]:
            by_press[points[0].cell.press][series] = np.array(sorted(drawn, key=lambda p: p[0]), dtype=float).T
    panels: list[Curves] = []
    for curves in by_press.values():  # a press's variants stay together
        if not panels or len(panels[-1]) + len(curves) > _CURVES_A_PANEL:
            panels.append({})
        panels[-1] |= curves
    return panels
