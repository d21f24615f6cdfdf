"""A run's answers as plain data: the lines of `predictions.jsonl`."""

from collections.abc import Iterator
from typing import Any

from kvexp.results.store.records import Result, RowRecord
from kvexp.results.store.store import Run, Store

_WHERE_MEASURED = ("reasoning", "vote", "cut_off", "nll", "peak_cache_bytes", "full_cache_bytes", "kl", "top1", "keep")


def predictions(store: Store, run: Run) -> Iterator[dict[str, Any]]:
    """One line for each finished row, turn and sample, in dataset order."""
    return (_line(row, result) for row, result in store.results(run.cell.key, run.in_dataset_order, masks=True))


def _line(row: RowRecord, result: Result) -> dict[str, Any]:
    return {
        "row": row.index,
        "turn": row.turn,
        "sample": row.sample,
        "task": row.task,
        "question": row.question,
        "answers": list(row.answers),
        "prediction": result.prediction,
        "score": result.score,
        "metric": row.metric or None,
        "context_tokens": result.context_tokens,
        "truncated_tokens": result.truncated_tokens,
        "generated_tokens": result.generated_tokens,
        "achieved_ratio": result.achieved_ratio,
        "cache_bytes": result.cache_bytes,
        "floors": result.floors,
        "first_token_logprobs": result.first_token_logprobs,
        "kept_per_head": result.kept_per_head,
        **{name: value for name in _WHERE_MEASURED if (value := getattr(result, name)) is not None},
        "made_with": result.made_with,
    }
