"""Tables for the terminal. Every string goes in as `Text`, so that brackets in a name are never read as markup."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvexp.results.analysis.compare import Comparison
from kvexp.results.analysis.intervals import Estimate
from kvexp.results.analysis.runs import Analysis
from kvexp.results.publish import Published
from kvexp.results.report.wording import BOUND_LEGEND, BOUND_MARK, counted, excludes_zero, interval, number

_NAME_WIDTH = 36  # worth more than the intervals of the differences
_ID_WIDTH = 10
Column = tuple[str, list[Text]]


def print_summary(published: Published, console: Console) -> None:
    """The cells, their floors and failures, and where to look next."""
    print_runs(published.analyses, console)
    say(console, f"Report: {_near(published.report)}")
    if published.problem:
        say(console, published.problem, "red")
    elif published.link:
        say(console, f"MLflow: {published.link}")
    else:
        folder = _near(published.output_dir)
        option = "" if folder == "outputs" else f" --output-dir {shlex.quote(folder)}"
        say(console, f"MLflow: python -m kvexp ui{option}")


def print_runs(analyses: Sequence[Analysis], console: Console) -> None:
    # A narrow terminal loses the intervals of the differences, then an achieved ratio that the names already give.
    room = console.width - _ID_WIDTH - min(_NAME_WIDTH, max((len(a.name) for a in analyses), default=0))
    for detailed in (("baseline", "twin"), ("twin",), ()):
        columns = _columns(analyses, detailed)
        if sum(max(len(header), *map(len, cells)) + 2 for header, cells in columns) <= room:
            break
    else:
        if all(_removed_as_asked(analysis) for analysis in analyses):
            columns = [column for column in columns if column[0] != "removed"]
    ids = ("run", [Text(analysis.run.id, style="dim") for analysis in analyses])
    names = ("name", [Text(analysis.name) for analysis in analyses])
    _print_columns(console, [ids, names, *columns], wrapping="name")
    _print_notes(analyses, console)


def print_comparison(comparison: Comparison, console: Console) -> None:
    common = comparison.difference["mean"]["rows"]
    for letter, run, name in zip("AB", comparison.runs, comparison.names, strict=True):
        say(console, f"{letter}: {run.id}  {name}  ({common:,} of its {counted(len(run.rows), 'row')} are paired)")
    tasks, first, second, differences = zip(*comparison.lines(), strict=True)
    columns = [
        ("task", [*map(Text, tasks[:-1]), Text(tasks[-1], style="bold")]),
        ("rows", [Text(str(found["rows"])) for found in differences]),
        ("A", [Text(number(found["value"])) for found in first]),
        ("B", [Text(number(found["value"])) for found in second]),
        ("A - B", [_difference(found, detailed=False) for found in differences]),
        ("95% interval", [Text(interval(found, signed=True)) for found in differences]),
    ]
    _print_columns(console, columns, wrapping="task")


def say(console: Console, text: str, style: str = "") -> None:
    """Unbroken, so that a path or a command can be copied."""
    console.print(Text(text, style=style), soft_wrap=True)


def _print_columns(console: Console, columns: Sequence[Column], wrapping: str) -> None:
    """Only the column named `wrapping` gives way in a narrow terminal; numbers are never cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header, _ in columns:
        left = header not in ("rows", "removed", "score", "KL", "A", "B")
        table.add_column(Text(header), justify="left" if left else "right", no_wrap=header != wrapping, overflow="fold")
    for line in zip(*(cells for _, cells in columns), strict=True):
        table.add_row(*line)
    console.print(table)
    shown = "".join(cell.plain for header, cells in columns for cell in cells if header != wrapping)
    for mark, legend in ((BOUND_MARK, BOUND_LEGEND), ("*", "The paired 95% interval excludes 0.")):
        if mark in shown:
            console.print(Text(f"{mark} {legend}", style="dim"))


def _difference(found: Estimate, detailed: bool) -> Text:
    clear = excludes_zero(found)
    text = number(found["value"], signed=True).rjust(6) + ("*" if clear else " ")
    style = "" if not clear else "green" if found["value"] > 0 else "red"
    return Text(f"{text} {interval(found, signed=True)}" if detailed else text, style=style)


def _removed_as_asked(analysis: Analysis) -> bool:
    asked, summary = analysis.run.cell.config["ratio"], analysis.summary
    return summary is None or (asked is not None and abs(summary["achieved_ratio"] - asked) < 0.005)


def _columns(analyses: Sequence[Analysis], detailed: Sequence[str]) -> list[Column]:
    lines = []
    for analysis in analyses:
        line: dict[str, Text] = {}
        if summary := analysis.summary:
            line["removed"] = Text(number(summary["achieved_ratio"], 3))
            if scores := summary["scores"]:
                line["score"] = Text(number(scores["mean"]["value"]), style="bold")
                line["95% interval"] = Text(interval(scores["mean"]))
            for role, estimates in analysis.differences.items():
                line["vs twin" if role == "twin" else "vs base"] = _difference(estimates["mean"], role in detailed)
            if "kl" in summary["fidelity"]:
                line["KL"] = Text(number(summary["fidelity"]["kl"]["value"], 3))
        else:
            line["95% interval"] = Text(analysis.progress.status, style="red")
        lines.append(line)
    headers = ("removed", "score", "95% interval", "vs base", "vs twin", "KL")
    columns = [(h, [line.get(h, Text("")) for line in lines]) for h in headers if any(h in line for line in lines)]
    if not any("score" in line for line in lines):
        columns = [("status" if header == "95% interval" else header, cells) for header, cells in columns]
    return columns


def _print_notes(analyses: Sequence[Analysis], console: Console) -> None:
    floors = [(a.name, a.summary["floors"]) for a in analyses if a.summary and a.summary["floors"]]
    if floors:
        console.print("Floors and fallbacks that activated:", style="yellow")
    for name, counts in floors:
        console.print(Text(f"  {name}: " + ", ".join(f"{floor} ×{count:,}" for floor, count in counts.items())))
    unfinished = defaultdict(list)
    for analysis in analyses:
        if not analysis.progress.complete:
            unfinished[analysis.progress.message].append(analysis.name)
    for message, names in unfinished.items():
        who = ", ".join(names) if len(names) <= 3 else f"{len(names)} runs"
        say(console, f"Not complete: {who}: {message}", "red")


def _near(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
