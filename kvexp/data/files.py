"""`dataset=file`: the user's own rows, and the way of any source that has to be read through."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from kvexp.data.catalog import format_of
from kvexp.data.convert import map_columns, task_of, to_rows
from kvexp.data.formats import open_records
from kvexp.data.layouts import recognise
from kvexp.data.layouts.base import Reading
from kvexp.data.limits import MAX_ROWS, TOO_MANY
from kvexp.data.metrics import require_metrics
from kvexp.data.records import Record, RecordError, Records, unnest
from kvexp.data.rows import Row, spool
from kvexp.data.sampling import select
from kvexp.data.settings import FileSettings, TableSettings
from kvexp.errors import KvexpError

log = logging.getLogger(__name__)


def read_record(record: Record, settings: TableSettings, *, index: int, source: str) -> tuple[str, list[Row]]:
    """The task that the record is sampled under, and its rows."""
    record = map_columns(record, settings.columns)
    reading = recognise(record, source) if settings.layout == "auto" else Reading()
    task = task_of(record, reading)
    rows = to_rows(record, reading, settings.columns, index=index, task=task, metric=settings.metric)
    first = rows[0]
    if first.answers == ("",) and not first.question.strip():
        raise RecordError("the row has neither a question nor an answer; delete it if it is a note or a total")
    if not (first.context.strip() or first.question.strip()):
        raise RecordError("the row has neither a context nor a question")
    return task, rows


def _read(records: Records, settings: TableSettings, source: str) -> Iterator[tuple[str, str, list[Row]]]:
    index = 0
    for where, outer in records:
        try:
            if not isinstance(outer, dict):
                raise RecordError("a row must be an object with a context, a question and an answer")
            if all(value is None or (isinstance(value, str) and not value.strip()) for value in outer.values()):
                continue
            place, inner = where, list(islice(unnest(outer, settings.each, settings.columns), MAX_ROWS + 1))
            if index + len(inner) > MAX_ROWS:
                raise RecordError(TOO_MANY)
            for number, record in enumerate(inner, start=1):
                where = place if record is outer else f"{place}, element {number}"
                yield where, *read_record(record, settings, index=index, source=source)
                index += 1
        except (RecordError, RecursionError) as error:
            raise KvexpError(f"{where}: {error}") from None
    if index == 0:
        raise KvexpError(f"{source} holds no rows")


def keep(sample: Iterable[tuple[str, list[Row]]]) -> Sequence[Row]:
    """Spool the rows, each group with its place, and say once what is odd about them."""
    unanswered: list[str] = []
    bare: list[str] = []
    metrics: set[str] = set()

    def noted() -> Iterator[Row]:
        for where, rows in sample:
            unanswered.extend(where for row in rows if row.answers == ("",))
            if not (rows[0].context.strip() or rows[0].system):
                bare.append(where)
            metrics.update(row.metric for row in rows)
            yield from rows

    rows = spool(noted())
    require_metrics(sorted(metrics))
    if unanswered:
        log.warning("%s: the answer is empty, so the row scores 0 (%d such in all)", unanswered[0], len(unanswered))
    if bare:
        log.warning(
            "%s: no context, so a press has nothing to compress before decoding (%d such in all)", bare[0], len(bare)
        )
    return rows


def load_records(read: Callable[[], Records], settings: TableSettings, *, seed: int, source: str) -> Sequence[Row]:
    chosen = None
    if settings.tasks or settings.limit or settings.fraction:
        # A pass of its own, so that only the sample is copied.
        tasks = (task for _, task, _ in _read(read(), settings, source))
        chosen = set(select(tasks, settings, seed=seed, source=source))
    entries = _read(read(), settings, source)
    return keep((where, rows) for where, _, rows in entries if chosen is None or rows[0].index in chosen)


def load_file(settings: FileSettings, *, seed: int) -> Sequence[Row]:
    read = open_records(settings.path, settings.format or format_of(settings.path) or "", settings)
    return load_records(read, settings, seed=seed, source=settings.path)
