"""What a layout makes of a record."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvexp.data.records import ABSENT, Record, RecordError, as_text, lookup

UNLABELLED: Any = object()  # in place of an answer: the turn runs, and has no score


@dataclass(frozen=True)
class Reading:
    # By the names of `Columns`. The record's own task, system, answer_prefix and max_new_tokens come first.
    fields: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None  # None: that of the task
    uses: tuple[str, ...] = ()  # further columns that are accounted for
    replies: Sequence[str] | None = None  # for the history; None: the first answer of each turn
    subtasks: Sequence[tuple[str, str]] | None = None  # each turn's task and metric
    classes: Sequence[str] = ()


def text(record: Any, column: str) -> str:
    if (value := lookup(record, column)) is ABSENT:
        raise RecordError(f"no column {column!r}")
    return as_text(value, column)


def answer_of(record: Record) -> Any:
    values = (lookup(record, column) for column in ("answer", "answers"))
    return next((value for value in values if value is not ABSENT), ABSENT)


def task_named_in(source: str, tasks: Collection[str]) -> str | None:
    """Benchmarks save a task as `<task>.jsonl` or `<task>/validation.jsonl`."""
    names = (part.partition(".")[0].lower() for part in reversed(re.split(r"[/\\]", source)[-2:]))
    return next((name for name in names if name in tasks), None)


def with_options(question: str, options: Sequence[str]) -> str:
    return question + "".join(f"\n{chr(ord('A') + place)}. {option}" for place, option in enumerate(options))
