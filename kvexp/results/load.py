"""Past results as DataFrames, for notebooks."""

from pathlib import Path

import pandas as pd

from kvexp.results.analysis.runs import analyse
from kvexp.results.analysis.tables import runs_table
from kvexp.results.mlflow.artifacts import prediction_record
from kvexp.results.store.store import Store


def load_runs(output_dir: Path | str = "outputs") -> pd.DataFrame:
    """One line for every stored run, oldest grid first; `grid` is the last grid that held it."""
    with Store.existing(output_dir) as store:
        grids = store.latest_grids()
        table = runs_table(analyse(store, [store.run(run) for run in grids]))
    table.insert(1, "grid", list(grids.values()))
    return table


def load_predictions(output_dir: Path | str, run: str) -> pd.DataFrame:
    """The columns of `predictions.jsonl` for the finished rows of the run whose id starts with `run`."""
    with Store.existing(output_dir) as store:
        found = store.run(run)
        results = store.results(found.cell.key, sorted(found.rows, key=lambda row: row.index), masks=True)
        return pd.DataFrame(prediction_record(row, result) for row, result in results)
