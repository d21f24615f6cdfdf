"""A grid from start to end: check everything, compute what the store lacks, publish."""

import gc
import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvexp import __version__
from kvexp.config import ExecutorSettings, Settings
from kvexp.data.load import load_rows
from kvexp.data.rows import Row
from kvexp.errors import KvexpError
from kvexp.models.source import Source
from kvexp.results.publish import Published, publish
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Store
from kvexp.runner.plan import Cell, meaningful, plan_cells
from kvexp.runner.tasks import Executor, Job, Task
from kvexp.runner.worker import LocalExecutor

log = logging.getLogger(__name__)

VIEWED_TASKS = 4  # the report's viewer shows the first row of this many tasks


@dataclass(eq=False)
class _Rows:
    """One selection of a dataset, and the cells that are asked it."""

    rows: Sequence[Row]
    records: list[RowRecord]
    cells: dict[str, Cell] = field(default_factory=dict)


@dataclass(eq=False)
class _Share:
    """The part of a grid that runs on one loaded model."""

    source: Source
    selections: dict[tuple, _Rows] = field(default_factory=dict)
    # By context: a row's selection, its place there, and the keys of the cells that lack it.
    pending: dict[str, list[tuple[_Rows, int, list[str]]]] = field(default_factory=dict)

    @property
    def cells(self) -> dict[str, Cell]:
        return {key: cell for selection in self.selections.values() for key, cell in selection.cells.items()}


def run_grid(grid: Sequence[Settings], command: str, console: Console) -> Published:
    first = grid[0]
    for key in ("output_dir", "executor"):
        if any(getattr(settings, key) != getattr(first, key) for settings in grid):
            raise KvexpError(f"{key} must be the same for all the cells of a grid")
    cells = plan_cells(grid)
    with closing(_executor(first.executor)) as executor:
        shares, runs = _arrange(cells, executor.accelerator())
        with Store(first.output_dir) as store:
            n_tasks = sum(_find_pending(share, store) for share in shares)
            grid_id = store.add_grid(command, [(cell.record(), rows.records) for cell, rows in runs], _versions())
            if n_tasks:
                _compute(shares, executor, store, n_tasks, console)
            else:
                log.info("Every result is stored already; recompute=true computes them again.")
            return publish(store, grid_id)


def _executor(settings: ExecutorSettings) -> Executor:
    if settings.name == "local":
        return LocalExecutor()
    from kvexp.runner.ray_executor import RayExecutor

    return RayExecutor(settings)


def _arrange(cells: Sequence[Cell], accelerator: str) -> tuple[list[_Share], list[tuple[Cell, _Rows]]]:
    """Find models, checkpoints and rows. Also returns the distinct runs, in the grid's order."""
    sources: dict[str, Source] = {}
    shares: dict[str, _Share] = {}

    def bind(unbound: Cell) -> tuple[Cell, _Share]:
        settings = unbound.settings
        wanted = settings.model.model_dump_json(exclude={"chat_template"})
        if wanted not in sources:
            sources[wanted] = Source(settings.model, accelerator)
        resolved = sources[wanted].settings
        share = shares.setdefault(resolved.model_dump_json(exclude={"chat_template"}), _Share(sources[wanted]))
        model = resolved.model_copy(update={"chat_template": settings.model.chat_template})
        return unbound.on(model, share.source.architecture), share

    bound, runs = meaningful(bind, cells), []
    for cell, share in bound:
        settings = cell.settings
        if (settings.dataset, settings.seed) not in share.selections:
            share.selections[settings.dataset, settings.seed] = _load(settings, share.source)
        selection = share.selections[settings.dataset, settings.seed]
        if selection.cells.setdefault(cell.key, cell) is cell:
            runs.append((cell, selection))
    if len(runs) < len(bound):
        log.info("Equivalent cells become one run: %d cells give %d.", len(bound), len(runs))
    return list(shares.values()), runs


def _load(settings: Settings, source: Source) -> _Rows:
    def count_tokens(text: str) -> int:
        return len(source.prompter.encode(text))

    rows = load_rows(settings.dataset, seed=settings.seed, count_tokens=count_tokens)
    records = [
        RowRecord(
            key=row.key,
            index=row.index,
            task=row.task,
            context_key=row.context_key,
            question=row.question,
            answers=row.answers,
            buckets=row.buckets,
        )
        for row in rows
    ]
    return _Rows(rows, records)


def _find_pending(share: _Share, store: Store) -> int:
    """Also refuses a row that is too long, before the model loads."""
    cells = share.cells
    known = {key: set() if cell.settings.recompute else store.finished(key) for key, cell in cells.items()}
    n_tasks = 0
    for selection in share.selections.values():
        for place, record in enumerate(selection.records):
            if lacking := [key for key in selection.cells if record.key not in known[key]]:
                row = selection.rows[place]
                for style in {cells[key].style for key in lacking}:
                    share.source.prompter.check(row, style)
                for key in lacking:
                    known[key].add(record.key)
                share.pending.setdefault(record.context_key, []).append((selection, place, lacking))
                n_tasks += len(lacking)
    return n_tasks


def _jobs(share: _Share) -> Iterator[Job]:
    viewed: set[str] = set()
    for selection in share.selections.values():
        firsts: dict[str, str] = {}
        for record in selection.records:
            firsts.setdefault(record.task, record.key)
        viewed.update(list(firsts.values())[:VIEWED_TASKS])
    for entries in share.pending.values():
        rows = ((selection.rows[place], keys) for selection, place, keys in entries)
        yield [Task(key, row, row.key in viewed) for row, keys in rows for key in keys]


def _compute(shares: list[_Share], executor: Executor, store: Store, n_tasks: int, console: Console) -> None:
    # Rows finish in bursts, so the time left is judged over a long period.
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    failed: set[str] = set()
    with Progress(*columns, console=console, speed_estimate_period=3600, refresh_per_second=2) as progress:
        bar = progress.add_task("Answers", total=n_tasks)
        progress.advance(bar, 0)
        for number, share in enumerate(share for share in shares if share.pending):
            if number:
                gc.collect()  # the model before this one must leave its device first
            for outcomes in executor.run(share.source, list(share.cells.values()), _jobs(share)):
                store.put((o.cell_key, o.row_key, o.result) for o in outcomes if o.result is not None)
                for outcome in outcomes:
                    if outcome.error is not None:
                        store.fail(outcome.cell_key, outcome.row_key, outcome.error)
                        if outcome.cell_key not in failed:
                            failed.add(outcome.cell_key)
                            log.warning("Failed: %s", outcome.error)
                progress.advance(bar, len(outcomes))


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "tokenizers", "datasets", "mlflow")}
    return {"kvexp": __version__, "python": platform.python_version(), **libraries}
