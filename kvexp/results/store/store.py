"""Every finished row, and the grids that asked for it, in `<output_dir>/results.db`."""

import base64
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kvexp.errors import KvexpError
from kvexp.results.store.codec import decode, encode
from kvexp.results.store.database import Database, writing_to
from kvexp.results.store.records import CellRecord, Result, RowRecord

STORE_FILE = "results.db"
_ROWS_PER_READ = 200  # bounds both memory and the time that a writer waits
_KEY = "(SELECT id FROM keys WHERE key = ?)"
_OF_CELL = f"FROM results JOIN keys ON keys.id = row WHERE cell = {_KEY}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """A cell and the rows that it is asked."""

    id: str
    cell: CellRecord
    row_set: str
    rows: Sequence[RowRecord] = field(repr=False)

    @property
    def in_dataset_order(self) -> list[RowRecord]:
        return sorted(self.rows, key=lambda row: (row.index, row.turn, row.sample))


@dataclass(frozen=True, kw_only=True)
class Grid:
    id: str
    command: str
    versions: dict[str, str]
    runs: list[Run]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run has come."""

    finished: int
    total: int
    failures: list[str]  # distinct messages, of rows without a result
    state: str  # changes whenever one of the run's results does

    @property
    def complete(self) -> bool:
        return self.finished == self.total

    @property
    def status(self) -> str:
        return "complete" if self.complete else "failed" if self.failures else "incomplete"

    @property
    def message(self) -> str:
        if self.complete:
            return ""
        reasons = self.failures[:3] + [f"and {len(self.failures) - 3} more"] * (len(self.failures) > 3)
        return f"{self.total - self.finished} of {self.total} rows have no result: " + (
            "; ".join(reasons) or "repeat the command to resume"
        )


def digest(value: Any, length: int = 16) -> str:
    """Base 32, so that a spreadsheet does not take an id for a number."""
    return base64.b32encode(hashlib.sha256(json.dumps(value).encode()).digest()).decode().lower()[:length]


def run_id(cell_key: str, row_set: str) -> str:
    return digest([cell_key, row_set], 8)


