"""The tables that a paper leads with: presses by ratios, runs against bytes, and the largest safe ratios."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvexp.results.analysis.intervals import Breakdown, Estimate
from kvexp.results.analysis.naming import amount_name
from kvexp.results.analysis.pairing import is_baseline
from kvexp.results.analysis.points import Group, Point
from kvexp.results.analysis.safety import Verdict
from kvexp.results.report import wording
from kvexp.results.report.layout import Block, Cell, Line, Table, estimate_cell, tone


def main_table(groups: Sequence[Group], *, by_task: bool = False, intervals: bool = False) -> Table:
    role, blocks = _role(groups), list[Block]()
    for group in groups:
        for task in group.tasks if by_task else [None]:
            title = ": ".join(filter(None, [group.title * (len(groups) > 1), task]))
            blocks += _blocks(group, title, task, role, intervals)
    bold = "Bold: the best of a column." * any(c.best for block in blocks for line in block.lines for c in line.cells)
    return Table(blocks, *_legend(groups, role, by_task, intervals), bold)


def bytes_table(groups: Sequence[Group]) -> Table:
    role, blocks = _role(groups), []
    for group in groups:
        shares = {point: share for point in group.points if (share := point.mean("cache_share")) is not None}
        lines = []
        for point in sorted((point for point in shares if point.estimates), key=lambda point: -shares[point]):
            size = Cell(wording.percent(shares[point]), wording.FRONTIER * (point in group.frontier))
            lines.append(Line(point.name, [size, _cell(group, point, None, role, intervals=True)], point.ids))
        headers = ["run", "bytes", wording.measure_name(group.measure, group.runs)]
        blocks.append(Block(group.title * (len(groups) > 1), headers, lines))
    return Table(blocks, *_legend(groups, role, False, True), "Bytes are a share of an uncompressed 16-bit cache.")


def safe_table(found: dict[Group, list[Verdict]]) -> Table:
    blocks, notes = [], []
    for group, verdicts in found.items():
        lines = [
            Line(
                verdict.series,
                [Cell(wording.safe_amount(verdict), prose=True), Cell(wording.safe_limit(verdict), prose=True)],
                [run for point in group.series[verdict.series] for run in point.ids],
            )
            for verdict in verdicts
        ]
        blocks.append(Block(group.title * (len(found) > 1), ["press", "largest safe", "why no more"], lines))
        notes += [low_baseline(verdicts)]
    meaning = wording.safe_meaning([verdict for verdicts in found.values() for verdict in verdicts])
    return Table(blocks, f"A safe ratio {meaning}, and so does every milder one.", *dict.fromkeys(notes))


def low_baseline(verdicts: Sequence[Verdict]) -> str:
    """A warning where any answer at all would be within the margin."""
    for verdict in verdicts:
        if verdict.safe and (score := verdict.safe.differences["baseline"]["mean"]["second"]) <= verdict.margin:
            return f"no_press itself scores only {wording.number(score)}, so it has no more than the margin to lose."
    return ""


def exact_lines(groups: Sequence[Group], by_task: bool) -> Iterator[dict[str, Any]]:
    """The main table's numbers, a line for each cell."""
    role = _role(groups)
    for group in groups:
        for task in group.tasks if by_task else [None]:
            best = _best(group, task)
            for point in (point for curve in group.series.values() for point in curve):
                found: Any = _part(point.estimates, task) or {}
                difference: Any = _part(point.differences.get(role), task) or {}
                yield (
                    {"setting": group.title, "press": point.series, "ratio": point.cell.config.get("ratio")}
                    | {"amount": amount_name(point.amount), "task": task, "status": point.status}
                    | {group.measure.name: found.get("value")}
                    | {key: found.get(key) for key in ("low", "high", "note", "rows")}
                    | {"best": point in best, "seeds": len(point.runs), "spread": point.spread(task)}
                    | {"against": wording.role_name(role, point.runs) if difference else None}
                    | {
                        "difference": difference.get("value"),
                        "p": difference.get("p"),
                        "p_holm": difference.get("p_holm"),
                    }
                    | {"achieved_ratio": point.mean("achieved_ratio"), "cache_share": point.mean("cache_share")}
                    | {"frontier": point in group.frontier, "run": " ".join(point.ids)}
                )


