"""What the commands print: a grid's summary, the list of runs, and a comparison."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from kvexp.results.analysis.compare import Comparison
from kvexp.results.analysis.points import Group, group
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.safety import Verdict, verdicts
from kvexp.results.mlflow.view import KEEP_THE_VIEW
from kvexp.results.publish import Published
from kvexp.results.report import detail_tables, wording
from kvexp.results.report.layout import Line, Table
from kvexp.results.report.main_tables import low_baseline, main_table
from kvexp.results.report.terminal import print_table, say, without_details

_ALWAYS_LISTED = 32  # a grid with more runs than this, and than the terminal has lines, is shown as presses by ratios
_MOST_NOTES = 6  # of one kind; 2 where the summary must be brief
Note = tuple[str, str]  # text and style


def print_summary(published: Published, console: Console) -> None:
    """The largest safe ratios, the cells, their floors and failures, and where to look next."""
    analyses, groups = published.analyses, group(published.analyses)
    brief = len(analyses) > max(_ALWAYS_LISTED, console.height - 12)
    head = _safe_ratios(groups, 3 if brief else 2 * _MOST_NOTES)
    tail = [*_notes(analyses, 2 if brief else _MOST_NOTES), *_places(published)]
    for note in head:
        say(console, *note)
    if brief:
        used = sum(len(text) // console.width + 1 for text, _ in head + tail)
        _print_pivot(groups, console, console.height - used - 1)
    else:
        _print_runs(analyses, groups, console)
    for note in tail:
        say(console, *note)


def print_runs(analyses: Sequence[Analysis], console: Console) -> None:
    _print_runs(analyses, group(analyses), console)
    for note in _notes(analyses, max(_MOST_NOTES, len(analyses))):
        say(console, *note)


def print_comparison(comparison: Comparison, console: Console) -> None:
    table = detail_tables.comparison_layout(comparison)
    if len(comparison.pairs) == 1:
        [pair] = comparison.pairs
        for letter, point, name in zip("AB", pair.points, pair.names, strict=True):
            rows = wording.counted(len(point.values.rows if point.values else point.runs[0].problems.rows), "row")
            paired = f"{pair.difference['mean']['rows']:,} of its {rows} are paired"
            say(console, f"{letter}: {' '.join(point.ids)}  {name}  ({paired})")
        table.blocks = [replace(block, title="") for block in table.blocks]
    print_table(console, table, spare_columns=("rows", "p"), whole_legend=True)
    if comparison.unpaired:
        say(console, f"Left out, for want of a complete partner: {wording.listed(comparison.unpaired)}.", "yellow")


def _print_runs(analyses: Sequence[Analysis], groups: Sequence[Group], console: Console) -> None:
    # A narrow terminal loses the intervals from the right, then an achieved ratio that the names already give.
    spare = ["top-1", *["removed"] * all(map(_removed_as_asked, analyses))]
    print_table(console, detail_tables.runs_table(analyses, groups), ids=True, spare_details=True, spare_columns=spare)
    for table in (detail_tables.generation_table(analyses), detail_tables.scores_table(groups, "turns")):
        print_table(console, Table(list(map(without_details, table.blocks))))
    if any(len(point.runs) > 1 for one in groups for point in one.points):
        say(console, "Seeds pooled, ± their standard deviation:", "bold")
        print_table(console, main_table(groups))


def _print_pivot(groups: Sequence[Group], console: Console, room: int) -> None:
    """Presses by ratios in `room` lines: if they do not all fit, the best of the first block."""
    table = main_table(groups)
    room -= 3  # the legend and the last line
    points = {run: point for one in groups for point in one.points for run in point.ids}

    def merit(line: Line) -> float:
        found = [(p.values.measure.sign, p.estimates) for p in map(points.__getitem__, line.runs) if p.values]
        return sum(sign * one["mean"]["value"] for sign, one in found if one) / len(found) if found else -float("inf")

    lines = sum(len(block.lines) for block in table.blocks)
    rest = ""
    if table and lines + sum(2 + bool(block.title) for block in table.blocks) > room:
        block = table.blocks[0]
        best = sorted(block.lines, key=merit, reverse=True)[: max(3, room - 2 - bool(block.title))]
        table, rest = Table([replace(block, lines=best)], *table.notes), f"The best {len(best)} of {lines} lines. "
    print_table(console, table)
    say(console, f"{rest}`python -m kvexp runs` lists all {len(points)} runs.", "dim")


def _safe_ratios(groups: Sequence[Group], most: int) -> list[Note]:
    """Presses with the same verdict share a line."""
    found = {one: verdicts(one) for one in groups}
    everything = [verdict for some in found.values() for verdict in some]
    if not everything:
        return []
    alike: dict[tuple[str, str], list[Verdict]] = defaultdict(list)
    for one, some in found.items():
        for verdict in sorted(some, key=lambda verdict: -_removed(verdict)):
            text = wording.safe_amount(verdict) + f" ({wording.safe_limit(verdict)})".removesuffix(" ()")
            alike[f"{one.title}: " * (len(groups) > 1), text].append(verdict)
    notes = [(f"Largest safe ratio ({wording.safe_meaning(everything)}):", "bold")]
    for (title, text), some in list(alike.items())[:most]:
        notes.append((f"  {title}{wording.listed((v.series for v in some), 1 if len(some) > 3 else 3)}: {text}", ""))
    if rest := sum(map(len, list(alike.values())[most:])):
        notes.append((f"  and {rest} more in the report", "dim"))
    return notes + [(f"  {warning}", "yellow") for warning in [low_baseline(everything)] if warning]


def _removed(verdict: Verdict) -> float:
    return (verdict.safe.mean("achieved_ratio") or 0) if verdict.safe else 0


def _notes(analyses: Sequence[Analysis], most: int) -> list[Note]:
    notes = [(wording.metrics(analyses, most_tasks=3), "dim")]
    floors = [(a.name, a.summary["floors"]) for a in analyses if a.summary and a.summary["floors"]]
    if len(floors) > most:
        runs = Counter(floor for _, counts in floors for floor in counts)
        listing = ", ".join(f"{floor} {count}" for floor, count in runs.most_common())
        notes.append((f"Runs with floors and fallbacks: {listing}.", "yellow"))
    elif floors:
        notes.append(("Floors and fallbacks that activated:", "yellow"))
        notes += [(f"  {name}: " + ", ".join(f"{f} ×{n:,}" for f, n in counts.items()), "") for name, counts in floors]
    notes += [(caution, "yellow") for caution in wording.cautions(analyses)]
    unfinished = defaultdict(list)
    for analysis in analyses:
        if not analysis.progress.complete:
            unfinished[analysis.progress.message].append(analysis.name)
    notes += [
        (f"Not complete: {wording.listed(names)}: {why}", "red") for why, names in list(unfinished.items())[:most]
    ]
    if rest := sum(map(len, list(unfinished.values())[most:])):
        notes.append((f"Not complete: {wording.counted(rest, 'more run')}; the report gives the reasons.", "red"))
    return [note for note in notes if note[0]]


def _places(published: Published) -> list[Note]:
    report = (f"Report: {_near(published.report)}", "")
    if published.problem:
        return [report, (published.problem, "red")]
    if published.link:
        return [report, (f"MLflow: {published.link}", ""), (KEEP_THE_VIEW, "dim")]
    folder = _near(published.output_dir)
    return [report, ("MLflow: python -m kvexp ui" + f" --output-dir {shlex.quote(folder)}" * (folder != "outputs"), "")]


def _removed_as_asked(analysis: Analysis) -> bool:
    asked, summary = analysis.cell.config["ratio"], analysis.summary
    return summary is None or (asked is not None and abs(summary["achieved_ratio"] - asked) < 0.005)


def _near(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
