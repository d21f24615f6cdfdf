"""From a record to its checked rows: one, or one for each turn."""

import re
from typing import Any

from kvexp.data.catalog import metric_of_task
from kvexp.data.cells import Cell, structure
from kvexp.data.layouts.base import UNLABELLED, Reading, answer_of
from kvexp.data.limits import MAX_ROW_CHARACTERS, MAX_TURNS, TOO_LARGE
from kvexp.data.records import ABSENT, Record, RecordError, as_text, listed, lookup, plain_name
from kvexp.data.rows import Row
from kvexp.data.settings import Columns

DEFAULT_TASK = "default"
# Columns that hold neither a context nor a question.
_LABELS = re.compile(
    r"|_*id|.*[ _-]id|idx|index|u?uid|qid|no\.?|#|unnamed.*|__index.*|answers"
    r"|category|subject|topic|level|difficulty|type|split|lang|language|dataset"
)


def _no_column(record: Record, field: str, column: str, otherwise: str = "") -> RecordError:
    return RecordError(
        f"no column {column!r} among {listed(record)}. Set dataset.columns.{field} to its name{otherwise}"
    )


def map_columns(record: Record, columns: Columns) -> Record:
    """The record with each mapped column under its field's name too."""
    mapped = {field: column for field, column in vars(columns).items() if column != field}
    if not mapped:
        return record
    result = {name: value for name, value in record.items() if plain_name(name) not in map(plain_name, mapped)}
    for field, column in mapped.items():
        if column is not None:
            result[field] = lookup(record, column)
            if result[field] is ABSENT:
                raise _no_column(record, field, column)
    return result


def _refuse_unknown_text(record: Record, columns: Columns, reading: Reading, field: str) -> None:
    """A row may lack a context or a question, unless another column may be holding it."""
    names = [name for field, column in columns for name in (field, column or "", (column or "").partition(".")[0])]
    known = set(map(plain_name, [*names, *reading.uses]))
    for name, value in record.items():
        trivial = (
            not value
            or isinstance(value, int | float)
            or (isinstance(value, str) and re.fullmatch(r"[-+0-9.\s]*", value))
        )
        if not (trivial or plain_name(name) in known or _LABELS.fullmatch(name.strip().lower())):
            raise _no_column(record, field, field, f" (is it {name[:40]!r}?), or to null if the rows have none")


def _context(value: Any) -> str:
    """A list is passages."""
    if isinstance(value, list):
        return "".join(f"{_context(passage).rstrip()}\n\n" for passage in value)
    return as_text(value, "context")


def _answers(value: Any, metric: str) -> tuple[str, ...]:
    if value is UNLABELLED:
        return ()
    # In mathematics [0, 1] is an interval, and a cloze's reference is an object.
    parsed = value if metric == "boxed" and "'" not in str(value) and '"' not in str(value) else structure(value)
    if parsed and (spans := lookup(parsed, "text")) is not ABSENT:
        parsed = spans
    elif isinstance(value, Cell) and isinstance(parsed, dict) and "array(" not in value:
        parsed = value
    texts = (as_text(item, "answer") for item in (parsed if isinstance(parsed, list) else [parsed]))
    return tuple(text for text in texts if text.strip()) or ("",)


def _turns(question: Any, answer: Any) -> list[tuple[Any, Any]]:
    """A list of questions is a conversation. A list of answers to one question is alternatives."""
    questions = structure(question)
    if not isinstance(questions, list) or (isinstance(question, Cell) and not re.search("""['"]""", question)):
        return [(question, answer)]
    if not 1 <= len(questions) <= MAX_TURNS:
        raise RecordError(f"the conversation has {len(questions):,} turns; it may have 1 to {MAX_TURNS:,}")
    answers = [ABSENT] * len(questions) if answer is ABSENT else structure(answer)
    answers = answers if isinstance(answers, list) else [answers]
    if len(answers) != len(questions):
        raise RecordError(
            f"question is a list of {len(questions)} turns, and answer of {len(answers)}. "
            'Give each turn one answer, or one list of alternatives: ["a", ["b", "c"]]'
        )
    return list(zip(questions, answers, strict=True))


