"""Store what workers report, and score it. An answer is stored first, so that no metric can lose it."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvexp.data import metrics
from kvexp.errors import KvexpError, trace
from kvexp.results.store.answers import KEYS_PER_READ, Score
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Store
from kvexp.runner.pending import Pending
from kvexp.runner.selection import Selection
from kvexp.runner.tasks import Outcome

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, pending: Pending, store: Store) -> None:
        self.pending, self.store = pending, store
        self._served: dict[str, list[tuple[Selection, int]]] = {}  # the records that each answer key serves
        for selection in pending.model.selections:
            for place, record in enumerate(selection.records):
                self._served.setdefault(record.answer_key, []).append((selection, place))
        self._failed: set[str] = set()

    def score_stored(self) -> Iterator[int]:
        """Score the answers that another metric, reference or task name has left; yields how many, as it goes."""
        for selection, cells in self.pending.unscored.items():
            for start in range(0, len(selection.records), KEYS_PER_READ):
                answers = []
                for cell, unscored in cells.items():
                    places = (start + np.flatnonzero(unscored[start : start + KEYS_PER_READ])).tolist()
                    keys = [selection.records[place].answer_key for place in places]
                    stored = self.store.predictions(cell, keys)
                    answers += [
                        (cell, selection, at, stored[k]) for at, k in zip(places, keys, strict=True) if k in stored
                    ]
                self._score(answers)
                yield len(answers)

    def record(self, outcomes: Sequence[Outcome]) -> None:
        answers, partials, to_score, failures = [], [], [], []
        for outcome in outcomes:
            cell, (asked, place) = outcome.cell_key, self.pending.settle(outcome)
            record = asked.records[place]
            served = [(selection, at) for selection, at in self._served[record.answer_key] if cell in selection.cells]
            if outcome.result is not None:
                answers.append((cell, record, outcome.result))
                to_score += [(cell, selection, at, outcome.result.prediction) for selection, at in served]
            elif outcome.error is not None:
                failures += [(cell, selection.records[at], outcome.error) for selection, at in served]
            else:
                partials.append((cell, record.answer_key, outcome.partial))
        with self.store.database.transaction():
            self.store.put_partials(partials)
            self.store.put_answers(answers)
            self._fail(failures)
        self._score(to_score)

    def _score(self, answers: Iterable[tuple[str, Selection, int, str]]) -> None:
        known: dict[tuple[str, str], tuple[float | None, str | None] | str] = {}  # cells often agree on an answer
        scores, failures = [], []
        for cell, selection, place, prediction in answers:
            record = selection.records[place]
            if (record.key, prediction) not in known:
                known[record.key, prediction] = _measure(selection, place, prediction)
            if isinstance(found := known[record.key, prediction], str):
                failures.append((cell, record, found))
            else:
                scores.append(Score(cell, record, prediction, *found))
        if scores or failures:
            with self.store.database.transaction():
                self.store.put_scores(scores)
                self._fail(failures)

    def _fail(self, failures: Iterable[tuple[str, RowRecord, str]]) -> None:
        for cell, record, message in failures:
            self.store.fail(cell, record, message)
            if not {cell, message} & self._failed:
                log.warning("Failed: %s", message)
            self._failed |= {cell, message}


def _measure(selection: Selection, place: int, prediction: str) -> tuple[float | None, str | None] | str:
    """The score and the vote, or why there are none."""
    row = selection.row(place)
    try:
        return metrics.score(row, prediction), None if row.is_fed else metrics.final_answer(row, prediction)
    except Exception as error:
        if details := trace(error):
            log.warning("%s", details)
        if isinstance(error, KvexpError):
            return str(error)
        return f"the metric {row.metric} raised on row {row.index} (task {row.task}): {type(error).__name__}: {error}"
