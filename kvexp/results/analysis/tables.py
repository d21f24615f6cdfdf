"""The analysed runs as DataFrames."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kvexp.results.analysis.intervals import Estimate, parts
from kvexp.results.analysis.metrics import difference_prefix, scalars, task_metrics
from kvexp.results.analysis.naming import differing, metric_part, settings
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.summary import Summary, total_usage
from kvexp.results.store.records import TOKEN_CLASSES

Line = dict[str, Any]
_ALWAYS = ("score/mean", "score/mean_low", "score/mean_high", "ratio/achieved", "guards/floor_activations")


def runs_table(analyses: Sequence[Analysis]) -> pd.DataFrame:
    """One line a run: the settings that differ, its status and its scalar metrics."""
    keys = differing([analysis.run.cell for analysis in analyses])
    lines = []
    for analysis in analyses:
        values, progress = settings(analysis.run.cell), analysis.progress
        scores = analysis.summary and analysis.summary["scores"]
        lines.append(
            {"run": analysis.run.id, "name": analysis.name}
            | {key: values.get(key) for key in ("press", "ratio", *keys)}
            | {"status": progress.status, "rows": progress.total, "rows/finished": progress.finished}
            | dict.fromkeys(_ALWAYS, np.nan)
            | scalars(analysis)
            | {"interval_note": scores["mean"]["note"] if scores else "", "message": progress.message}
        )
    table = pd.DataFrame(lines, columns=None if lines else ["run", "name", "press", "ratio", "status", "rows"])
    return table[sorted(table.columns, key=lambda column: column in ("interval_note", "message"))]


def task_scores(analyses: Sequence[Analysis]) -> pd.DataFrame:
    def lines(analysis: Analysis, summary: Summary) -> Iterator[Line]:
        scored_by = task_metrics(analysis)
        for task, found in parts(summary["scores"]) if summary["scores"] else []:
            yield (
                {"task": task}
                | _fields(found, "score")
                | {"scored_by": scored_by.get(task or ""), "metric": _metric("score", task)}
            )

    return _long(analyses, lines)


def differences(analyses: Sequence[Analysis]) -> pd.DataFrame:
    def lines(analysis: Analysis, summary: Summary) -> Iterator[Line]:
        for role, estimates in analysis.differences.items():
            other = {"other": " ".join(seed.run.id for seed in analysis.against[role])}
            for task, found in parts(estimates):
                metric = {"metric": _metric(difference_prefix(summary, role), task)}
                yield {"against": role, "task": task} | _fields(found, "difference") | metric | other

    return _long(analyses, lines)


def classes_by_task(analyses: Sequence[Analysis]) -> pd.DataFrame:
    def lines(analysis: Analysis, summary: Summary) -> Iterator[Line]:
        for task, usage in summary["usage"].items():
            tokens, kept = np.array(usage["class_tokens"]), np.mean(usage["class_kept"], axis=0)
            yield from _class_lines({"task": task}, tokens, kept)
            yield _class_line({"task": task}, "answer", usage["answer_tokens"], usage["answer_kept"], tokens, kept)

    return _long(analyses, lines)


def classes_by_layer(analyses: Sequence[Analysis]) -> pd.DataFrame:
    def lines(analysis: Analysis, summary: Summary) -> Iterator[Line]:
        usage = total_usage(summary)
        for layer, kept in enumerate(usage["class_kept"]):
            yield from _class_lines({"layer": layer}, usage["class_tokens"], kept)

    return _long(analyses, lines)


def _long(analyses: Sequence[Analysis], lines: Callable[[Analysis, Summary], Iterator[Line]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"run": analysis.run.id, "name": analysis.name} | line
        for analysis in analyses
        if analysis.summary
        for line in lines(analysis, analysis.summary)
    )


def _fields(found: Estimate, value: str) -> Line:
    return {value if key == "value" else key: number for key, number in found.items()}


def _metric(prefix: str, task: str | None) -> str:
    return f"{prefix}/{'mean' if task is None else metric_part(task)}"


def _class_lines(where: Line, tokens: np.ndarray, kept: np.ndarray) -> Iterator[Line]:
    for name, class_tokens, class_kept in zip(TOKEN_CLASSES, tokens, kept, strict=True):
        yield _class_line(where, name, class_tokens, class_kept, tokens, kept)


def _class_line(where: Line, name: str, tokens: float, kept: float, all_tokens: Any, all_kept: Any) -> Line:
    fractions = {
        "context_share": (tokens, all_tokens.sum()),
        "budget_share": (kept, all_kept.sum()),
        "keep_rate": (kept, tokens),
    }
    return where | {"class": name} | {key: a / b if b else np.nan for key, (a, b) in fractions.items()}
