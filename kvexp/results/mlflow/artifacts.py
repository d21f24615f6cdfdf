"""The files that come with each run."""

import json
from pathlib import Path

import orjson
import yaml

from kvexp.results.analysis.runs import Analysis
from kvexp.results.store.predictions import predictions
from kvexp.results.store.store import Grid, Store

PREDICTIONS_TABLE = "predictions_table.json"
# The UI opens with the first four.
_TABLE_COLUMNS = ("task", "prediction", "answers", "score", "metric", "question", "row", "turn", "sample")
_TABLE_CELL_LENGTH = 500


def versions(grid: Grid, analysis: Analysis) -> dict[str, str]:
    """Those that made the answers, with the device, and those that read the rows and log them."""
    return grid.versions | analysis.progress.made_with


def write_artifacts(store: Store, grid: Grid, analysis: Analysis, folder: Path) -> None:
    _write_predictions(store, analysis, folder)
    config = yaml.safe_dump(analysis.run.cell.config, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    (folder / "versions.json").write_text(json.dumps(versions(grid, analysis), indent=2))
    store.write_source(analysis.run, folder / "source")
    if analysis.summary:
        from kvexp.results.analysis.tables import classes_by_layer, classes_by_task, task_scores
        from kvexp.results.report.histogram import budget_histogram
        from kvexp.results.report.table_formats import to_csv

        (folder / "budget.png").write_bytes(budget_histogram(analysis.name, analysis.summary))
        for name, build in (
            ("scores", task_scores),
            ("classes_by_task", classes_by_task),
            ("classes_by_layer", classes_by_layer),
        ):
            if len(table := build([analysis])):
                (folder / f"{name}.csv").write_text(to_csv(table.drop(columns=["run", "name"])), encoding="utf-8")


def _write_predictions(store: Store, analysis: Analysis, folder: Path) -> None:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
    table = []
    with (folder / "predictions.jsonl").open("wb") as file:
        for line in predictions(store, analysis.run):
            file.write(orjson.dumps(line, option=options))
            line["answers"] = " | ".join(line["answers"])
            table.append([_shortened(line[column]) for column in _TABLE_COLUMNS])
    # The layout of MLflow's `log_table`, which itself would append to the table of an earlier attempt.
    (folder / PREDICTIONS_TABLE).write_bytes(orjson.dumps({"columns": _TABLE_COLUMNS, "data": table}))


def _shortened(cell: object) -> object:
    return cell[:_TABLE_CELL_LENGTH] + "…" if isinstance(cell, str) and len(cell) > _TABLE_CELL_LENGTH else cell
