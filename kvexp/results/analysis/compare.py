"""Two runs, or two presses at each ratio, paired on the rows that both have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvexp.errors import KvexpError
from kvexp.results.analysis.intervals import Difference, Differences, correct
from kvexp.results.analysis.naming import facets, run_names
from kvexp.results.analysis.pairing import EQUAL_BYTES, By, is_baseline, partner
from kvexp.results.analysis.points import Point, group
from kvexp.results.analysis.runs import Analysis, analyse, latest
from kvexp.results.analysis.values import MEASURES, Measure, Values
from kvexp.results.store.store import Run, Store

if TYPE_CHECKING:
    import pandas as pd

MEAN = "mean of tasks"


@dataclass(frozen=True, kw_only=True)
class Pair:
    names: tuple[str, str]
    points: tuple[Point, Point]
    measure: Measure
    difference: Differences  # first minus second


@dataclass(frozen=True, kw_only=True)
class Comparison:
    pairs: list[Pair]
    by_task: bool
    unpaired: list[str]  # names of the first's runs that have no partner, or are not complete

    def lines(self) -> Iterator[tuple[Pair, str | None, Difference]]:
        """Each pair's tasks and turns, then its mean, whose task is None."""
        for pair in self.pairs:
            parts = [*pair.difference["tasks"].items(), *pair.difference["turns"].items()] if self.by_task else []
            yield from ((pair, task, found) for task, found in parts)
            yield pair, None, pair.difference["mean"]

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        lines = []
        for pair, task, found in self.lines():
            line: dict[str, Any] = {"name_a": pair.names[0], "name_b": pair.names[1]}
            line |= {"ratio": pair.points[0].cell.config.get("ratio"), "task": MEAN if task is None else task}
            line |= {"rows": found["rows"], "a": found["first"], "b": found["second"], "difference": found["value"]}
            line |= {key: dict(found)[key] for key in ("low", "high", "note", "wins", "losses", "ties", "p", "p_holm")}
            for side, point in zip("ab", pair.points, strict=True):
                line |= {f"seeds_{side}": len(point.runs), f"spread_{side}": point.spread(task)}
                line |= {f"cache_share_{side}": point.mean("cache_share"), f"run_{side}": " ".join(point.ids)}
            lines.append(line | {"measure": pair.measure.name})
        optional = [f"{name}_{side}" for name in ("spread", "cache_share") for side in "ab"]
        return pd.DataFrame(lines).astype(dict.fromkeys(["ratio", "low", "high", *optional], float))


def compare(store: Store, a: str, b: str, *, by: By = "ratio", by_task: bool | None = None) -> Comparison:
    """Each side is the start of a run's id, or a press's name with any settings, as in "snapkv window_size=8".

    Tasks are listed by default only for two ids.
    """
    if by not in ("ratio", "bytes"):
        raise KvexpError(f"Runs are paired by 'ratio' or by 'bytes', not by {by!r}.")
    stored = store.runs()
    named = [_named(text, stored, store) for text in (a, b)]
    first, second = (runs or [store.run(text)] for runs, text in zip(named, (a, b), strict=True))
    if not any(named):
        return _compare_runs(store, first[0], second[0], by_task is not False)
    first, second = _in_last_setting(store, first, second, (a, b))
    # "kvzip demotion=0.25" against "kvzip" means against the others.
    narrow = min(({run.id for run in side} for side in (first, second)), key=len)
    first, second = ([run for run in side if run.id not in narrow] or side for side in (first, second))
    analyses = {
        analysis.run.id: analysis for analysis in analyse(store, list({r.id: r for r in first + second}.values()))
    }
    mine, theirs = (_points([analyses[run.id] for run in side]) for side in (first, second))
    names = dict(zip(mine + theirs, run_names([point.cell for point in mine + theirs], pooled=True), strict=True))
    swapped = all(is_baseline(point.cell) for point in mine)  # then it stands against each of the second's
    pairs, unpaired = [], []
    for point in theirs if swapped else mine:
        rivals = [other for other in (mine if swapped else theirs) if _settings(other) & _settings(point)]
        other = partner(point, [rival for rival in rivals if rival.ids != point.ids], by)
        x, y = (other, point) if swapped else (point, other)
        if x and y and x.values and y.values and (found := x.values.minus(y.values)):
            pairs.append(
                Pair(names=(names[x][0], names[y][0]), points=(x, y), measure=x.values.measure, difference=found)
            )
        else:
            unpaired.append(names[point][0])
    if not pairs:
        rule = f"bytes within {EQUAL_BYTES - 1:.0%}" if by == "bytes" else "the same ratio, or about the same bytes"
        raise KvexpError(f"'{a}' and '{b}' have no two complete, scored runs with {rule}. Name two runs by their ids.")
    correct(pair.difference for pair in pairs)
    return Comparison(pairs=pairs, by_task=bool(by_task), unpaired=unpaired)


