"""Runs as a paper shows them: seeds pooled into points, and points grouped by the model and rows that they share."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from kvexp.results.analysis import naming
from kvexp.results.analysis.intervals import Differences, Estimates, correct
from kvexp.results.analysis.pairing import is_baseline
from kvexp.results.analysis.runs import ROLES, Analysis, pooled_values
from kvexp.results.analysis.values import SCORE, Measure, Values
from kvexp.results.store.records import CellRecord

_IN_TITLES = ("model.", "dataset.", "sampling.", "samples", "thinking", "system", "history", "query_", "max_", "trunc")
_ALREADY_IN_TITLES = ("model.name", "model.revision", "dataset.name", "dataset.tasks", "dataset.length", "dataset.path")


@dataclass(frozen=True, eq=False)
class Point:
    name: str  # within its group
    series: str  # the name without the ratio
    runs: list[Analysis]  # one for each seed

    @property
    def cell(self) -> CellRecord:
        return self.runs[0].cell

    @property
    def ids(self) -> list[str]:
        return [analysis.run.id for analysis in self.runs]

    @property
    def status(self) -> str:
        return next((run.progress.status for run in self.runs if not run.progress.complete), "complete")

    @property
    def cache_bytes(self) -> float | None:
        return self.mean("cache_bytes")

    def mean(self, field: str) -> float | None:
        """Of a number in the seeds' summaries."""
        summaries: list[Any] = [run.summary for run in self.runs]
        numbers = [summary and summary[field] for summary in summaries]
        return None if None in numbers else fmean(numbers)

    @property
    def amount(self) -> tuple[str, float] | None:
        return self.runs[0].amount

    @cached_property
    def values(self) -> Values | None:
        return pooled_values(self.runs)

    @cached_property
    def estimates(self) -> Estimates | None:
        return self.values.estimate() if self.values else None

    @cached_property
    def _by_seed(self) -> list[Estimates]:
        return [found for run in self.runs if len(self.runs) > 1 and run.values and (found := run.values.estimate())]

    def spread(self, task: str | None = None) -> float | None:
        """The standard deviation over seeds of the mean, or of a task's or a turn's."""
        parts = [
            found["mean"] if task is None else (found["turns"] | found["tasks"]).get(task) for found in self._by_seed
        ]
        means = [part["value"] for part in parts if part]
        return stdev(means) if len(means) > 1 else None

    def against(self, role: str) -> Values | None:
        if not all(role in run.against for run in self.runs):
            return None
        return pooled_values([other for run in self.runs for other in run.against[role]])

    @cached_property
    def differences(self) -> dict[str, Differences]:
        if len(self.runs) == 1:
            return deepcopy(self.runs[0].differences)
        others = {role: self.against(role) for role in ROLES}
        found = {role: self.values.minus(other) for role, other in others.items() if self.values and other}
        return {role: difference for role, difference in found.items() if difference}


@dataclass(frozen=True, eq=False)
class Group:
    """Only these points' scores belong on one axis or in one table."""

    title: str
    points: list[Point]

    @cached_property
    def measure(self) -> Measure:
        return next((point.values.measure for point in self.points if point.values), SCORE)

    @cached_property
    def runs(self) -> list[Analysis]:
        return [run for point in self.points for run in point.runs]

    @cached_property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(row.task for run in self.points[0].runs for row in run.problems.rows))

    @cached_property
    def series(self) -> dict[str, list[Point]]:
        """The uncompressed model first, and each curve from mild to harsh."""
        series = defaultdict(list)
        for point in sorted(self.points, key=lambda point: not is_baseline(point.cell)):
            series[point.series].append(point)
        return {name: sorted(points, key=_harshness) for name, points in series.items()}

    @cached_property
    def frontier(self) -> set[Point]:
        """The points that no other matches in score with fewer bytes, or beats with as many."""
        sign, best, frontier = self.measure.sign, None, set()
        places = {
            point: (round(share, 4), -sign * point.estimates["mean"]["value"])
            for point in self.points
            if point.estimates and (share := point.mean("cache_share")) is not None
        }
        for point, place in sorted(places.items(), key=lambda item: item[1]):
            if best is None or place[1] < best[1] - 1e-9 or place == best:
                best = place
                frontier.add(point)
        return frontier

    @cached_property
    def bytes_differ_from_ratios(self) -> bool:
        """As under a quantiser: otherwise a curve against bytes is only the mirror of that against the ratio."""
        sizes = [(point.mean("cache_share"), point.mean("achieved_ratio")) for point in self.points]
        per_pair = [share / (1 - removed) for share, removed in sizes if share and removed is not None and removed < 1]
        quantised = any(naming.facets(point.cell)["quant"] != "none" for point in self.points)
        return bool(per_pair) and (quantised or max(per_pair) > 1.1 * min(per_pair))


def group(analyses: Sequence[Analysis]) -> list[Group]:
    seeds = defaultdict(list)
    for analysis in analyses:
        seeds[analysis.seedless].append(analysis)
    places: dict[tuple[str, str], int] = {}
    members: dict[int, list[list[Analysis]]] = defaultdict(list)
    for runs in seeds.values():  # a seed may change the rows, or the baseline's samples
        keys = [(run.cell.baseline_key, run.run.row_set) for run in runs]
        place = next((places[key] for key in keys if key in places), len(members))
        places |= dict.fromkeys(keys, place)
        members[place].append(runs)
    firsts = [min((runs[0].cell for runs in one), key=lambda cell: not is_baseline(cell)) for one in members.values()]
    telling = [key for key in naming.differing(firsts) if key.startswith(_IN_TITLES) and key not in _ALREADY_IN_TITLES]
    groups = []
    for first, one in zip(firsts, members.values(), strict=True):
        names = naming.run_names([runs[0].cell for runs in one], pooled=True)
        points = [Point(name, series, runs) for (name, series), runs in zip(names, one, strict=True)]
        values = naming.settings(first)
        title = [str(values.get("model.name")), naming.dataset_name(first)]
        title += [f"{key}={naming.shown(values[key])}" for key in telling if values.get(key) is not None]
        groups.append(Group(", ".join(title), points))
    for role in ROLES:
        correct(point.differences[role] for one in groups for point in one.points if role in point.differences)
    return groups


def _harshness(point: Point) -> tuple[str, float]:
    key, value = point.amount or ("", 0)
    if key.endswith("ratio"):
        return key, value
    return key, -value if key in ("budget", "target_size") else point.mean("achieved_ratio") or 0
