"""A grid's tables on disk: long and exact as CSV, wide and rounded as Markdown and LaTeX."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from kvexp.results.analysis import tables
from kvexp.results.analysis.compare import Comparison
from kvexp.results.analysis.points import Group
from kvexp.results.analysis.runs import ROLES, Analysis
from kvexp.results.analysis.safety import verdicts
from kvexp.results.report import detail_tables as details
from kvexp.results.report.latex import to_latex
from kvexp.results.report.layout import Table
from kvexp.results.report.main_tables import bytes_table, exact_lines, main_table, safe_table
from kvexp.results.report.table_formats import to_csv, to_markdown

_FORMATS = {"md": to_markdown, "tex": to_latex}


def write_tables(analyses: Sequence[Analysis], groups: Sequence[Group], folder: Path) -> dict[str, Table]:
    """Returns the rounded ones by name. A table with nothing in it has no file."""
    exact = {
        "main": pd.DataFrame(exact_lines(groups, by_task=False)),
        "main_by_task": pd.DataFrame(exact_lines(groups, by_task=True)),
        "runs": tables.runs_table(analyses),
        "scores": tables.task_scores(analyses),
        "differences": tables.differences(analyses),
        "classes_by_task": tables.classes_by_task(analyses),
        "classes_by_layer": tables.classes_by_layer(analyses),
    }
    rounded = {
        "main": main_table(groups),
        "main_intervals": main_table(groups, intervals=True),
        "main_by_task": main_table(groups, by_task=True),
        "main_by_task_intervals": main_table(groups, by_task=True, intervals=True),
        "main_bytes": bytes_table(groups),
        "safe_ratios": safe_table({group: verdicts(group) for group in groups}),
        "runs": details.runs_table(analyses, groups),
        "scores": details.scores_table(groups),
        "turns": details.scores_table(groups, "turns"),
        "generation": details.generation_table(analyses),
        "classes": details.classes_table(analyses),
    }
    for role in ROLES:
        rounded[f"vs_{role}"] = details.differences_table(groups, role)
        rounded[f"turns_vs_{role}"] = details.differences_table(groups, role, "turns")
    files = {f"{name}.csv": to_csv(table) if len(table) else "" for name, table in exact.items()}
    for kind, write in _FORMATS.items():
        files |= {f"{name}.{kind}": write(table) if table else "" for name, table in rounded.items()}
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        if text:
            (folder / name).write_text(text, encoding="utf-8", errors="replace", newline="")
        else:  # the same grid may have had a reference before
            (folder / name).unlink(missing_ok=True)
    return rounded


def comparison_table(comparison: Comparison, kind: str) -> str:
    """`kind` is csv, md or tex."""
    return to_csv(comparison.table()) if kind == "csv" else _FORMATS[kind](details.comparison_layout(comparison))
