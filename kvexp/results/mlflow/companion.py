"""A command's second process. It imports MLflow while the first imports torch, and logs while that builds the report.

It only saves time. Where it is absent or has died, `track` does the same work in the first process.
"""

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from kvexp.errors import KvexpError

_connection: Connection | None = None


@contextmanager
def started(output_dir: Path) -> Iterator[None]:
    """Not for a user who has one core, or asks for one thread."""
    global _connection
    if os.cpu_count() == 1 or os.environ.get("OMP_NUM_THREADS") == "1":
        yield
        return
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), output_dir.expanduser().resolve()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )
    _connection = ours
    with ours, process:
        try:
            yield
        finally:
            _connection = None
            process.kill()


def begin(grid_id: str) -> None:
    """Call with `publishing_lock` held, and hold it until `finish` returns."""
    if _connection:
        with suppress(OSError):
            _connection.send(grid_id)


def finish(report: Path, report_state: str) -> tuple[bool, str | None]:
    """Whether it has logged the grid, and if so what `track` returns."""
    if _connection:
        with suppress(OSError, EOFError):
            _connection.send((report, report_state))
            if isinstance(answer := _connection.recv(), KvexpError):
                raise answer
            return True, answer
    return False, None


def _work(connection: Connection, output_dir: Path) -> None:
    from kvexp.results.analysis.runs import analyse
    from kvexp.results.mlflow.backend import warm_up
    from kvexp.results.mlflow.tracking import log_grid
    from kvexp.results.store.store import Store

    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "QueuePool")  # it will not outlive the folder
    gc.disable()  # imports make a million objects, and no garbage
    warm_up(output_dir)
    for module in ("analysis.tables", "report.histogram", "report.table_formats"):  # for the artifacts
        import_module(f"kvexp.results.{module}")
    gc.freeze()
    gc.enable()

    grid_id, report = connection.recv(), cache(connection.recv)
    with Store.existing(output_dir) as store:
        grid = store.grid(grid_id)
        try:
            answer: Any = log_grid(store, grid, analyse(store, grid.runs), report)
        except KvexpError as error:
            answer = error
    report()
    connection.send(answer)


def _die_with_parent() -> None:
    """The lock is the parent's, so nothing may be written after a kill."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _work(Connection(int(sys.argv[1])), Path(sys.argv[2]))
