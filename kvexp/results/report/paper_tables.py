"""A grid's tables on disk: long and exact as CSV, wide and rounded as Markdown and LaTeX."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from kvexp.results.analysis import tables
from kvexp.results.analysis.compare import Comparison
from kvexp.results.analysis.intervals import Estimates
from kvexp.results.analysis.metrics import scalars
from kvexp.results.analysis.runs import Analysis
from kvexp.results.report.table_formats import to_csv, to_latex, to_markdown
from kvexp.results.report.wording import BOUND_LEGEND, BOUND_MARK, number, with_interval
from kvexp.results.store.records import TOKEN_CLASSES


def write_tables(analyses: Sequence[Analysis], folder: Path) -> None:
    """A table with nothing in it is not written."""
    folder.mkdir(exist_ok=True)
    exact = {
        "runs": tables.runs_table(analyses),
        "scores": tables.task_scores(analyses),
        "differences": tables.differences(analyses),
        "classes_by_task": tables.classes_by_task(analyses),
        "classes_by_layer": tables.classes_by_layer(analyses),
    }
    files = {f"{name}.csv": to_csv(table) for name, table in exact.items() if len(table)}
    scores = [(a.name, a.summary["scores"]) for a in analyses if a.summary and a.summary["scores"]]
    rounded = {"runs": _overview(analyses), "scores": _by_task(scores, signed=False), "classes": _classes(analyses)}
    for role in ("baseline", "twin"):
        pairs = [(a.name, a.differences[role]) for a in analyses if role in a.differences]
        rounded[f"vs_{role}"] = _by_task(pairs, signed=True)
    for name, table in rounded.items():
        if len(table):
            files |= {f"{name}.{kind}": _typeset(table, kind) for kind in ("md", "tex")}
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="")


def comparison_table(comparison: Comparison, kind: str) -> str:
    """`kind` is csv, md or tex."""
    if kind == "csv":
        exact = [
            (task, d["rows"], a["value"], b["value"], d["value"], d["low"], d["high"], d["note"])
            for task, a, b, d in comparison.lines()
        ]
        return to_csv(pd.DataFrame(exact, columns=["task", "rows", "a", "b", "difference", "low", "high", "note"]))
    rounded = [
        (task, d["rows"], number(a["value"]), number(b["value"]), with_interval(d, signed=True))
        for task, a, b, d in comparison.lines()
    ]
    return _typeset(pd.DataFrame(rounded, columns=["task", "rows", *comparison.names, "difference"]), kind)


def _typeset(table: pd.DataFrame, kind: str) -> str:
    if kind == "md":
        text = to_markdown(table)
        return text + f"\n{BOUND_MARK} {BOUND_LEGEND}\n" * (BOUND_MARK in text)
    text = to_latex(table)
    return text + f"% \\dag: {BOUND_LEGEND}\n" * ("\\dag" in text)


def _overview(analyses: Sequence[Analysis]) -> pd.DataFrame:
    lines = []
    for analysis in analyses:
        line = {"run": analysis.name}
        if summary := analysis.summary:
            line["achieved ratio"] = number(summary["achieved_ratio"], 3)
            if summary["scores"]:
                line["score"] = with_interval(summary["scores"]["mean"])
            for role, estimates in analysis.differences.items():
                line[f"vs {role}"] = with_interval(estimates["mean"], signed=True)
            for name, found in summary["fidelity"].items():
                line["KL" if name == "kl" else "top-1"] = with_interval(found, 3)
        else:
            line["status"] = analysis.progress.status
        lines.append(line)
    return pd.DataFrame(lines)


def _by_task(runs: Sequence[tuple[str, Estimates]], signed: bool) -> pd.DataFrame:
    """Built by position, because a task may be called "run" or "mean"."""
    tasks = list(dict.fromkeys(task for _, estimates in runs for task in estimates["tasks"]))
    lines = []
    for name, estimates in runs:
        found = [*map(estimates["tasks"].get, tasks), estimates["mean"]]
        lines.append([name, *(with_interval(one, signed=signed) if one else "" for one in found)])
    return pd.DataFrame(lines, columns=["run", *tasks, "mean of tasks"])


def _classes(analyses: Sequence[Analysis]) -> pd.DataFrame:
    lines = []
    for analysis in analyses:
        if metrics := scalars(analysis):
            rates = {name: metrics.get(f"keep_rate/{name}") for name in (*TOKEN_CLASSES, "answer")}
            kept = {f"{name} kept": "" if rate is None else f"{rate:.1%}" for name, rate in rates.items()}
            lines.append({"run": analysis.name} | kept)
    return pd.DataFrame(lines)
