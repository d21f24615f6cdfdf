"""One MLflow run, changed in place to say what the store says."""

import json
import math
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.results.analysis import metrics
from kvexp.results.analysis.naming import dataset_name, metric_part, settings
from kvexp.results.analysis.runs import Analysis
from kvexp.results.mlflow.artifacts import PREDICTIONS_TABLE, versions, write_artifacts
from kvexp.results.mlflow.backend import scratch_folder
from kvexp.results.mlflow.internals import artifact_repository
from kvexp.results.store.store import Grid, Store, digest

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric
    from mlflow.entities import Run as MlflowRun

# The UI hides tags that start with "mlflow.". Each of these two is set after the work that it stands for,
# so work that was cut short is done again.
_RESULTS_TAG = "mlflow.kvexp.results"
_NUMBERS_TAG = "mlflow.kvexp.numbers"
_FOLDER_TAG = "mlflow.kvexp.folder"  # on a server, which output folder the numbers came from
# Under each of MLflow's tags, ours with what kvexp last wrote there. A value that differs is the user's, and stays.
_EDITABLE = {"mlflow.runName": "mlflow.kvexp.name", "mlflow.note.content": "mlflow.kvexp.note"}
# MLflow cannot forget a metric, so one of these that a run has lost becomes NaN.
_VERDICTS = ("score/", "vs_", "bucket/", "fidelity/", "nll/", "nll_vs_", "perplexity", "majority/", "score_by_turn/")
_MAX_LENGTH = 5000  # of a param or a tag
_DIGITS = 6  # the UI shows all that it is given


@dataclass(frozen=True)
class LoggedRun:
    client: "MlflowClient"
    found: "MlflowRun"  # as it was before this command
    analysis: Analysis

    @property
    def id(self) -> str:
        return self.found.info.run_id

    @property
    def tags(self) -> dict[str, str]:
        return self.found.data.tags

    def update(self, store: Store, grid: Grid, report_page: str, is_shared: bool) -> None:
        progress, info = self.analysis.progress, self.found.info
        folder = _folder_id(store.output_dir)
        is_elsewhere = is_shared and is_from_elsewhere(self.found, store.output_dir)
        if is_elsewhere and info.status == "FINISHED" and not progress.complete:
            return  # completed from another output folder
        status = "FINISHED" if progress.complete else "FAILED"
        labels = self._labels(grid, report_page)
        if self.tags.get(_NUMBERS_TAG) != self.analysis.state or info.status != status:
            self._log_numbers(store, grid)
            self.set_tags(
                labels | {_FOLDER_TAG: folder, _RESULTS_TAG: progress.state, _NUMBERS_TAG: self.analysis.state}
            )
            self.client.set_terminated(self.id, status)
        else:
            self.set_tags(labels)

    def upload(self, folder: Path) -> None:
        artifact_repository(self.found.info.artifact_uri, self.client.tracking_uri).log_artifacts(str(folder))

    def set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        if changed := [RunTag(key, value) for key, value in tags.items() if self.tags.get(key) != value]:
            self.client.log_batch(self.id, tags=changed)

    def _labels(self, grid: Grid, report_page: str) -> dict[str, str]:
        """A run takes its name, its `grid` tag and its report from the last grid that held it."""
        analysis = self.analysis
        by_task = {task: metric for task, metric in metrics.task_metrics(analysis).items() if metric}
        tags = {f"metric.{metric_part(task)}": metric for task, metric in by_task.items()}
        if self.tags.get(_RESULTS_TAG) != analysis.progress.state:
            tags |= {f"version.{name}": version for name, version in versions(grid, analysis).items()}
        tags |= {
            "grid": grid.id,
            f"in_grid_{grid.id}": "yes",
            "data": dataset_name(analysis.run.cell),
            "metric": ", ".join(dict.fromkeys(by_task.values())),
            "command": grid.command,
            "kvexp.status": analysis.progress.status,
            "mlflow.loggedArtifacts": json.dumps([{"path": PREDICTIONS_TABLE, "type": "table"}]),
        }
        for (theirs, ours), text in zip(_EDITABLE.items(), (analysis.name, _note(analysis, report_page)), strict=True):
            if self.tags.get(theirs, "") == self.tags.get(ours, self.tags.get(theirs, "")):
                tags |= {theirs: text, ours: text}
        return {key: value[:_MAX_LENGTH] for key, value in tags.items()}

    def _log_numbers(self, store: Store, grid: Grid) -> None:
        from mlflow.entities import Param

        new_results = self.tags.get(_RESULTS_TAG) != self.analysis.progress.state
        if new_results:
            with scratch_folder(store.output_dir) as folder:
                write_artifacts(store, grid, self.analysis, folder)
                self.upload(folder)
        # MLflow refuses to change a param, and the same run can come with another batch_size or output_dir.
        given, logged = settings(self.analysis.run.cell), self.found.data.params
        params = [Param(key, str(value)[:_MAX_LENGTH]) for key, value in given.items() if key not in logged]
        self.client.log_batch(self.id, metrics=self._new_metrics(new_results), params=params)

    def _new_metrics(self, new_results: bool) -> list["Metric"]:
        """Only values that differ from the logged ones: MLflow appends, and its charts would show both."""
        from mlflow.entities import Metric

        analysis, logged = self.analysis, self.found.data.metrics
        values = {name: 0.0 for name in logged if name.startswith("floors/")}
        values |= {name: math.nan for name in logged if name.startswith(_VERDICTS) and not math.isnan(logged[name])}
        values |= metrics.scalars(analysis) | {"rows/finished": analysis.progress.finished}
        points = [(name, 0, value) for name, value in values.items() if logged.get(name) != _rounded(value)]
        if analysis.summary and new_results:
            for name, curve in metrics.curves(analysis.summary).items():
                history = self.client.get_metric_history(self.id, name) if name in logged else []
                latest = {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}
                points += [(name, step, value) for step, value in curve.items() if latest.get(step) != _rounded(value)]
        now = time.time_ns() // 1_000_000
        return [Metric(name, _rounded(value), now, step) for name, step, value in points]


def is_from_elsewhere(run: "MlflowRun", output_dir: Path) -> bool:
    return run.data.tags.get(_FOLDER_TAG) != _folder_id(output_dir)


def _folder_id(output_dir: Path) -> str:
    return digest([socket.gethostname(), str(output_dir.resolve())])


def _rounded(value: float) -> float:
    """Counts stay exact."""
    return round(float(value), 0) if abs(value) >= 10**_DIGITS else float(f"{value:.{_DIGITS}g}")


def _note(analysis: Analysis, report_page: str) -> str:
    """Markdown. A message is indented as code, because it can quote the dataset."""
    parts = [f"[The grid's report]({report_page})"]
    scores = analysis.summary and analysis.summary["scores"]
    if not analysis.progress.complete:
        parts += ["Not complete.", "    " + " ".join(analysis.progress.message.split())[:2000]]
    elif scores and (reason := scores["mean"]["note"]):
        parts.append(f"The interval of score/mean is a conservative bound: {reason}.")
    return "\n\n".join(parts)
