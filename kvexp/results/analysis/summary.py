"""One pass over a complete run's results, reduced to what metrics, tables and pictures need."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from kvexp.results.analysis.intervals import Estimate, Estimates, estimate
from kvexp.results.analysis.values import MEASURES, Problems
from kvexp.results.store.store import Run, Store

# Raise this when a summary or an interval is computed differently, so that stored ones are made again.
SUMMARY_VERSION = 3
WINDOW_FLOOR = "protected_only"
_MEANS = ("achieved_ratio", "context_tokens", "generated_tokens", "cache_bytes")
_MEANS_WHERE_RECORDED = ("cut_off", "peak_cache_bytes", "full_cache_bytes", "covered_bytes")


class TaskUsage(TypedDict):
    """`records.Usage`, summed over a task's rows."""

    class_tokens: list[float]  # [class]
    class_kept: list[list[float]]  # [layer, class]
    position_tokens: list[float]
    position_kept: list[float]
    answer_tokens: float
    answer_kept: float


class Summary(TypedDict):
    measure: str | None  # the first of `MEASURES` that any row has
    values: list[float]  # of that, for each row; NaN where a row has none
    scores: Estimates | None  # with samples, pass@1
    majority: Estimates | None  # None without samples
    nll: Estimates | None
    buckets: dict[str, Estimate]
    fidelity: dict[str, Estimate]  # "kl" and "top1", where they were measured
    samples: int
    reasons: bool  # whether any answer has reasoning before it
    achieved_ratio: float  # this and the next six are means over answers
    context_tokens: float
    generated_tokens: float
    cache_bytes: float
    cut_off: float | None
    peak_cache_bytes: float | None
    kept_per_head: list[list[float]]  # [layer, KV head]
    cache_share: float | None  # of the bytes of an uncompressed 16-bit cache
    covered_share: float | None  # of those bytes, in the layers that a press acts on
    truncated_rows: int
    unscored_rows: int  # those on which a protected window filled the budget, so that no token's score mattered
    floors: dict[str, int]
    seconds: dict[str, float]
    usage: dict[str, TaskUsage]  # by task
    viewable: list[int]  # places in the run of the records that have a token view


def summarise(store: Store, run: Run) -> Summary:
    columns: dict[str, list[Any]] = {
        name: [] for name in (*MEASURES, *_MEANS, *_MEANS_WHERE_RECORDED, "top1", "vote", "truncated_tokens", "floors")
    }
    kept: Any = np.float64(0)
    seconds: dict[str, dict[str, float]] = {}  # by answer: one that serves several rows was computed once
    usage: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(np.float64))
    viewable, reasons = [], False
    for place, (row, result) in enumerate(store.results(run.cell.key, run.rows)):
        for name, column in columns.items():
            column.append(getattr(result, name))
        reasons |= bool(result.reasoning)
        kept += result.kept_per_head
        seconds[row.answer_key] = result.seconds
        totals = usage[row.task]
        for name, value in vars(result.usage).items():
            totals[name] += value
        if result.view is not None and row.sample == 0:
            viewable.append(place)

    problems = Problems(run.rows)
    rows, samples = problems.rows, len(run.rows) // len(problems.rows)
    values = {name: problems.means(columns[name]) for name in (*MEASURES, "top1")}
    measure = next((name for name in MEASURES if np.isfinite(values[name]).any()), None)
    means: Any = {
        name: None if None in columns[name] else fmean(columns[name]) for name in _MEANS + _MEANS_WHERE_RECORDED
    }
    fidelity = {name: estimate(rows, values[name], "unbounded") for name in ("kl", "top1")}
    floors: Counter[str] = Counter()
    for counts in filter(None, columns["floors"]):
        floors.update(counts)
    phases = dict.fromkeys(phase for times in seconds.values() for phase in times)
    task_usage: Any = {task: {name: total.tolist() for name, total in sums.items()} for task, sums in usage.items()}
    return {
        "measure": measure,
        "values": values[measure].tolist() if measure else [],
        "scores": estimate(rows, values["score"]),
        "majority": estimate(rows, _majorities(problems, columns["vote"], columns["score"])) if samples > 1 else None,
        "nll": estimate(rows, values["nll"], "unbounded"),
        "buckets": _buckets(problems, values["score"]),
        "fidelity": {name: found["mean"] for name, found in fidelity.items() if found},
        "samples": samples,
        "reasons": reasons,
        "achieved_ratio": means["achieved_ratio"],
        "context_tokens": means["context_tokens"],
        "generated_tokens": means["generated_tokens"],
        "cache_bytes": means["cache_bytes"],
        "cut_off": means["cut_off"],
        "peak_cache_bytes": means["peak_cache_bytes"],
        "kept_per_head": (kept / len(run.rows)).tolist(),
        "cache_share": means["cache_bytes"] / means["full_cache_bytes"] if means["full_cache_bytes"] else None,
        "covered_share": means["covered_bytes"] and means["covered_bytes"] / means["full_cache_bytes"],
        "truncated_rows": int((problems.means(columns["truncated_tokens"]) > 0).sum()),
        "unscored_rows": int((problems.means([one.get(WINDOW_FLOOR, 0) for one in columns["floors"]]) > 0).sum()),
        "floors": dict(+floors),
        "seconds": {phase: sum(times.get(phase, 0) for times in seconds.values()) for phase in phases},
        "usage": task_usage,
        "viewable": viewable,
    }


def total_usage(summary: Summary) -> dict[str, np.ndarray]:
    """The fields of `TaskUsage`, summed over tasks."""
    tasks: list[Any] = list(summary["usage"].values())
    return {name: np.sum([task[name] for task in tasks], axis=0) for name in TaskUsage.__annotations__}


def _majorities(problems: Problems, votes: Sequence[str | None], scores: Sequence[float | None]) -> np.ndarray:
    """The score of each row's commonest answer. Answers that tie share the row, and one that gives none abstains."""
    ballots = list(zip(problems.place.tolist(), votes, strict=True))
    counts = Counter(ballot for ballot in ballots if ballot[1] is not None)
    most: Counter[int] = Counter()
    for (place, _), count in counts.items():
        most[place] = max(most[place], count)
    won = [counts[ballot] == most[ballot[0]] for ballot in ballots]
    return problems.means(np.where(won, np.array(scores, dtype=float), np.nan))


def _buckets(problems: Problems, scores: np.ndarray) -> dict[str, Estimate]:
    members: dict[str, list[int]] = defaultdict(list)
    for place, row in enumerate(problems.rows):
        for bucket in row.buckets:
            members[bucket].append(place)
    estimates = {name: estimate([problems.rows[i] for i in places], scores[places]) for name, places in members.items()}
    return {name: found["mean"] for name, found in sorted(estimates.items()) if found}
