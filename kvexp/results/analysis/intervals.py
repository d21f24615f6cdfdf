"""Means and paired differences, overall, by task and by turn, with 95% intervals and p-values."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from kvexp.results.analysis.spread import TIE, Scale, Spread
from kvexp.results.store.records import RowRecord

LEVEL = 0.05


class Estimate(TypedDict):
    value: float
    low: float | None
    high: float | None
    rows: int
    note: str  # why this is a conservative bound, or has no interval; empty otherwise


class Difference(Estimate):
    first: float  # the two means, on the rows that are paired
    second: float
    wins: int  # rows on which the first is better
    losses: int
    ties: int
    p: float
    p_holm: float  # equal to `p` until `correct` has seen its table


class Breakdown[E: Estimate](TypedDict):
    mean: E
    tasks: dict[str, E]
    turns: dict[str, E]  # under "turn 0" and so on; empty without conversations


Estimates = Breakdown[Estimate]
Differences = Breakdown[Difference]


def estimate(rows: Sequence[RowRecord], values: ArrayLike, scale: Scale = "score") -> Estimates | None:
    """Each task's mean and the mean of those, over the rows that have a value; None if none has."""

    def one(task: np.ndarray, context: np.ndarray, values: np.ndarray) -> Estimate:
        spread = Spread.of(task, context, values)
        if scale == "unbounded":
            return _estimate(spread, len(values), spread.note, None if spread.note else spread.student(LEVEL / 2))
        ends = spread.bound(LEVEL / 2, signed=False) if spread.obstacle else spread.wilson(LEVEL / 2)
        return _estimate(spread, len(values), spread.obstacle, ends)

    return _break_down(rows, [values], one)


def paired(
    rows: Sequence[RowRecord], first: ArrayLike, second: ArrayLike, scale: Scale = "score"
) -> Differences | None:
    """`first - second`, row by row."""

    def one(task: np.ndarray, context: np.ndarray, a: np.ndarray, b: np.ndarray) -> Difference:
        spread = Spread.between(task, context, a, b, scale)
        ends = None if spread.note else spread.student(LEVEL / 2)
        if scale == "score":
            ends = (max(ends[0], -100), min(ends[1], 100)) if ends else spread.bound(LEVEL / 2, signed=True)
        gains = a - b if scale == "score" else b - a
        wins, losses, weights = int((gains > TIE).sum()), int((gains < -TIE).sum()), 1 / np.bincount(task)[task]
        return {
            **_estimate(spread, len(a), spread.note, ends),
            "first": float(np.average(a, weights=weights)),
            "second": float(np.average(b, weights=weights)),
            "wins": wins,
            "losses": losses,
            "ties": len(a) - wins - losses,
            "p": spread.p,
            "p_holm": spread.p,
        }

    return _break_down(rows, [first, second], one)


def parts[E: Estimate](estimates: Breakdown[E]) -> list[tuple[str | None, E]]:
    """The mean of task means first; its task is None, which no real task can be."""
    return [(None, estimates["mean"]), *estimates["tasks"].items()]


def correct(table: Iterable[Differences]) -> None:
    """Set `p_holm` by Holm's method. The table's means are one family, and its tasks and turns another."""
    table = list(table)
    details = [found for one in table for found in (*one["tasks"].values(), *one["turns"].values())]
    for family in ([one["mean"] for one in table], details):
        highest = 0.0
        for rank, found in enumerate(sorted(family, key=lambda found: found["p"])):
            found["p_holm"] = highest = min(1.0, max(highest, (len(family) - rank) * found["p"]))


def numbered(labels: Iterable[object]) -> np.ndarray:
    """Each label's place among the distinct ones, in order of appearance."""
    places: dict[object, int] = {}
    return np.array([places.setdefault(label, len(places)) for label in labels], dtype=int)


def _break_down[E: Estimate](
    rows: Sequence[RowRecord], columns: list[ArrayLike], one: Callable[..., E]
) -> Breakdown[E] | None:
    values = np.array(columns, dtype=float)
    known = np.isfinite(values).all(0)
    if not known.any():
        return None
    task, context = numbered(row.task for row in rows), numbered(row.cluster_key for row in rows)
    names, turn = list(dict.fromkeys(row.task for row in rows)), np.array([row.turn for row in rows])

    def over(chosen: np.ndarray) -> E:
        return one(task[chosen], context[chosen], *values[:, chosen])

    return {
        "mean": over(known),
        "tasks": {names[i]: over(known & (task == i)) for i in np.unique(task[known])},
        "turns": {f"turn {i}": over(known & (turn == i)) for i in np.unique(turn[known]) if turn.any()},
    }


def _estimate(spread: Spread, rows: int, note: str, ends: tuple[float, float] | None) -> Estimate:
    low, high = ends or (None, None)
    return {"value": spread.value, "low": low, "high": high, "rows": rows, "note": note}
