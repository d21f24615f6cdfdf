"""What the store lacks of one model's part of a grid: answers to compute, and stored answers to score."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from kvexp.data.rows import Row
from kvexp.models.prompts import PromptStyle
from kvexp.results.store.store import Store
from kvexp.runner.arrange import ModelGrid
from kvexp.runner.cells import Cell
from kvexp.runner.selection import Selection, answer_key
from kvexp.runner.tasks import Job, Outcome, Task


class Pending:
    def __init__(self, model: ModelGrid, store: Store | None) -> None:
        """Writes nothing. Also refuses a row that is too long, before the model loads."""
        self.model, self._store = model, store
        # By selection and cell key, then by record. Of the records that one answer serves, one is `lacking`.
        self.lacking: dict[Selection, dict[str, np.ndarray]] = {selection: {} for selection in model.selections}
        self.unscored: dict[Selection, dict[str, np.ndarray]] = {selection: {} for selection in model.selections}
        self.finished: dict[Selection, dict[str, int]] = {selection: {} for selection in model.selections}
        self.characters: dict[str, int] = {}  # of each context that has tasks
        self._by_context: dict[str, list[tuple[Selection, int]]] = {}
        self._handed_out: dict[tuple[str, str, int], tuple[Selection, int]] = {}
        for key in model.cells:
            self._look_up(key)
        for selection in model.selections:
            self._check(selection)
        self.n_tasks, self.n_scores = (
            sum(int(found.sum()) for cells in kind.values() for found in cells.values())
            for kind in (self.lacking, self.unscored)
        )

    def _look_up(self, key: str) -> None:
        claimed: set[str] = set()
        for selection in (selection for selection in self.model.selections if key in selection.cells):
            records = selection.records
            answered, scored, lacking = np.zeros((3, len(records)), bool)
            if self._store and not selection.cells[key].settings.recompute:
                answered[:], scored[:] = self._store.stored(key, records)
            for place in np.flatnonzero(~answered).tolist():
                lacking[place] = records[place].answer_key not in claimed
                claimed.add(records[place].answer_key)
            self.lacking[selection][key], self.unscored[selection][key] = lacking, answered & ~scored
            self.finished[selection][key] = int(scored.sum())

    def _check(self, selection: Selection) -> None:
        styles: dict[PromptStyle, np.ndarray] = {}
        for key, lacking in self.lacking[selection].items():
            style = selection.cells[key].style
            styles[style] = styles.get(style, False) | lacking
        checked = set()
        for place in np.flatnonzero(np.any(list(styles.values()), axis=0)).tolist():
            record = selection.records[place]
            self._by_context.setdefault(record.context_key, []).append((selection, place))
            for style in (style for style in styles if styles[style][place] and (record.key, style) not in checked):
                row = selection.row(place)
                self.model.source.prompter.check(row, style)
                self.characters[row.context_key] = len(row.context)
                checked.add((record.key, style))

    def jobs(self) -> Iterator[Job]:
        """One for each context, read from disk when it is drawn."""
        partials = cache(self._partials)
        for context in self._by_context:
            job = []
            for cell, row, selection, place in self.tasks_of(context):
                record = selection.records[place]
                self._handed_out[cell.key, record.key, record.sample] = selection, place
                partial = partials(cell).get(record.answer_key, ())
                replies = self._replies(cell, row, record.sample)
                view = place in selection.viewed
                job.append(Task(cell.key, row, view=view, sample=record.sample, partial=partial, replies=replies))
            yield job

    def tasks_of(self, context: str) -> Iterator[tuple[Cell, Row, Selection, int]]:
        rows: dict[str, Row] = {}
        for selection, place in self._by_context[context]:
            if (key := selection.records[place].key) not in rows:
                rows[key] = selection.row(place)
            lacking = self.lacking[selection]
            yield from (
                (cell, rows[key], selection, place) for cell in selection.cells.values() if lacking[cell.key][place]
            )

    def settle(self, outcome: Outcome) -> tuple[Selection, int]:
        """The record whose task this outcome is of."""
        key = outcome.cell_key, outcome.row_key, outcome.sample
        return self._handed_out.pop(key) if outcome.is_final else self._handed_out[key]

    def _partials(self, cell: Cell) -> dict[str, tuple[int, ...]]:
        return self._store.partials(cell.key) if self._store and not cell.settings.recompute else {}

    def _replies(self, cell: Cell, row: Row, sample: int) -> tuple[str, ...]:
        """The first replies of this row's history, as far as references and stored answers give them."""
        settings, turns, replies = cell.settings, list[Row](), list[str]()
        while earlier := (turns[0] if turns else row).previous:
            turns.insert(0, replace(earlier, metric="none"))  # a reply is generated, also before a turn that is fed
        for turn in turns:
            reply = turn.answers[0] if settings.history == "reference" and turn.answers[0] else None
            if reply is None and self._store and not settings.recompute:
                key = answer_key(turn, settings, sample)
                reply = self._store.predictions(cell.key, [key]).get(key)
            if reply is None:
                break
            replies.append(reply)
        return tuple(replies)
