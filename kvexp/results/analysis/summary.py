"""One pass over a complete run's results, reduced to what metrics, tables and pictures need."""

from collections import Counter, defaultdict
from typing import Any, TypedDict

import numpy as np

from kvexp.results.analysis.intervals import Estimate, Estimates, estimate
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Run, Store

# Raise this when a summary or an interval is computed differently, so that stored ones are made again.
SUMMARY_VERSION = 1


class TaskUsage(TypedDict):
    """`records.Usage`, summed over a task's rows."""

    class_tokens: list[float]  # [class]
    class_kept: list[list[float]]  # [layer, class]
    position_tokens: list[float]
    position_kept: list[float]
    answer_tokens: float
    answer_kept: float


class Summary(TypedDict):
    scores: Estimates | None
    buckets: dict[str, Estimate]
    fidelity: dict[str, Estimate]  # "kl" and "top1", where they were measured
    achieved_ratio: float  # this and the next four are means over rows
    context_tokens: float
    generated_tokens: float
    cache_bytes: float
    kept_per_head: list[list[float]]  # [layer, KV head]
    truncated_rows: int
    floors: dict[str, int]
    seconds: dict[str, float]
    usage: dict[str, TaskUsage]  # by task
    viewable: list[int]  # places in the run of the rows that have a token view


def summarise(store: Store, run: Run) -> Summary:
    scalars: list[tuple[float, ...]] = []
    measured: dict[str, list[float | None]] = {"score": [], "kl": [], "top1": []}
    kept: Any = np.float64(0)
    floors: Counter[str] = Counter()
    seconds: dict[str, dict[str, float]] = {}  # by row key: identical rows were computed once
    usage: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(np.float64))
    viewable = []
    for place, (row, result) in enumerate(store.results(run.cell.key, run.rows)):
        scalars.append(
            (
                result.achieved_ratio,
                result.context_tokens,
                result.generated_tokens,
                result.cache_bytes,
                result.truncated_tokens > 0,
            )
        )
        for name, values in measured.items():
            values.append(getattr(result, name))
        kept += result.kept_per_head
        floors.update(result.floors)
        seconds[row.key] = result.seconds
        totals = usage[row.task]
        for name, value in vars(result.usage).items():
            totals[name] += value
        if result.view is not None:
            viewable.append(place)

    ratio, context_tokens, generated_tokens, cache_bytes, truncated = np.mean(scalars, axis=0).tolist()
    phases = dict.fromkeys(phase for times in seconds.values() for phase in times)
    task_usage: Any = {task: {name: total.tolist() for name, total in sums.items()} for task, sums in usage.items()}
    return {
        "scores": estimate(run.rows, measured["score"]),
        "buckets": _buckets(run, measured["score"]),
        "fidelity": _fidelity(run, measured["kl"], measured["top1"]),
        "achieved_ratio": ratio,
        "context_tokens": context_tokens,
        "generated_tokens": generated_tokens,
        "cache_bytes": cache_bytes,
        "kept_per_head": (kept / len(scalars)).tolist(),
        "truncated_rows": round(truncated * len(scalars)),
        "floors": dict(+floors),
        "seconds": {phase: sum(times.get(phase, 0) for times in seconds.values()) for phase in phases},
        "usage": task_usage,
        "viewable": viewable,
    }


def total_usage(summary: Summary) -> dict[str, np.ndarray]:
    """The fields of `TaskUsage`, summed over tasks."""
    tasks: list[Any] = list(summary["usage"].values())
    return {name: np.sum([task[name] for task in tasks], axis=0) for name in TaskUsage.__annotations__}


def _buckets(run: Run, scores: list[float | None]) -> dict[str, Estimate]:
    members: dict[str, list[tuple[RowRecord, float | None]]] = defaultdict(list)
    for row, score in zip(run.rows, scores, strict=True):
        for bucket in row.buckets:
            members[bucket].append((row, score))
    estimates = {
        bucket: estimate([row for row, _ in pairs], [score for _, score in pairs]) for bucket, pairs in members.items()
    }
    return {bucket: found["mean"] for bucket, found in sorted(estimates.items()) if found}


def _fidelity(run: Run, kl: list[float | None], top1: list[float | None]) -> dict[str, Estimate]:
    estimates = {"kl": estimate(run.rows, kl, "unbounded"), "top1": estimate(run.rows, top1, "unbounded")}
    return {name: found["mean"] for name, found in estimates.items() if found}