def _compare_runs(store: Store, first: Run, second: Run, by_task: bool) -> Comparison:
    """Neither has to be complete."""
    x, y = (Point(one.name, one.name, [one]) for one in analyse(store, [first, second]))
    mine, theirs = (point.values or _so_far(store, point.runs[0]) for point in (x, y))
    if not (found := mine.minus(theirs)):
        raise KvexpError(f"Runs {first.id} and {second.id} have no scored row in common.")
    correct([found])
    pair = Pair(names=(x.name, y.name), points=(x, y), measure=mine.measure, difference=found)
    return Comparison(pairs=[pair], by_task=by_task, unpaired=[])


def _so_far(store: Store, analysis: Analysis) -> Values:
    name: Any = "score" if any(score is not None for score in store.scores(analysis.run)) else "nll"
    return Values.of(MEASURES[name], analysis.problems, analysis.problems.means(store.column(analysis.run, name)))


def _named(text: str, stored: Sequence[Run], store: Store) -> list[Run]:
    """The runs of the press that `text` names, in the last version of its code that has them; none for an id."""
    press, *words = text.split() or [""]
    runs = [run for run in stored if run.cell.press == press]
    if not runs and (words or not any(run.id.startswith(text) for run in stored)):
        presses = ", ".join(sorted({run.cell.press for run in stored})) or "none"
        raise KvexpError(
            f"There is no run '{text}' in {store.output_dir}, and no press of that name. Its presses are {presses}; "
            "`python -m kvexp runs` lists the runs."
        )
    for word in words:
        key, _, wanted = word.partition("=")
        values = [facets(run.cell).get(key) for run in runs]
        if not (runs := [run for run, value in zip(runs, values, strict=True) if _equal(value, wanted)]):
            found = ", ".join(dict.fromkeys(str(value) for value in values if value is not None))
            hint = f"Its values of {key} are {found}" if found else "Write a setting of its own, as key=value"
            raise KvexpError(f"No stored run of {press} has {word}. {hint}.")
    return latest(runs)


def _equal(value: Any, wanted: str) -> bool:
    try:
        return float(wanted) == value
    except ValueError:
        return wanted.lower() == str(value).lower() or (wanted, value) == ("null", None)


def _in_last_setting(store: Store, first: list[Run], second: list[Run], texts: tuple[str, str]) -> list[list[Run]]:
    """Keep the models and rows of the last grid that ran either side where the other has run too."""
    settings = [{(run.cell.baseline_key, run.row_set) for run in side} for side in (first, second)]
    shared, grids = settings[0] & settings[1], store.latest_grids()
    if not shared:
        raise KvexpError(
            f"'{texts[0]}' and '{texts[1]}' never ran on the same model and rows. Name two runs by their ids."
        )
    places = {run.id: key for run in first + second if (key := (run.cell.baseline_key, run.row_set)) in shared}
    last = [grid for run, grid in grids.items() if run in places][-1]
    wanted = {key for run, key in places.items() if grids[run] == last}
    return [[run for run in side if places.get(run.id) in wanted] for side in (first, second)]


def _points(analyses: Sequence[Analysis]) -> list[Point]:
    return [point for one in group(analyses) for curve in one.series.values() for point in curve]


def _settings(point: Point) -> set[tuple[str, str]]:
    return {(one.cell.baseline_key, one.run.row_set) for one in point.runs}
