"""Past results as DataFrames, for notebooks."""

from pathlib import Path

import pandas as pd

from kvexp.results.analysis.compare import By, compare
from kvexp.results.analysis.runs import analyse
from kvexp.results.analysis.tables import runs_table
from kvexp.results.store.predictions import predictions
from kvexp.results.store.store import Store


def load_runs(output_dir: Path | str = "outputs") -> pd.DataFrame:
    """One line for every stored run, oldest grid first; `grid` is the last grid that held it."""
    with Store.existing(output_dir) as store:
        grids = store.latest_grids()
        table = runs_table(analyse(store, store.runs()))
    table.insert(1, "grid", list(grids.values()))
    return table


def load_predictions(output_dir: Path | str, run: str) -> pd.DataFrame:
    """The columns of `predictions.jsonl` for the finished rows of the run whose id starts with `run`."""
    with Store.existing(output_dir) as store:
        return pd.DataFrame(predictions(store, store.run(run)))


def load_comparison(output_dir: Path | str, a: str, b: str, by: By, by_task: bool | None) -> pd.DataFrame:
    with Store.existing(output_dir) as store:
        return compare(store, a, b, by=by, by_task=by_task).table()
