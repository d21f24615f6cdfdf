"""A grid from start to end: check everything, compute what the store lacks, publish."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvexp.config import ExecutorSettings, Settings
from kvexp.errors import KvexpError
from kvexp.results.publish import Published, publish
from kvexp.results.store.store import Store
from kvexp.runner.arrange import ModelGrid, arrange
from kvexp.runner.cells import Cell, plan_cells
from kvexp.runner.pending import Pending
from kvexp.runner.recorder import Recorder
from kvexp.runner.selection import Selection
from kvexp.runner.tasks import Executor, Job
from kvexp.runner.worker import LocalExecutor

log = logging.getLogger(__name__)
Runs = list[tuple[Cell, Selection]]


def run_grid(grid: Sequence[Settings], command: str, console: Console) -> Published:
    with arranged(grid) as (executor, models, runs):
        return run_arranged(executor, models, runs, command, console)


@contextmanager
def arranged(grid: Sequence[Settings]) -> Iterator[tuple[Executor, list[ModelGrid], Runs]]:
    """Everything that can be checked without the store and the weights."""
    first = grid[0]
    if any(settings.fit for settings in grid):
        raise KvexpError("fit= belongs to the command of that name: python -m kvexp fit ...")
    for key in ("output_dir", "executor"):
        if any(getattr(settings, key) != getattr(first, key) for settings in grid):
            raise KvexpError(f"{key} must be the same for all the cells of a grid")
    cells = plan_cells(grid)
    with closing(_executor(first.executor)) as executor:
        yield executor, *arrange(cells, executor.accelerator())


def run_arranged(executor: Executor, models: list[ModelGrid], runs: Runs, command: str, console: Console) -> Published:
    with Store(runs[0][0].settings.output_dir) as store:
        recorders = [Recorder(Pending(model, store), store) for model in models]
        grid_id = _register(store, runs, command)
        for cell in (cell for cell, _ in runs if not cell.settings.recompute and store.reinstate(cell.key)):
            log.warning("%s: its last recompute gave no answer, so these are the answers from before it.", cell.label)
        n_scores = sum(recorder.pending.n_scores for recorder in recorders)
        n_tasks = sum(recorder.pending.n_tasks for recorder in recorders)
        if n_scores:
            _track("Scores", n_scores, (done for recorder in recorders for done in recorder.score_stored()), console)
        if n_tasks:
            _track("Answers", n_tasks, _compute(recorders, runs, executor, store), console)
        else:
            what = "answer" if n_scores else "result"
            log.info("Every %s is stored already; recompute=true computes them again.", what)
        return publish(store, grid_id)


def _executor(settings: ExecutorSettings) -> Executor:
    if settings.name == "local":
        return LocalExecutor()
    from kvexp.runner.ray_executor import RayExecutor

    return RayExecutor(settings)


def _register(store: Store, runs: Runs, command: str) -> str:
    records = [(cell.record(), selection.records) for cell, selection in runs]
    sources = {record.source: cell.source for (record, _), (cell, _) in zip(records, runs, strict=True)}
    return store.add_grid(command, records, {name: version(name) for name in ("datasets", "mlflow")}, sources)


def _compute(recorders: list[Recorder], runs: Runs, executor: Executor, store: Store) -> Iterator[int]:
    """Yields how many tasks have ended, as they do."""
    to_retire = [(cell, selection) for cell, selection in runs if cell.settings.recompute]

    def jobs(pending: Pending) -> Iterator[Job]:
        with store.database.transaction():  # only as the first is drawn: a model that does not load changes nothing
            while to_retire:
                cell, selection = to_retire.pop()
                store.retire(cell.key, selection.records)
        yield from pending.jobs()

    for number, recorder in enumerate(recorder for recorder in recorders if recorder.pending.n_tasks):
        if number:
            gc.collect()  # the model before this one must leave its device first
        model = recorder.pending.model
        for outcomes in executor.run(model.source, list(model.cells.values()), jobs(recorder.pending)):
            recorder.record(outcomes)
            yield sum(outcome.is_final for outcome in outcomes)


def _track(what: str, total: int, steps: Iterator[int], console: Console) -> None:
    # Rows finish in bursts, so the time left is judged over a long period.
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, speed_estimate_period=3600, refresh_per_second=2) as progress:
        bar = progress.add_task(what, total=total)
        progress.advance(bar, 0)
        for done in steps:
            progress.advance(bar, done)
