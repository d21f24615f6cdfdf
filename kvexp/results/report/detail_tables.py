"""The tables with a line for each run, or for each point where seeds are pooled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kvexp.results.analysis.compare import MEAN, Comparison
from kvexp.results.analysis.intervals import Breakdown, Estimate
from kvexp.results.analysis.metrics import keep_rates
from kvexp.results.analysis.points import Group, Point
from kvexp.results.analysis.runs import ROLES, Analysis
from kvexp.results.analysis.summary import Summary
from kvexp.results.analysis.values import MEASURES, SCORE, Measure
from kvexp.results.report import wording
from kvexp.results.report.layout import Block, Cell, Line, Table, difference_cell, estimate_cell
from kvexp.results.store.records import SHARED_PHASES, TOKEN_CLASSES

_INTERVALS = "Brackets are 95% intervals."
_ARROWS = f"{wording.HIGHER}{wording.LOWER} {wording.SIGNIFICANT}."
Cells = dict[str, Cell]  # by header


def runs_table(analyses: Sequence[Analysis], groups: Sequence[Group]) -> Table:
    """A run that is not complete has a line too."""
    score, kl = wording.measure_name(SCORE, analyses), MEASURES["kl"]
    against = {role: f"vs {'twin' if role == 'twin' else wording.role_name(role, analyses)}" for role in ROLES}
    sized = any(group.bytes_differ_from_ratios for group in groups)
    frontier = {run for group in groups for point in group.frontier for run in point.runs}
    lines = []
    for analysis in analyses:
        cells = {} if analysis.summary else {"status": Cell(analysis.progress.status, tone=-1, prose=True)}
        if summary := analysis.summary:
            cells["removed"] = Cell(wording.number(summary["achieved_ratio"], 3))
            if sized:
                cells["bytes"] = Cell(
                    wording.percent(summary["cache_share"]), wording.FRONTIER * (analysis in frontier)
                )
            if scores := summary["scores"]:
                mark = wording.UNSCORED * bool(summary["unscored_rows"])
                cells[score] = replace(estimate_cell(scores["mean"], SCORE), mark=mark)
            if nll := summary["nll"]:
                cells["NLL"] = estimate_cell(nll["mean"], MEASURES["nll"])
                cells["perplexity"] = Cell(wording.number(math.exp(nll["mean"]["value"]), 2))
            for role, found in analysis.differences.items():
                cells[against[role]] = difference_cell(found["mean"], MEASURES[summary["measure"] or "score"])
            cells |= {
                "KL" if name == "kl" else "top-1": estimate_cell(f, kl) for name, f in summary["fidelity"].items()
            }
        lines.append((analysis, cells))
    headers = dict.fromkeys(
        ["removed", "bytes", score, "NLL", "perplexity", *against.values(), "KL", "top-1", "status"]
    )
    return Table([_block(lines, list(headers))], _INTERVALS, _ARROWS * any(a.differences for a in analyses))


def scores_table(groups: Sequence[Group], part: str = "tasks") -> Table:
    """`part` is "tasks" or "turns"."""
    blocks = _by_part(groups, part, lambda point: point.estimates, estimate_cell)
    return Table(blocks, wording.metrics([run for group in groups for run in group.runs]), _INTERVALS)


def differences_table(groups: Sequence[Group], role: str, part: str = "tasks") -> Table:
    blocks = _by_part(groups, part, lambda point: point.differences.get(role), difference_cell)
    other = wording.role_name(role, [run for group in groups for run in group.runs])
    other = {"reference": f"{other} at the same ratio", "twin": "the same run without demotion"}.get(role, other)
    return Table(blocks, f"Each run minus {other}, row by row.", _INTERVALS, _ARROWS)


def buckets_table(analyses: Sequence[Analysis]) -> Table:
    return _by_run(analyses, lambda s: {name: estimate_cell(f, SCORE) for name, f in s["buckets"].items()}, _INTERVALS)


def generation_table(analyses: Sequence[Analysis]) -> Table:
    """Only for answers that are sampled, or that reason."""

    def cells(summary: Summary) -> Cells:
        peak = summary["peak_cache_bytes"]
        return {
            wording.measure_name(SCORE, analyses): estimate_cell(
                summary["scores"] and summary["scores"]["mean"], SCORE
            ),
            "majority": estimate_cell(summary["majority"] and summary["majority"]["mean"], SCORE),
            "tokens": Cell(wording.number(summary["generated_tokens"])),
            "cut off": Cell(wording.percent(summary["cut_off"])),
            "peak MiB": Cell("" if peak is None else wording.number(peak / 2**20, 2)),
        }

    wanted = any(a.summary and (a.summary["samples"] > 1 or a.summary["reasons"]) for a in analyses)
    samples = wording.listed(str(a.summary["samples"]) for a in analyses if a.summary)
    legend = f"Samples a row: {samples}. Tokens and the peak cache are means over answers."
    return _by_run(analyses if wanted else [], cells, legend, _INTERVALS)


def classes_table(analyses: Sequence[Analysis], shares: bool = False) -> Table:
    def cells(summary: Summary) -> Cells:
        rates, found = keep_rates(summary), {}
        for name in (*TOKEN_CLASSES, "answer"):
            rate = rates.get(f"keep_rate/{name}")
            context, budget = (rates.get(f"{kind}_share/{name}") for kind in ("context", "budget"))
            detail = f"{wording.percent(context)} → {wording.percent(budget or 0)}" if shares and context else ""
            found[name] = Cell(wording.percent(rate), detail=detail, heat=rate)
        return found

    return _by_run(analyses, cells, "The share of each class's pairs that were kept.")


def floors_table(analyses: Sequence[Analysis]) -> Table:
    floored = [analysis for analysis in analyses if analysis.summary and analysis.summary["floors"]]
    return _by_run(floored, lambda summary: {name: Cell(str(count)) for name, count in summary["floors"].items()})


def cost_table(analyses: Sequence[Analysis]) -> Table:
    def cells(summary: Summary) -> Cells:
        sizes = {"cache (MiB)": summary["cache_bytes"], "peak cache (MiB)": summary["peak_cache_bytes"]}
        seconds = {
            f"{p} (s{', shared' * (p in SHARED_PHASES)})": time for p, time in summary["seconds"].items() if time
        }
        return {
            **{name: Cell(wording.number(size / 2**20, 2)) for name, size in sizes.items() if size is not None},
            "of a 16-bit cache": Cell(wording.percent(summary["cache_share"])),
            "pairs a head": Cell(wording.number(float(np.mean(summary["kept_per_head"])))),
            "context tokens": Cell(wording.number(summary["context_tokens"], 0)),
            "generated tokens": Cell(wording.number(summary["generated_tokens"])),
            "cut off": Cell(wording.percent(summary["cut_off"])),
            **{name: Cell(wording.number(time, 2)) for name, time in seconds.items()},
        }

    return _by_run(analyses, cells)


def comparison_layout(comparison: Comparison) -> Table:
    """One block for each pair if it is broken down by task; otherwise a line for each."""
    blocks: dict[str, list[Line]] = {}
    for pair, task, found in comparison.lines():
        digits, cells = pair.measure.digits, [Cell(f"{found['rows']}")]
        for point, value in zip(pair.points, (found["first"], found["second"]), strict=True):
            spread = point.spread(task)
            cells.append(Cell(wording.number(value, digits), detail="" if spread is None else f"±{spread:.{digits}f}"))
        cells += [difference_cell(found, pair.measure), Cell(f"{found['wins']}/{found['losses']}/{found['ties']}")]
        cells += [Cell(wording.p_value(found["p"])), Cell(wording.p_value(found["p_holm"]))]
        a, b = pair.names
        if comparison.by_task:
            blocks.setdefault(f"A: {a}; B: {b}", []).append(Line(MEAN if task is None else task, cells))
        else:  # what both names hold is said once
            first, second = a.split(), b.split()
            other = [word for word in second[1:] if word not in first]
            name = " ".join(first[1:] or first) + f" (B: {' '.join(other)})" * bool(other)
            blocks.setdefault(f"A: {first[0]}; B: {second[0]}", []).append(Line(name, cells))
    headers = ["task" if comparison.by_task else "at", "rows", "A", "B", "A - B", "W/L/T", "p", "Holm p"]
    points = [point for pair in comparison.pairs for point in pair.points]
    seeds = wording.listed(str(len(point.runs)) for point in points if len(point.runs) > 1)
    measures = wording.listed(wording.measure_name(p.measure, p.points[0].runs) for p in comparison.pairs)
    return Table(
        [Block(title, headers, lines) for title, lines in blocks.items()],
        f"Paired {measures}, with a 95% interval. W/L/T: rows on which A is better, worse and equal.",
        wording.metrics([run for point in points for run in point.runs], most_tasks=3),
        _ARROWS,
        f"± The standard deviation over {seeds} seeds, which are pooled." * bool(seeds),
    )


def _block(lines: Sequence[tuple[Analysis, Cells]], headers: list[str]) -> Block:
    made = [Line(a.name, [cells.get(header, Cell()) for header in headers], [a.run.id]) for a, cells in lines]
    return Block("", ["run", *headers], made)


def _by_run(analyses: Sequence[Analysis], cells: Callable[[Summary], Cells], *legend: str) -> Table:
    lines = [(analysis, cells(analysis.summary)) for analysis in analyses if analysis.summary]
    return Table([_block(lines, list(dict.fromkeys(header for _, found in lines for header in found)))], *legend)


def _by_part[E: Estimate](
    groups: Sequence[Group],
    part: str,
    numbers: Callable[[Point], Breakdown[E] | None],
    cell: Callable[[E | None, Measure], Cell],
) -> list[Block]:
    """Built by position, because a task may be called "run" or "mean"."""
    blocks = []
    for group in groups:
        found = {point: one for point in group.points if (one := numbers(point))}
        parts = {point: one["tasks"] if part == "tasks" else one["turns"] for point, one in found.items()}
        names = list(dict.fromkeys(name for one in parts.values() for name in one))
        lines = [
            Line(p.name, [cell(e, group.measure) for e in (one["mean"], *map(parts[p].get, names))], p.ids)
            for p, one in found.items()
        ]
        blocks.append(Block(group.title * (len(groups) > 1), ["run", MEAN, *names], lines if names else []))
    return blocks
