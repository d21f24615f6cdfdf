"""From a record of any source (column name to value) to a checked Row."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from kvexp.data.rows import Row
from kvexp.data.settings import Columns
from kvexp.errors import KvexpError

DEFAULT_TASK = "default"
_ABSENT = object()


class RecordError(KvexpError):
    """What is wrong with one record. Whoever reads the source adds its name and the row."""


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Answer Prefix`, `answer-prefix` and `answerPrefix` all name one column."""
    return re.sub(r"[\s_\ufeff-]+", "", column).casefold()


def find_column(names: Iterable[str], wanted: str) -> str | None:
    plain = plain_name(wanted)
    found = [name for name in names if plain_name(name) == plain]
    if len(found) > 1:
        raise RecordError(f"the columns {found[0]!r} and {found[1]!r} both read as {wanted!r}; rename one")
    return found[0] if found else None


def _lookup(record: Any, path: str) -> Any:
    if isinstance(record, list):
        values = [_lookup(item, path) for item in record]
        return _ABSENT if any(value is _ABSENT for value in values) else values
    if not isinstance(record, Mapping):
        return _ABSENT
    if (name := find_column(record, path)) is not None:
        return record[name]
    outer, dot, inner = path.partition(".")
    return _lookup(_lookup(record, outer), inner) if dot else _ABSENT


def _field(record: Mapping[str, Any], columns: Columns, field: str, *, required: bool = False) -> Any:
    column = getattr(columns, field)
    value = _lookup(record, column)
    if value is not _ABSENT:
        return value
    if not required and column == field:
        return None
    found = ", ".join(repr(name[:40]) for name in list(record)[:20])
    unlabelled = ", or dataset.metric=none for rows without answers" if field == "answer" else ""
    raise RecordError(f"no column {column!r} among {found}. Set dataset.columns.{field} to its name{unlabelled}")


def _text(value: Any, field: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # data frames turn whole numbers into floats when one is missing
    if isinstance(value, int | float | Decimal):
        return str(value)
    if isinstance(value, Mapping) and value:
        raise RecordError(
            f"{field} is an object with the keys {', '.join(value)}. "
            f"Name the one that holds the text: dataset.columns.{field}=<column>.<key>"
        )
    if not isinstance(value, str):
        raise RecordError(f"{field} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"{field} has half of a surrogate pair at character {error.start + 1}") from None
    return value


def _answers(value: Any) -> tuple[str, ...]:
    texts = (_text(item, "answer") for item in (value if isinstance(value, list) else [value]))
    return tuple(text for text in texts if text.strip()) or ("",)


def _max_new_tokens(value: Any) -> int | None:
    text = _text(value, "max_new_tokens").strip()
    if not text:
        return None
    # At most two zeros after the point: 1.000 is a thousand in much of the world.
    whole = re.fullmatch(r"\+?0*([1-9][0-9]{0,8})(?:[.,]0{1,2})?", text)
    if not whole:
        raise RecordError(f"max_new_tokens is {text[:40]!r}; write a whole number above 0, in digits only")
    return int(whole[1])


def task_of(record: Mapping[str, Any], columns: Columns) -> str:
    return _text(_field(record, columns, "task"), "task").strip() or DEFAULT_TASK


def to_row(
    record: Mapping[str, Any], columns: Columns, *, index: int, task: str, metric: str, needs_context: bool = True
) -> Row:
    context = _text(_field(record, columns, "context", required=True), "context")
    question = _text(_field(record, columns, "question", required=True), "question")
    answers = () if metric == "none" else _answers(_field(record, columns, "answer", required=True))
    if needs_context and not context.strip():
        raise RecordError("the context is empty, so there is nothing to compress")
    return Row(
        index=index,
        task=task,
        context=context,
        question=question,
        answer_prefix=_text(_field(record, columns, "answer_prefix"), "answer_prefix"),
        answers=answers,
        max_new_tokens=_max_new_tokens(_field(record, columns, "max_new_tokens")),
        metric=metric,
    )
