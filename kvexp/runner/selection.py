"""The rows of a dataset that some cells are asked, with a record for each row and sample."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from kvexp.config import Settings
from kvexp.data import metrics
from kvexp.data.rows import Row
from kvexp.results.store.records import RowRecord, numbered
from kvexp.results.store.runs import digest
from kvexp.runner.cells import Cell

# The report's viewer can show this many contexts: fewer where they are long or the cells many, but never under 4.
FEWEST_VIEWED, MOST_VIEWED = 4, 48
VIEWED_CHARACTERS = 60_000_000  # over all cells


def answer_key(row: Row, settings: Settings, sample: int) -> str:
    """Equal for rows and samples to which one cell gives one answer."""
    if row.is_fed:
        return row.prompt_key
    if settings.history == "model" and row.history:  # the references of earlier turns are then in no prompt
        row = replace(row, history=tuple((question, "") for question, _ in row.history))
    return numbered(row.prompt_key, sample if settings.sampling.temperature else 0)


class Selection:
    def __init__(self, rows: Sequence[Row], cells: Sequence[Cell]) -> None:
        """The cells agree on `Selection.key`."""
        settings, metric_code = cells[0].settings, cache(lambda metric: digest(metrics.identity(metric), 8))
        self.cells = {cell.key: cell for cell in cells}
        self._rows, self._samples = rows, settings.samples
        self.records: list[RowRecord] = []
        n_of_task, contexts = Counter[str](), {}
        for row in rows:
            if row.context_key not in contexts:
                n_of_task[row.task] += 1
                contexts[row.context_key] = n_of_task[row.task], len(self.records), len(row.context)
            self.records += [_record(row, settings, n, metric_code(row.metric)) for n in range(settings.samples)]
        self.viewed: set[int] = set()  # places in `records`; each task's first context, then each one's second
        characters = 0
        for _, place, length in sorted(contexts.values())[:MOST_VIEWED]:
            characters += length * len(cells)
            if len(self.viewed) < FEWEST_VIEWED or characters <= VIEWED_CHARACTERS:
                self.viewed.add(place)

    @staticmethod
    def key(settings: Settings) -> tuple:
        return settings.dataset, settings.seed, settings.samples, settings.sampling.temperature > 0, settings.history

    def row(self, place: int) -> Row:
        """The row of `records[place]`. It is read from disk."""
        return self._rows[place // self._samples]


def _record(row: Row, settings: Settings, sample: int, metric_code: str) -> RowRecord:
    return RowRecord(
        key=row.key,
        index=row.index,
        task=row.task,
        context_key=row.context_key,
        question=row.question,
        answers=row.answers,
        buckets=row.buckets,
        metric=row.metric,
        metric_code=metric_code,
        turn=row.turn,
        sample=sample,
        cluster_key=row.cluster_key,
        answer_key=answer_key(row, settings, sample),
    )
