"""The files that come with each run."""

import json
from pathlib import Path
from typing import Any

import orjson
import yaml

from kvexp.results.analysis.runs import Analysis
from kvexp.results.store.records import Result, RowRecord
from kvexp.results.store.store import Grid, Store

PREDICTIONS_TABLE = "predictions_table.json"
_TABLE_COLUMNS = ("task", "prediction", "answers", "score", "question", "row")  # the UI opens with the first four
_TABLE_CELL_LENGTH = 500


def prediction_record(row: RowRecord, result: Result) -> dict[str, Any]:
    """One line of `predictions.jsonl`."""
    optional = {"kl": result.kl, "top1": result.top1, "keep": result.keep}
    return {
        "row": row.index,
        "task": row.task,
        "question": row.question,
        "answers": list(row.answers),
        "prediction": result.prediction,
        "score": result.score,
        "context_tokens": result.context_tokens,
        "truncated_tokens": result.truncated_tokens,
        "generated_tokens": result.generated_tokens,
        "achieved_ratio": result.achieved_ratio,
        "cache_bytes": result.cache_bytes,
        "floors": result.floors,
        "first_token_logprobs": result.first_token_logprobs,
        "kept_per_head": result.kept_per_head,
    } | {name: value for name, value in optional.items() if value is not None}


def write_artifacts(store: Store, grid: Grid, analysis: Analysis, folder: Path) -> None:
    _write_predictions(store, analysis, folder)
    config = yaml.safe_dump(analysis.run.cell.config, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    (folder / "versions.json").write_text(json.dumps(grid.versions, indent=2))
    if analysis.summary:
        from kvexp.results.analysis.tables import classes_by_layer, classes_by_task, task_scores
        from kvexp.results.report.figures import budget_histogram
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
    rows = sorted(analysis.run.rows, key=lambda row: row.index)
    table = []
    with (folder / "predictions.jsonl").open("wb") as file:
        for row, result in store.results(analysis.run.cell.key, rows, masks=True):
            file.write(orjson.dumps(prediction_record(row, result), option=options))
            texts = (row.task, result.prediction, " | ".join(row.answers))
            table.append((*map(_shortened, texts), result.score, _shortened(row.question), row.index))
    # The layout of MLflow's `log_table`, which itself would append to the table of an earlier attempt.
    (folder / PREDICTIONS_TABLE).write_bytes(orjson.dumps({"columns": _TABLE_COLUMNS, "data": table}))


def _shortened(text: str) -> str:
    return text if len(text) <= _TABLE_CELL_LENGTH else text[:_TABLE_CELL_LENGTH] + "…"
