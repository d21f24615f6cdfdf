"""Bring MLflow up to date with the store: one MLflow run for each run, changed in place."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.errors import KvexpError
from kvexp.results.analysis import metrics
from kvexp.results.analysis.naming import dataset_name, settings
from kvexp.results.analysis.runs import Analysis
from kvexp.results.mlflow.artifacts import PREDICTIONS_TABLE, write_artifacts
from kvexp.results.mlflow.backend import (
    LOCAL_TAG,
    artifact_root,
    connect,
    repair_artifact_paths,
    scratch_folder,
    server_uri,
    without_credentials,
)
from kvexp.results.mlflow.view import VIEW_TAG, run_colour, runs_page, saved_view
from kvexp.results.store.store import Grid, Store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric
    from mlflow.entities import Run as MlflowRun
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

RUN_TAG = "kvexp.run"
# The UI hides tags that start with "mlflow.". Each of these three is set after the work that it stands for,
# so work that was cut short is done again.
_RESULTS_TAG = "mlflow.kvexp.results"
_NUMBERS_TAG = "mlflow.kvexp.numbers"
_REPORT_TAG = "mlflow.kvexp.report"
# What kvexp last wrote: a name or a description that differs from it is the user's own, and stays.
_NAME_TAG = "mlflow.kvexp.name"
_NOTE_TAG = "mlflow.kvexp.note"
_MAX_PARAM_LENGTH = 6000


def track(store: Store, grid: Grid, analyses: Sequence[Analysis], report: Path, report_state: str) -> str | None:
    """Log what MLflow lacks. Returns a link to the runs when they are on a server."""
    by_experiment: dict[str, list[Analysis]] = defaultdict(list)
    for analysis in analyses:
        by_experiment[str(analysis.run.cell.config["experiment_name"])].append(analysis)
    uri, link = server_uri(), None
    try:
        with connect(store.output_dir) as client:
            for name, members in by_experiment.items():
                experiment_id = _experiment(client, name, store.output_dir)
                logged = _logged_runs(client, experiment_id, [analysis.run.id for analysis in members])
                for place, analysis in enumerate(members):
                    tags = {RUN_TAG: analysis.run.id, "mlflow.runColor": run_colour(place)}
                    run = logged.get(analysis.run.id) or client.create_run(
                        experiment_id, run_name=analysis.name, tags=tags
                    )
                    _log_numbers(client, run, store, grid, analysis)
                    _log_grid(client, run, grid, analysis, report, report_state)
                if uri and uri.startswith("http"):
                    link = runs_page(without_credentials(uri), experiment_id)
    # MLflow passes on the errors of requests, SQLAlchemy and every artifact backend, which share no base class.
    except Exception as error:
        raise KvexpError(
            without_credentials(
                f"Could not log to MLflow at {uri or store.output_dir / 'mlflow.db'}: {_cause(error)}. "
                "The results are stored, and reach MLflow when the command is repeated."
            )
        ) from error
    return link


def _cause(error: BaseException) -> str:
    """The system's own error says "Connection refused" where the ones wrapped around it fill a screen."""
    text = str(error) or type(error).__name__
    link: BaseException | None = error
    while link:
        if isinstance(link, OSError | sqlite3.Error):
            text = getattr(link, "strerror", None) or str(link)
        link = link.__cause__ or link.__context__
    return " ".join(text.split())[:300].rstrip(".")


def _experiment(client: "MlflowClient", name: str, output_dir: Path) -> str:
    from mlflow.exceptions import MlflowException

    location = None if server_uri() else artifact_root(output_dir)
    if client.get_experiment_by_name(name) is None:
        try:
            client.create_experiment(name, artifact_location=location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # else a command with another output_dir was quicker
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise KvexpError(f"its experiment '{name}' was deleted; restore it, or set another experiment_name")
    # Without this kind the UI opens on its GenAI pages.
    tags = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: saved_view()}
    if location:
        tags[LOCAL_TAG] = "yes"
    for key in tags.keys() - experiment.tags.keys():
        client.set_experiment_tag(experiment.experiment_id, key, tags[key])
    if location and experiment.artifact_location != location:  # "Default", or one made in the UI
        repair_artifact_paths(output_dir)
    return experiment.experiment_id


