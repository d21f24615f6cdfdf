"""For notebooks and scripts. Each function imports what it needs, so that `import kvexp` costs nothing."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import pandas as pd


def run(*overrides: str, config_dir: Path | str | None = None) -> "pd.DataFrame":
    """Run or resume a grid, given as on the command line, and return one line for each of its runs.

    >>> kvexp.run("press=snapkv,kvzip", "ratio=0.5,0.9")

    Bad input raises `kvexp.errors.KvexpError`. A run that failed has `status` "failed" and no score.
    """
    from kvexp.cli.session import run_settings
    from kvexp.cli.sweep import compose_grid

    folders = [] if config_dir is None else [Path(config_dir)]
    grid = compose_grid(overrides, folders, multirun=True)
    arguments = ["-m", *overrides, *(f"--config-dir={folder}" for folder in folders)]
    return run_settings(grid, f"python -m kvexp {shlex.join(arguments)}", summary=False).table


def load_runs(output_dir: Path | str = "outputs") -> "pd.DataFrame":
    """One line for every stored run, oldest grid first; `grid` is the last grid that held it."""
    from kvexp.results.analysis.runs import analyse
    from kvexp.results.analysis.tables import runs_table
    from kvexp.results.store.store import Store

    with Store.existing(output_dir) as store:
        grids = store.latest_grids()
        table = runs_table(analyse(store, store.runs()))
    table.insert(1, "grid", list(grids.values()))
    return table


def load_predictions(run: str, output_dir: Path | str = "outputs") -> "pd.DataFrame":
    """One line for every row, turn and sample of a run, named by its id in the `run` column."""
    import pandas as pd

    from kvexp.results.store.predictions import predictions
    from kvexp.results.store.store import Store

    with Store.existing(output_dir) as store:
        return pd.DataFrame(predictions(store, store.run(run)))


def compare(
    a: str,
    b: str,
    output_dir: Path | str = "outputs",
    *,
    by: Literal["ratio", "bytes"] = "ratio",
    by_task: bool | None = None,
) -> "pd.DataFrame":
    """Paired differences `a - b`, of two presses at each ratio or of two runs.

    >>> kvexp.compare("mine", "kvzip")
    """
    from kvexp.results.analysis.compare import compare
    from kvexp.results.store.store import Store

    with Store.existing(output_dir) as store:
        return compare(store, a, b, by=by, by_task=by_task).table()
