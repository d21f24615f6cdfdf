"""Records of any source (column name to value): finding a column, reading it as text, and nested rows."""

import datetime
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from kvexp.data.cells import structure
from kvexp.data.settings import Columns
from kvexp.errors import KvexpError

Record = dict[str, Any]
Records = Iterator[tuple[str, Any]]  # each with the place that a message should name; {} is a blank row

ABSENT: Any = object()
# Columns that mark a record as one row, besides the fields' own.
PUBLISHED_COLUMNS = ("answers", "outputs", "input", "problem", "messages", "conversations", "multi_turns")


class RecordError(KvexpError):
    """What is wrong with one record. Whoever reads the source adds its name and the row."""


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Answer Prefix`, `answer-prefix` and `answerPrefix` all name one column."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", column).casefold()


@lru_cache(maxsize=4096)
def _find_column(names: tuple[str, ...], wanted: str) -> str | None:
    found = [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(found) > 1:
        raise RecordError(f"the columns {found[0]!r} and {found[1]!r} both read as {wanted!r}; rename one")
    return found[0] if found else None


def find_column(names: Iterable[str], wanted: str) -> str | None:
    return _find_column(tuple(names), wanted)


def has(record: Record, *columns: str) -> bool:
    return _has(tuple(record), columns)


@lru_cache(maxsize=4096)  # every layout asks it of every record
def _has(names: tuple[str, ...], columns: tuple[str, ...]) -> bool:
    return all(_find_column(names, column) is not None for column in columns)


def lookup(value: Any, path: str) -> Any:
    """`answers.text` reaches into an object, or into each object of a list; `messages.-1` takes one of a list."""
    value = structure(value)
    if isinstance(value, dict) and (name := _find_column(tuple(value), path)) is not None:
        return value[name]
    outer, dot, inner = path.partition(".")
    if isinstance(value, list) and not re.fullmatch("-?[0-9]+", outer):
        values = [lookup(item, path) for item in value]
        return ABSENT if any(value is ABSENT for value in values) else values
    if dot:
        return lookup(lookup(value, outer), inner)
    return value[int(path)] if isinstance(value, list) and -len(value) <= int(path) < len(value) else ABSENT


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20])


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError as error:
            raise RecordError(f"{field} has half of a surrogate pair at character {error.start + 1}") from None
        return str(value)
    if value is None or value is ABSENT or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # data frames turn whole numbers into floats when one is missing
    if isinstance(value, int | float | Decimal | datetime.date):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, dict) and value:
        raise RecordError(
            f"{field} is an object with the keys {listed(value)}. "
            f"Name the one that holds the text: dataset.columns.{field}=<column>.<key>"
        )
    raise RecordError(f"{field} must be text, not {type(value).__name__}")


def _elements(record: Record, name: str) -> Iterator[Record]:
    """Each inherits the columns beside its list."""
    value = structure(record[name])
    outer = {column: cell for column, cell in record.items() if column != name}
    for element in value if isinstance(value, list) else [value]:
        if not isinstance(element, dict):
            raise RecordError(f"dataset.each: {name!r} must hold objects, not {type(element).__name__}")
        yield outer | element


def _path_to_rows(record: Record, marks: tuple[str, ...]) -> list[str] | None:
    """Down the only list of objects, until one has a question or an answer."""
    if any(find_column(record, mark) is not None for mark in marks):
        return []
    lists = [name for name, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        return ["qas"] if record.get("qas") == [] else None  # a paragraph of SQuAD that nobody asked about
    below = _path_to_rows(record[lists[0]][0], marks)
    return None if below is None else [lists[0], *below]


def unnest(record: Record, each: str | None, columns: Columns) -> Iterator[Record]:
    """One record for each element of the list at `each`; by default, of the list that holds the questions."""

    def descend(record: Record, path: list[str]) -> Iterator[Record]:
        if not path:
            yield record
        elif (name := find_column(record, path[0])) is None:
            raise RecordError(f"dataset.each: no column {path[0]!r} among {listed(record)}")
        else:
            for element in _elements(record, name):
                yield from descend(element, path[1:])

    if each:
        return descend(record, each.split("."))
    marks = tuple(column.partition(".")[0] for column in (columns.question, columns.answer) if column)
    return descend(record, _path_to_rows(record, marks + PUBLISHED_COLUMNS) or [])
