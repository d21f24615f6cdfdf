"""`dataset=file`: the user's own rows."""

import logging
from collections.abc import Iterator, Sequence

from kvexp.data.formats import read_records
from kvexp.data.metrics import metric_for_task
from kvexp.data.records import RecordError, task_of, to_row
from kvexp.data.rows import Row, spool
from kvexp.data.sampling import select
from kvexp.data.settings import FileSettings
from kvexp.data.text import MAX_ROW_CHARACTERS, TOO_LARGE
from kvexp.errors import KvexpError

log = logging.getLogger(__name__)


def _read(settings: FileSettings) -> Iterator[tuple[str, Row]]:
    index = 0
    for where, record in read_records(settings):
        try:
            if not isinstance(record, dict):
                raise RecordError("a row must be an object with a context, a question and an answer")
            if all(value is None or (isinstance(value, str) and not value.strip()) for value in record.values()):
                continue
            task = task_of(record, settings.columns)
            metric = metric_for_task(settings.metric, task)
            row = to_row(record, settings.columns, index=index, task=task, metric=metric)
            if row.answers == ("",) and not row.question.strip():
                raise RecordError("the row has neither a question nor an answer; delete it if it is a note or a total")
            if sum(map(len, (row.context, row.question, row.answer_prefix, *row.answers))) > MAX_ROW_CHARACTERS:
                raise RecordError(TOO_LARGE)
        except RecordError as error:
            raise KvexpError(f"{where}: {error}") from None
        yield where, row
        index += 1
    if index == 0:
        raise KvexpError(f"{settings.path} holds no rows")


def load_file(settings: FileSettings, *, seed: int) -> Sequence[Row]:
    chosen = None
    if settings.tasks or settings.limit or settings.fraction:
        # A pass of its own, so that only the sample is copied.
        chosen = set(select((row.task for _, row in _read(settings)), settings, seed=seed, source=settings.path))
    unanswered = []

    def sample() -> Iterator[Row]:
        for where, row in _read(settings):
            if chosen is None or row.index in chosen:
                if row.answers == ("",):
                    unanswered.append(where)
                yield row

    rows = spool(sample())
    if unanswered:
        log.warning("%s: the answer is empty, so the row scores 0 (%d such in all)", unanswered[0], len(unanswered))
    return rows