def _max_new_tokens(value: Any) -> int | None:
    text = as_text(value, "max_new_tokens").strip()
    if text.lower() in ("", "na", "n/a", "nan", "null", "none"):  # how R and others write a missing number
        return None
    # At most two zeros after the point: 1.000 is a thousand in much of the world.
    whole = re.fullmatch(r"\+?0*([1-9][0-9]{0,8})(?:[.,]0{1,2})?", text)
    if not whole:
        raise RecordError(f"max_new_tokens is {text[:40]!r}; write a whole number above 0, in digits only")
    return int(whole[1])


def _optional(record: Record, reading: Reading, field: str) -> str:
    own = as_text(lookup(record, field), field)
    return own if own.strip() or field not in reading.fields else as_text(reading.fields[field], field)


def task_of(record: Record, reading: Reading) -> str:
    return _optional(record, reading, "task").strip() or DEFAULT_TASK


def _buckets(record: Record, task: str) -> tuple[str, ...]:
    if task == "longbench_v2":
        values = {column: as_text(lookup(record, column), column) for column in ("difficulty", "length")}
        return tuple(f"{column}/{value}" for column, value in values.items() if value)
    if (
        task.endswith("_e")
        and metric_of_task(task)
        and (words := as_text(lookup(record, "length"), "length")).isdecimal()
    ):
        # LongBench-E calls the last one "8k+", which MLflow does not allow in a metric's name.
        return ("length/0-4k" if int(words) < 4000 else "length/4-8k" if int(words) < 8000 else "length/8k-plus",)
    return ()


def to_rows(record: Record, reading: Reading, columns: Columns, *, index: int, task: str, metric: str) -> list[Row]:
    """`record` has its columns mapped. `metric` is the setting, which may be `auto`."""
    context, question = (reading.fields.get(field, lookup(record, field)) for field in ("context", "question"))
    answer = reading.fields.get("answer", answer_of(record))
    for field, value in (("context", context), ("question", question)):
        lacking = value is ABSENT or (field == "context" and value == "" and lookup(record, field) is ABSENT)
        if lacking and getattr(columns, field) is not None:
            _refuse_unknown_text(record, columns, reading, field)
    if answer is ABSENT and metric != "none":
        raise _no_column(record, "answer", "answer", ", or dataset.metric=none for rows without answers")
    if isinstance(context, list) and isinstance(question, list) and len(context) == len(question) > 1:
        raise RecordError(
            f"context and question are both lists of {len(context)}. If they are whole columns, save one object for "
            "each row; if this is one conversation, join its context into one text"
        )

    labels = structure(lookup(record, "all_classes"))
    classes = tuple(as_text(label, "all_classes") for label in labels) if isinstance(labels, list) else ()
    own = reading.metric or metric_of_task(task) or "match"
    if (own if metric == "auto" else metric) == "longbench_class" and not classes:
        if metric != "auto" or reading.metric:
            raise RecordError("the metric longbench_class needs the list of labels in the column 'all_classes'")
        own = "match"
    system = _optional(record, reading, "system")
    shared: dict[str, Any] = {
        "index": index,
        "context": _context(context),
        "system": system if system.strip() else None,
        "answer_prefix": _optional(record, reading, "answer_prefix"),
        "max_new_tokens": _max_new_tokens(_optional(record, reading, "max_new_tokens")),
        "buckets": _buckets(record, task),
        "classes": classes or tuple(reading.classes),
    }
    characters = len(shared["context"]) + len(system) + len(shared["answer_prefix"])
    rows: list[Row] = []
    history: tuple[tuple[str, str], ...] = ()
    for turn, (asked, expected) in enumerate(_turns(question, answer)):
        turn_task, turn_metric = reading.subtasks[turn] if reading.subtasks else (task, own)
        turn_metric = turn_metric if metric == "auto" else metric
        asked = as_text(asked, "question")
        answers = () if metric == "none" and not isinstance(question, list | Cell) else _answers(expected, turn_metric)
        characters += len(asked) + sum(map(len, answers))
        if characters > MAX_ROW_CHARACTERS:
            raise RecordError(TOO_LARGE)
        if turn_metric == "perplexity" and answers in ((), ("",)):
            raise RecordError("the answer is empty, so there is nothing to measure the perplexity of")
        scored = () if metric == "none" else answers
        rows.append(
            Row(
                **shared, task=turn_task, question=asked, answers=scored, metric=turn_metric, history=history, turn=turn
            )
        )
        replies = reading.replies[turn : turn + 1] if reading.replies else answers
        history += ((asked, replies[0] if replies else ""),)
    return rows
