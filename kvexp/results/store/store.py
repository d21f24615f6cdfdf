"""Every answer and score, and the grids that asked for them, in `<output_dir>/results.db`."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from kvexp.errors import KvexpError
from kvexp.results.store.answers import ANSWERS, Answers
from kvexp.results.store.database import Database, writing_to
from kvexp.results.store.records import CellRecord, RowRecord
from kvexp.results.store.runs import Grid, Progress, Run, combined, digest, row_set_of, run_id

__all__ = ["STORE_FILE", "Grid", "Progress", "Run", "Store", "digest", "run_id"]
STORE_FILE = "results.db"


class Store(Answers):
    def __init__(self, output_dir: Path) -> None:
        self.output_dir = Path(output_dir).expanduser().resolve()
        with writing_to(self.output_dir):
            self.output_dir.mkdir(parents=True, exist_ok=True)
        super().__init__(Database(self.output_dir / STORE_FILE))
        self._row_sets: dict[str, list[RowRecord]] = {}

    @staticmethod
    def exists(output_dir: Path | str) -> bool:
        return (Path(output_dir).expanduser() / STORE_FILE).is_file()

    @classmethod
    def existing(cls, output_dir: Path | str) -> Self:
        """Open a store for a look at it; a mistyped folder is an error, not a new store."""
        if not cls.exists(output_dir):
            raise KvexpError(f"There are no results in {output_dir}: it has no {STORE_FILE}.")
        return cls(Path(output_dir))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.connection.close()

    def add_grid(
        self,
        command: str,
        runs: Sequence[tuple[CellRecord, Sequence[RowRecord]]],
        versions: dict[str, str],
        sources: Mapping[str, Mapping[str, bytes]] | None = None,
    ) -> str:
        """Register a grid and return its id, which depends on the runs alone and not on their order.

        `sources` holds the files, by path, of each `CellRecord.source`.
        """
        row_sets = {place: row_set_of(rows) for place, rows in {id(rows): rows for _, rows in runs}.items()}
        members: dict[str, tuple[str, str]] = {}
        for cell, rows in runs:
            row_set, _ = row_sets[id(rows)]
            members.setdefault(run_id(cell.key, row_set), (json.dumps(vars(cell), default=str), row_set))
        grid_id = digest(sorted(members), 8)
        files = [(key, *file) for key, source in (sources or {}).items() for file in source.items()]
        with self.database.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO row_sets VALUES (?, ?)", row_sets.values())
            connection.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?, ?)", files)
            connection.execute(
                "INSERT INTO grids VALUES (?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET command = excluded.command, stamp = excluded.stamp",
                (grid_id, command, json.dumps(versions), time.time_ns()),
            )
            connection.execute("DELETE FROM runs WHERE grid = ?", [grid_id])
            connection.executemany(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?)",
                [(grid_id, position, run, *members[run]) for position, run in enumerate(members)],
            )
        return grid_id

    def grid(self, grid_id: str | None = None) -> Grid:
        """The grid whose id starts with `grid_id`; by default the one last run."""
        grids = {found: rest for found, *rest in self.database.query("SELECT * FROM grids ORDER BY stamp")}
        if not grids:
            raise KvexpError(f"{self.output_dir} holds no runs yet.")
        grid_id = list(grids)[-1] if grid_id is None else self._resolve("grid", grid_id, grids)
        command, versions, _ = grids[grid_id]
        members = self.database.query("SELECT id, cell, row_set FROM runs WHERE grid = ? ORDER BY position", grid_id)
        runs = [self._run(*member) for member in members]
        made_with = combined(self.made_with(origin) for run in runs for origin in self._origins_of(run))
        return Grid(id=grid_id, command=command, versions=made_with | json.loads(versions) | made_with, runs=runs)

    def latest_grids(self) -> dict[str, str]:
        """For every run id, the last grid that asked for it; oldest grid first."""
        members = self.database.query(
            "SELECT runs.id, grid, max(stamp) AS latest, position FROM runs JOIN grids ON grids.id = grid "
            "GROUP BY runs.id ORDER BY latest, position"
        )
        return {run: grid for run, grid, *_ in members}

    def runs(self) -> list[Run]:
        """Every run, in the order of `latest_grids`."""
        return list(filter(None, map(self.find_run, self.latest_grids())))

    def find_run(self, run: str) -> Run | None:
        """The run with exactly this id, configured as in its latest grid."""
        members = self.database.query(
            "SELECT runs.id, cell, row_set FROM runs JOIN grids ON grids.id = grid WHERE runs.id = ? "
            "ORDER BY stamp DESC LIMIT 1",
            run,
        )
        return self._run(*members[0]) if members else None

    def run(self, prefix: str) -> Run:
        """The run whose id starts with `prefix`."""
        run = self.find_run(prefix) or self.find_run(self._resolve("run", prefix, self.latest_grids()))
        assert run is not None
        return run

    def source(self, run: Run) -> dict[str, bytes]:
        """The user's own Python files, by path, as they were when the run was last asked for."""
        return dict(self.database.query("SELECT path, text FROM sources WHERE key = ? ORDER BY path", run.cell.source))

    def write_source(self, run: Run, folder: Path) -> None:
        for name, text in self.source(run).items():
            if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
                raise KvexpError(f"Run {run.id} is damaged: its file {name} would lie outside {folder}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)

    def derived(self, name: str, source: str, compute: Callable[[], Any]) -> Any:
        """The JSON value of `compute()`, remembered for as long as `source` stays the same."""
        if known := self.database.query("SELECT value FROM derived WHERE name = ? AND source = ?", name, source):
            return json.loads(known[0][0])
        value = json.dumps(compute())
        # Someone else's read-only store, or one on a full disk, can still be looked at.
        with suppress(KvexpError), self.database.transaction(upgrade=False) as connection:
            connection.execute("REPLACE INTO derived VALUES (?, ?, ?)", (name, source, value))
        return json.loads(value)

    def _origins_of(self, run: Run) -> list[int]:
        origins = dict(self.database.query(f"SELECT key, origin {ANSWERS}", run.cell.key))
        return list(dict.fromkeys(origins[row.answer_key] for row in run.rows if row.answer_key in origins))

    def _run(self, run: str, cell: str, row_set: str) -> Run:
        if row_set not in self._row_sets:
            [(text,)] = self.database.query("SELECT rows FROM row_sets WHERE key = ?", row_set)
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