def _role(groups: Sequence[Group]) -> str:
    return "reference" if any("reference" in p.differences for group in groups for p in group.points) else "baseline"


def _part[E: Estimate](estimates: Breakdown[E] | None, task: str | None) -> E | None:
    return None if not estimates else estimates["mean"] if task is None else estimates["tasks"].get(task)


def _blocks(group: Group, title: str, task: str | None, role: str, intervals: bool) -> Iterator[Block]:
    """One for each setting that says how hard a press compresses: ratio, budget, threshold, or none."""
    kinds: dict[str, dict[str, dict[float, Point]]] = defaultdict(lambda: defaultdict(dict))
    baselines, best = [point for point in group.points if is_baseline(point.cell)], _best(group, task)
    for series, curve in group.series.items():
        for point in curve:
            if point not in baselines or len(group.points) == 1:
                key, value = point.amount or ("", 0)
                kinds[key][series][value] = point

    def cell(point: Point | None) -> Cell:
        return replace(_cell(group, point, task, role, intervals), best=point in best) if point else Cell()

    for key, curves in sorted(kinds.items(), key=lambda kind: kind[0] != "ratio"):
        values = sorted(
            {value for curve in curves.values() for value in curve}, reverse=key in ("budget", "target_size")
        )
        curves = {point.series: dict.fromkeys(values, point) for point in baselines} | curves
        lines = [
            Line(series, [cell(curve.get(value)) for value in values], [i for p in curve.values() for i in p.ids])
            for series, curve in curves.items()
        ]
        headers = [f"{value:.10g}" for value in values] if key else [wording.measure_name(group.measure, group.runs)]
        yield Block(title, [f"press / {key}" if key else "press", *headers], lines)


def _best(group: Group, task: str | None) -> set[Point]:
    """In each column, as rounded. Where all are equal, none is."""
    columns: dict[object, dict[Point, float]] = defaultdict(dict)
    for point in group.points:
        if not is_baseline(point.cell) and (found := _part(point.estimates, task)):
            columns[point.amount][point] = group.measure.sign * round(found["value"], group.measure.digits)
    ends = {amount: (min(column.values()), max(column.values())) for amount, column in columns.items()}
    return {p for amount, (low, high) in ends.items() for p, value in columns[amount].items() if low < value == high}


def _cell(group: Group, point: Point, task: str | None, role: str, intervals: bool) -> Cell:
    if point.status != "complete":
        return Cell(point.status)
    cell, spread = estimate_cell(_part(point.estimates, task), group.measure), point.spread(task)
    arrow = wording.arrow(_part(point.differences.get(role), task))
    details = ["" if spread is None else "±" + wording.number(spread, group.measure.digits), cell.detail * intervals]
    mark = arrow + wording.UNSCORED * bool(cell.text and point.mean("unscored_rows"))
    return replace(cell, mark=mark, detail=" ".join(filter(None, details)), tone=tone(arrow, group.measure))


def _legend(groups: Sequence[Group], role: str, by_task: bool, intervals: bool) -> list[str]:
    points, runs = [p for group in groups for p in group.points], [run for group in groups for run in group.runs]
    names = wording.listed(wording.measure_name(group.measure, group.runs) for group in groups)
    what = f"{names[:1].upper()}{names[1:]}" if names != "pass@1" else names
    what += " of each task" if by_task else ", a mean of task means" * any(len(group.tasks) > 1 for group in groups)
    where = f" ({groups[0].title})" if len(groups) == 1 else ""
    seeds = wording.listed(str(len(point.runs)) for point in points if len(point.runs) > 1)
    other = wording.role_name(role, runs) + " at the same ratio" * (role == "reference")
    arrows = f"{wording.HIGHER}{wording.LOWER} Above or below {other}: {wording.SIGNIFICANT}."
    return [
        f"{what}{', with 95% intervals' * intervals}{where}.",
        wording.metrics(runs, most_tasks=3),
        f"± The standard deviation over {seeds} seeds, which are pooled." * bool(seeds),
        arrows * any(role in point.differences for point in points),
    ]