def _logged_runs(client: "MlflowClient", experiment_id: str, run_ids: Sequence[str]) -> dict[str, "MlflowRun"]:
    # One search a run: the cost then follows the grid, not all that the experiment has gathered.
    found = {run: client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{run}'", max_results=1) for run in run_ids}
    return {run: matches[0] for run, matches in found.items() if matches}


def _repository(client: "MlflowClient", run: "MlflowRun") -> "ArtifactRepository":
    """The client's own is cached by run id, and in a notebook would go on writing to where a folder used to be."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(run.info.artifact_uri, tracking_uri=client.tracking_uri)


def _log_numbers(client: "MlflowClient", run: "MlflowRun", store: Store, grid: Grid, analysis: Analysis) -> None:
    from mlflow.entities import Param, RunTag

    progress, run_id, logged = analysis.progress, run.info.run_id, run.data.tags
    status = "FINISHED" if progress.complete else "FAILED"
    if logged.get(_NUMBERS_TAG) == analysis.state and run.info.status == status:
        return
    if run.info.status == "FINISHED" and not progress.complete:
        return  # completed from another output_dir, through a shared server

    tags = {"kvexp.status": progress.status, "mlflow.note.content": _description(analysis)}
    new_results = logged.get(_RESULTS_TAG) != progress.state
    if new_results:
        with scratch_folder(store.output_dir) as folder:
            write_artifacts(store, grid, analysis, folder)
            _repository(client, run).log_artifacts(str(folder))
        tags |= {f"version.{library}": version for library, version in grid.versions.items()}
        tags["mlflow.loggedArtifacts"] = json.dumps([{"path": PREDICTIONS_TABLE, "type": "table"}])
    if logged.get("mlflow.note.content", "") != logged.get(_NOTE_TAG, ""):
        del tags["mlflow.note.content"]
    tags[_NOTE_TAG] = _description(analysis)
    # MLflow refuses to change a param, and the same run can come with another batch_size or output_dir.
    params = {key: value for key, value in settings(analysis.run.cell).items() if key not in run.data.params}
    client.log_batch(
        run_id,
        metrics=_new_metrics(client, run, analysis, new_results),
        params=[Param(key, str(value)[:_MAX_PARAM_LENGTH]) for key, value in params.items()],
        tags=[RunTag(key, value) for key, value in tags.items()],
    )
    client.log_batch(run_id, tags=[RunTag(_RESULTS_TAG, progress.state), RunTag(_NUMBERS_TAG, analysis.state)])
    client.set_terminated(run_id, status)


def _new_metrics(client: "MlflowClient", run: "MlflowRun", analysis: Analysis, new_results: bool) -> list["Metric"]:
    """Only values that differ from the logged ones: MLflow appends, and its charts would show both."""
    from mlflow.entities import Metric

    logged = run.data.metrics
    values = {name: 0.0 for name in logged if name.startswith("floors/")} | metrics.scalars(analysis)
    values["rows/finished"] = analysis.progress.finished
    points = [(name, 0, value) for name, value in values.items() if logged.get(name) != value]
    if analysis.summary and new_results:
        for name, curve in metrics.curves(analysis.summary).items():
            history = client.get_metric_history(run.info.run_id, name) if name in logged else []
            latest = {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}
            points += [(name, step, value) for step, value in curve.items() if latest.get(step) != value]
    now = time.time_ns() // 1_000_000
    return [Metric(name, float(value), now, step) for name, step, value in points]


def _description(analysis: Analysis) -> str:
    """Markdown. The message is indented as code, because it can quote the dataset."""
    if not analysis.progress.complete:
        return "Not complete.\n\n    " + " ".join(analysis.progress.message.split())[:2000]
    scores = analysis.summary and analysis.summary["scores"]
    if scores and scores["mean"]["note"]:
        return f"The interval of score/mean is a conservative bound, not a bootstrap: {scores['mean']['note']}."
    return ""


def _log_grid(
    client: "MlflowClient", run: "MlflowRun", grid: Grid, analysis: Analysis, report: Path, report_state: str
) -> None:
    """A run takes its name, its `grid` tag and its report from the last grid that held it."""
    from mlflow.entities import RunTag

    if run.data.tags.get(_REPORT_TAG) == report_state:
        return
    _repository(client, run).log_artifact(str(report))
    tags = {"grid": grid.id, f"in_grid_{grid.id}": "yes", "data": dataset_name(analysis.run.cell)}
    tags |= {"command": grid.command[:5000], _REPORT_TAG: report_state}
    if run.info.run_name == run.data.tags.get(_NAME_TAG, run.info.run_name):
        tags |= {"mlflow.runName": analysis.name, _NAME_TAG: analysis.name}
    client.log_batch(run.info.run_id, tags=[RunTag(key, value) for key, value in tags.items()])