class Store:
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = Path(output_dir).expanduser().resolve()
        with writing_to(self.output_dir):
            self.output_dir.mkdir(parents=True, exist_ok=True)
        self._database = Database(self.output_dir / STORE_FILE)
        self._row_sets: dict[str, list[RowRecord]] = {}

    @classmethod
    def existing(cls, output_dir: Path | str) -> Self:
        """Open a store for a look at it; a mistyped folder is an error, not a new store."""
        if not (Path(output_dir).expanduser() / STORE_FILE).is_file():
            raise KvexpError(f"There are no results in {output_dir}: it has no {STORE_FILE}.")
        return cls(Path(output_dir))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.connection.close()

    def add_grid(
        self, command: str, runs: Sequence[tuple[CellRecord, Sequence[RowRecord]]], versions: dict[str, str]
    ) -> str:
        """Register a grid and return its id, which depends on the runs alone and not on their order."""
        lists = {id(rows): rows for _, rows in runs}
        texts = {place: json.dumps([vars(row) for row in rows]) for place, rows in lists.items()}
        row_sets = {place: digest(text) for place, text in texts.items()}
        members: dict[str, tuple[str, str]] = {}
        for cell, rows in runs:
            row_set = row_sets[id(rows)]
            members.setdefault(run_id(cell.key, row_set), (json.dumps(vars(cell), default=str), row_set))
        grid_id = digest(sorted(members), 8)
        with self._database.transaction() as connection:
            connection.executemany(
                "INSERT OR IGNORE INTO row_sets VALUES (?, ?)", [(row_sets[place], texts[place]) for place in lists]
            )
            connection.execute(
                "REPLACE INTO grids VALUES (?, ?, ?, ?)", (grid_id, command, json.dumps(versions), time.time_ns())
            )
            connection.executemany(
                "REPLACE INTO runs VALUES (?, ?, ?, ?, ?)",
                [(grid_id, position, run, *members[run]) for position, run in enumerate(members)],
            )
        return grid_id

    def finished(self, cell_key: str) -> set[str]:
        return {key for (key,) in self._database.query(f"SELECT key {_OF_CELL}", cell_key)}

    def put(self, items: Iterable[tuple[str, str, Result]]) -> None:
        """Store (cell key, row key, result) triples in one durable transaction, replacing older results."""
        stamp = time.time_ns()
        records = [(cell_key, row_key, stamp, *encode(result)) for cell_key, row_key, result in items]
        pairs = [record[:2] for record in records]
        keys = dict.fromkeys(key for pair in pairs for key in pair)
        with self._database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO keys (key) VALUES (?)", [(key,) for key in keys])
            connection.executemany(f"REPLACE INTO results VALUES ({_KEY}, {_KEY}, ?, ?, ?, ?, ?, ?, ?)", records)
            connection.executemany("DELETE FROM failures WHERE cell = ? AND row = ?", pairs)

    def fail(self, cell_key: str, row_key: str, message: str) -> None:
        """Record why a row has no result. A result that it already has stays, and counts."""
        with self._database.transaction() as connection:
            connection.execute("REPLACE INTO failures VALUES (?, ?, ?)", (cell_key, row_key, message))

    def grid(self, grid_id: str | None = None) -> Grid:
        """The grid whose id starts with `grid_id`; by default the one last run."""
        grids = {found: rest for found, *rest in self._database.query("SELECT * FROM grids ORDER BY stamp")}
        if not grids:
            raise KvexpError(f"{self.output_dir} holds no runs yet.")
        grid_id = list(grids)[-1] if grid_id is None else self._resolve("grid", grid_id, grids)
        command, versions, _ = grids[grid_id]
        members = self._database.query("SELECT id, cell, row_set FROM runs WHERE grid = ? ORDER BY position", grid_id)
        return Grid(id=grid_id, command=command, versions=json.loads(versions), runs=[self._run(*m) for m in members])

    def latest_grids(self) -> dict[str, str]:
        """For every run id, the last grid that asked for it; oldest grid first."""
        members = self._database.query(
            "SELECT runs.id, grid, max(stamp) AS latest, position FROM runs JOIN grids ON grids.id = grid "
            "GROUP BY runs.id ORDER BY latest, position"
        )
        return {run: grid for run, grid, *_ in members}

    def find_run(self, run: str) -> Run | None:
        """The run with exactly this id, configured as in its latest grid."""
        members = self._database.query(
            "SELECT runs.id, cell, row_set FROM runs JOIN grids ON grids.id = grid WHERE runs.id = ? "
            "ORDER BY stamp DESC LIMIT 1",
            run,
        )
        return self._run(*members[0]) if members else None

    def run(self, prefix: str) -> Run:
        """The run whose id starts with `prefix`."""
        run = self.find_run(self._resolve("run", prefix, self.latest_grids()))
        assert run is not None
        return run

    def progress(self, run: Run) -> Progress:
        stamps = dict(self._database.query(f"SELECT key, stamp {_OF_CELL}", run.cell.key))
        failures = dict(self._database.query("SELECT row, message FROM failures WHERE cell = ?", run.cell.key))
        found = [stamps[row.key] for row in run.rows if row.key in stamps]
        messages = [failures[row.key] for row in run.rows if row.key in failures and row.key not in stamps]
        return Progress(
            finished=len(found),
            total=len(run.rows),
            failures=list(dict.fromkeys(messages)),
            state=digest([run.id, len(found), sum(found)]),
        )

    def scores(self, run: Run) -> list[float | None]:
        """By row; None where a row is unlabelled or has no result."""
        scores = dict(self._database.query(f"SELECT key, score {_OF_CELL}", run.cell.key))
        return [scores.get(row.key) for row in run.rows]

    def results(
        self, cell_key: str, rows: Sequence[RowRecord], *, masks: bool = False
    ) -> Iterator[tuple[RowRecord, Result]]:
        """Stream the results that these rows have, in the rows' order."""
        columns = f"key, score, prediction, details, arrays, view, {'keep' if masks else 'NULL'}"
        for start in range(0, len(rows), _ROWS_PER_READ):
            chunk = rows[start : start + _ROWS_PER_READ]
            slots = ",".join("?" * len(chunk))
            records = self._database.query(
                f"SELECT {columns} {_OF_CELL} AND row IN (SELECT id FROM keys WHERE key IN ({slots}))",
                cell_key,
                *(row.key for row in chunk),
            )
            found = {record[0]: record[1:] for record in records}
            yield from ((row, decode(*found[row.key])) for row in chunk if row.key in found)

    def derived(self, name: str, source: str, compute: Callable[[], Any]) -> Any:
        """The JSON value of `compute()`, remembered for as long as `source` stays the same."""
        if known := self._database.query("SELECT value FROM derived WHERE name = ? AND source = ?", name, source):
            return json.loads(known[0][0])
        value = json.dumps(compute())
        # Someone else's read-only store, or one on a full disk, can still be looked at.
        with suppress(KvexpError), self._database.transaction() as connection:
            connection.execute("REPLACE INTO derived VALUES (?, ?, ?)", (name, source, value))
        return json.loads(value)

    def _run(self, run: str, cell: str, row_set: str) -> Run:
        if row_set not in self._row_sets:
            [(text,)] = self._database.query("SELECT rows FROM row_sets WHERE key = ?", row_set)
            self._row_sets[row_set] = [
                RowRecord(**row | {"answers": tuple(row["answers"]), "buckets": tuple(row["buckets"])})
                for row in json.loads(text)
            ]
        return Run(id=run, cell=CellRecord(**json.loads(cell)), row_set=row_set, rows=self._row_sets[row_set])

    def _resolve(self, kind: str, prefix: str, ids: Iterable[str]) -> str:
        matches = [found for found in ids if found.startswith(prefix)]
        if not matches:
            raise KvexpError(f"There is no {kind} '{prefix}' in {self.output_dir}. `python -m kvexp runs` lists them.")
        if len(matches) > 1:
            raise KvexpError(f"'{prefix}' starts several {kind} ids: {', '.join(matches[:5])}. Give more of it.")
        return matches[0]
