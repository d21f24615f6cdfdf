"""Answers and, apart from them, their scores. A row of a run is finished when it has both."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kvexp.results.store.codec import checksum, decode, encode
from kvexp.results.store.database import Database
from kvexp.results.store.records import Result, RowRecord
from kvexp.results.store.runs import Progress, Run, combined, digest

KEYS_PER_READ = 200  # bounds both memory and the time that a writer waits
KEY = "(SELECT id FROM keys WHERE key = ?)"
_IS_RETIRED = "EXISTS (SELECT 1 FROM retired WHERE retired.cell = answers.cell AND retired.prompt = answers.prompt)"
EVERY_ANSWER = f"FROM answers JOIN keys ON keys.id = prompt WHERE cell = {KEY}"
ANSWERS = f"{EVERY_ANSWER} AND NOT {_IS_RETIRED}"
SCORES = f"FROM scores JOIN keys ON keys.id = row WHERE cell = {KEY}"
PARTIALS = f"FROM partials JOIN keys ON keys.id = prompt WHERE cell = {KEY}"


class Score(NamedTuple):
    cell_key: str
    row: RowRecord
    prediction: str  # that was scored
    score: float | None
    vote: str | None


class Answers:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._origins: dict[int | None, dict[str, str]] = {}

    def put_answers(self, items: Iterable[tuple[str, RowRecord, Result]]) -> None:
        """Store (cell key, row, result) triples in one durable transaction, replacing older answers."""
        stamp, origins, records = time.time_ns(), {}, []
        for cell, row, result in items:
            made_with = json.dumps(result.made_with)
            origins[checksum(made_with)] = made_with
            state = stamp, checksum(made_with), checksum(result.prediction)
            records.append((cell, row.answer_key, *state, *encode(result, row.answers)))
        if not records:
            return
        pairs, cells = [record[:2] for record in records], {record[:1] for record in records}
        with self.database.transaction() as connection:
            self.add_keys(pairs)
            connection.executemany("INSERT OR IGNORE INTO origins VALUES (?, ?)", origins.items())
            # With a cell's first new answer, its recompute is past undoing.
            retired = f"SELECT cell, prompt FROM retired WHERE cell = {KEY}"
            connection.executemany(f"DELETE FROM answers WHERE (cell, prompt) IN ({retired})", cells)
            connection.executemany(f"DELETE FROM retired WHERE cell = {KEY}", cells)
            connection.executemany(f"REPLACE INTO answers VALUES ({KEY}, {KEY}, ?, ?, ?, ?, ?, ?, ?, ?)", records)
            connection.executemany(f"DELETE FROM partials WHERE cell = {KEY} AND prompt = {KEY}", pairs)

    def put_scores(self, scores: Iterable[Score]) -> None:
        records = [
            (cell, row.score_key, checksum(prediction), None if score is None else float(score), vote)
            for cell, row, prediction, score, vote in scores
        ]
        if pairs := [record[:2] for record in records]:
            with self.database.transaction() as connection:
                self.add_keys(pairs)
                connection.executemany(f"REPLACE INTO scores VALUES ({KEY}, {KEY}, ?, ?, ?)", records)
                connection.executemany("DELETE FROM failures WHERE cell = ? AND row = ?", pairs)

    def put(self, items: Iterable[tuple[str, RowRecord, Result]]) -> None:
        """`put_answers`, for results that come with their scores."""
        items = list(items)
        with self.database.transaction():
            self.put_answers(items)
            self.put_scores(Score(cell, row, r.prediction, r.score, r.vote) for cell, row, r in items)

    def put_partials(self, items: Iterable[tuple[str, str, Sequence[int]]]) -> None:
        """(cell key, answer key, the answer's tokens so far)"""
        if records := [(cell, key, np.array(tokens, "<i4").tobytes()) for cell, key, tokens in items]:
            with self.database.transaction() as connection:
                self.add_keys(record[:2] for record in records)
                connection.executemany(f"REPLACE INTO partials VALUES ({KEY}, {KEY}, ?)", records)

    def fail(self, cell_key: str, row: RowRecord, message: str) -> None:
        """Record why a row has no result."""
        with self.database.transaction() as connection:
            connection.execute("REPLACE INTO failures VALUES (?, ?, ?)", (cell_key, row.score_key, message))

    def retire(self, cell_key: str, rows: Sequence[RowRecord]) -> None:
        """Hide these rows' answers, which go for good when the cell gets a new one. Until then, see `reinstate`."""
        answers, scores = {(cell_key, row.answer_key) for row in rows}, [(cell_key, row.score_key) for row in rows]
        one = f"WHERE cell = {KEY} AND prompt = {KEY}"
        with self.database.transaction() as connection:
            connection.executemany(f"INSERT OR IGNORE INTO retired SELECT cell, prompt FROM answers {one}", answers)
            connection.executemany(f"DELETE FROM partials {one}", answers)
            connection.executemany(f"DELETE FROM scores WHERE cell = {KEY} AND row = {KEY}", scores)
            connection.executemany("DELETE FROM failures WHERE cell = ? AND row = ?", scores)

    def reinstate(self, cell_key: str) -> bool:
        """Undo a recompute that gave this cell no answer. Returns whether there was one."""
        retired = f"FROM retired WHERE cell = {KEY}"
        if not self._has_retired(cell_key):
            return False
        with self.database.transaction() as connection:
            connection.execute(f"DELETE FROM partials WHERE (cell, prompt) IN (SELECT * {retired})", [cell_key])
            connection.execute(f"DELETE {retired}", [cell_key])
        return True

    def stored(self, cell_key: str, rows: Sequence[RowRecord]) -> tuple[list[bool], list[bool]]:
        """By row: whether it has an answer, and whether that has its score. Counts what `reinstate` brings back."""
        answers = dict(self.database.query(f"SELECT key, checksum {EVERY_ANSWER}", cell_key))
        scores = dict(self.database.query(f"SELECT key, checksum {SCORES}", cell_key))
        answered = [row.answer_key in answers for row in rows]
        return answered, [answers.get(row.answer_key, "no answer") == scores.get(row.score_key) for row in rows]

    def predictions(self, cell_key: str, answer_keys: Sequence[str]) -> dict[str, str]:
        return dict(self.some(f"SELECT key, prediction {ANSWERS}", cell_key, answer_keys))

    def partials(self, cell_key: str) -> dict[str, tuple[int, ...]]:
        found = self.database.query(f"SELECT key, tokens {PARTIALS}", cell_key)
        return {key: tuple(np.frombuffer(tokens, "<i4").tolist()) for key, tokens in found}

    def progress(self, run: Run) -> Progress:
        found = self._finished(run, "stamp, origin")
        failures = dict(self.database.query("SELECT row, message FROM failures WHERE cell = ?", run.cell.key))
        messages = (failures.get(row.score_key) for row, state in zip(run.rows, found, strict=True) if not state)
        states = [state for state in found if state]
        return Progress(
            finished=len(states),
            total=len(run.rows),
            failures=list(dict.fromkeys(filter(None, messages))) if failures else [],
            state=digest([run.id, len(states), sum(stamp for stamp, _ in states)]),
            made_with=combined(map(self.made_with, dict.fromkeys(origin for _, origin in states))),
            has_retired=self._has_retired(run.cell.key),
        )

    def scores(self, run: Run) -> list[float | None]:
        """By row; None where a row is unlabelled or has no result."""
        scores = dict(self.database.query(f"SELECT key, score {SCORES}", run.cell.key))
        pairs = zip(run.rows, self._finished(run, "stamp"), strict=True)
        return [scores.get(row.score_key) if state else None for row, state in pairs]

    def column(self, run: Run, name: Literal["score", "prediction", "nll"]) -> list[Any]:
        """One field of `results`, by row, without the cost of the others; None where there is none."""
        if name == "score":
            return self.scores(run)
        found = self._finished(run, {"prediction": "prediction", "nll": "json_extract(details, '$.nll')"}[name])
        return [values and values[0] for values in found]

    def results(
        self, cell_key: str, rows: Sequence[RowRecord], *, masks: bool = False
    ) -> Iterator[tuple[RowRecord, Result]]:
        """Stream the results that these rows have, in the rows' order."""
        columns = f"key, checksum, origin, prediction, details, arrays, view, {'keep' if masks else 'NULL'}"
        for start in range(0, len(rows), KEYS_PER_READ):
            chunk = rows[start : start + KEYS_PER_READ]
            found = self.some(f"SELECT {columns} {ANSWERS}", cell_key, [row.answer_key for row in chunk])
            answers = {key: rest for key, *rest in found}
            found = self.some(f"SELECT key, checksum, score, vote {SCORES}", cell_key, [row.score_key for row in chunk])
            scores = {key: rest for key, *rest in found}
            for row in chunk:
                answer, scored = answers.get(row.answer_key), scores.get(row.score_key)
                if answer and scored and answer[0] == scored[0]:
                    made_with = self.made_with(answer[1])
                    yield row, decode(answer[2:], row.answers, score=scored[1], vote=scored[2], made_with=made_with)

    def made_with(self, origin: int | None) -> dict[str, str]:
        if origin not in self._origins:
            found = self.database.query("SELECT made_with FROM origins WHERE id = ?", origin)
            self._origins[origin] = json.loads(found[0][0]) if found else {}
        return self._origins[origin]

    def add_keys(self, pairs: Iterable[Sequence[str]]) -> None:
        keys = dict.fromkeys((key,) for pair in pairs for key in pair)
        with self.database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO keys (key) VALUES (?)", keys)

    def some(self, select: str, cell_key: str, keys: Sequence[str]) -> Iterator[Any]:
        """The lines of a query on `ANSWERS` or `SCORES` that have one of these keys."""
        for start in range(0, len(keys), KEYS_PER_READ):
            chunk = keys[start : start + KEYS_PER_READ]
            slots = ",".join("?" * len(chunk))
            yield from self.database.query(
                f"{select} AND keys.id IN (SELECT id FROM keys WHERE key IN ({slots}))", cell_key, *chunk
            )

    def _has_retired(self, cell_key: str) -> bool:
        return bool(self.database.query(f"SELECT 1 FROM retired WHERE cell = {KEY} LIMIT 1", cell_key))

    def _finished(self, run: Run, columns: str) -> list[tuple | None]:
        """By row: these columns of its answer, if that has its score."""
        lines = self.database.query(f"SELECT key, checksum, {columns} {ANSWERS}", run.cell.key)
        answers = {line[0]: line for line in lines}
        scores = dict(self.database.query(f"SELECT key, checksum {SCORES}", run.cell.key))
        found = ((answers.get(row.answer_key), scores.get(row.score_key)) for row in run.rows)
        return [answer[2:] if answer and answer[1] == scored else None for answer, scored in found]
