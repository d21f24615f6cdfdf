"""The largest safe ratio: how far a press can go while it is shown to stay within a margin of the baseline.

A press's ratios are tested from mild to harsh, each at the full level, up to the first that fails. Such a fixed
sequence needs no correction, and does not assume that scores fall as the ratio rises.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from kvexp.results.analysis.intervals import LEVEL, numbered
from kvexp.results.analysis.points import Group, Point
from kvexp.results.analysis.spread import Spread
from kvexp.results.analysis.values import SCORE, Values

DEFAULT_MARGIN = 5.0  # for runs whose settings have none
_MOST_CONTEXTS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Verdict:
    series: str
    margin: float
    safe: Point | None  # the harshest that passed
    stopped_at: Point | None  # the first that did not; None if all passed
    more_rows: int | None  # with which that one would pass, if they are like these; None if no number would do


def verdicts(group: Group) -> list[Verdict]:
    """One for each curve that has scores and a baseline."""
    found = []
    for series, curve in group.series.items():
        for _, members in groupby(curve, lambda point: point.amount and point.amount[0]):
            points = list(members)
            if group.measure == SCORE and any("baseline" in run.against for point in points for run in point.runs):
                found.append(_verdict(series, points))
    return found


def lowest_plausible(spread: Spread) -> float:
    """The one-sided 95% limit of a difference. It always allows for contexts that fail wholly and were not drawn."""
    low, _ = spread.bound(LEVEL, signed=True) if spread.note else spread.student(LEVEL)
    return min(low, spread.value - 100 * (1 - LEVEL ** (1 / spread.trials)))


def _verdict(series: str, points: list[Point]) -> Verdict:
    margin, safe = points[0].cell.config.get("margin", DEFAULT_MARGIN), None
    for point in points:
        baseline = point.against("baseline")
        more_rows = _more_rows(point.values, baseline, margin) if point.values and baseline else None
        if more_rows != 0:
            return Verdict(series=series, margin=margin, safe=safe, stopped_at=point, more_rows=more_rows)
        safe = point
    return Verdict(series=series, margin=margin, safe=safe, stopped_at=None, more_rows=None)


def _more_rows(values: Values, baseline: Values, margin: float) -> int | None:
    a, b = values.numbers, baseline.on_rows_of(values)
    known = np.isfinite(a - b)
    task, context = numbered(row.task for row in values.rows), numbered(row.cluster_key for row in values.rows)
    spread = Spread.between(task[known], context[known], a[known], b[known], "score")

    def passes(more: int) -> bool:
        return lowest_plausible(spread.times(1 + more / spread.contexts)) > -margin

    more = 0 if passes(0) else bisect_left(range(_MOST_CONTEXTS), True, key=passes)
    return math.ceil(more * known.sum() / spread.contexts) if more < _MOST_CONTEXTS else None
