"""Bring MLflow up to date with the store: one MLflow run for each run, changed in place."""

import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.errors import KvexpError, trace
from kvexp.results.analysis.runs import Analysis
from kvexp.results.mlflow import companion
from kvexp.results.mlflow.address import public_uri, server_uri, without_secrets
from kvexp.results.mlflow.backend import (
    DATABASE_FILE,
    LOCAL_TAG,
    artifact_root,
    connect,
    repair_artifact_paths,
    scratch_folder,
)
from kvexp.results.mlflow.run import LoggedRun, is_from_elsewhere
from kvexp.results.mlflow.view import VIEW_TAG, artifact_page, run_colour, runs_page, saved_view
from kvexp.results.store.store import Grid, Store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

RUN_TAG = "kvexp.run"
_COUNT_TAG = "mlflow.kvexp.runs"  # of an experiment: how many have been given a colour
_REPORT_TAG = "mlflow.kvexp.report."  # and a grid's id: the name and state of its report, on the run that holds it


def track(store: Store, grid: Grid, analyses: Sequence[Analysis], report: Path, report_state: str) -> str | None:
    """Log what MLflow lacks. Returns a link to the runs when they are on a server."""
    is_logged, link = companion.finish(report, report_state)
    return link if is_logged else log_grid(store, grid, analyses, lambda: (report, report_state))


def log_grid(
    store: Store, grid: Grid, analyses: Sequence[Analysis], report: Callable[[], tuple[Path, str]]
) -> str | None:
    """`report` gives the file and its state. It is asked last, because it may have to wait for them."""
    by_experiment: dict[str, list[Analysis]] = defaultdict(list)
    for analysis in analyses:
        by_experiment[str(analysis.run.cell.config["experiment_name"])].append(analysis)
    uri, link = server_uri(), None
    with logging_to(
        store.output_dir, "The results are stored, and reach MLflow when the command is repeated."
    ) as client:
        for name, members in by_experiment.items():
            experiment = experiment_named(client, name, store.output_dir)
            runs = _runs(client, experiment, members)
            holder, file = _report_holder(runs, grid)
            for run in runs:
                run.update(store, grid, artifact_page(experiment.experiment_id, holder.id, file), uri is not None)
            path, state = report()
            if holder.tags.get(_REPORT_TAG + grid.id) != f"{file} {state}":
                with scratch_folder(store.output_dir) as folder:
                    shutil.copy(path, folder / file)
                    holder.upload(folder)
                holder.set_tags({_REPORT_TAG + grid.id: f"{file} {state}"})
            if uri and uri.startswith("http"):
                link = runs_page(public_uri(), experiment.experiment_id)
    return link


def forget(output_dir: Path, run_ids: Sequence[str]) -> None:
    """Move these runs to MLflow's trash. Call with `publishing_lock` held.

    On a server, a run that another output folder logged last stays.
    """
    if not (server_uri() or (output_dir / DATABASE_FILE).exists()):
        return
    with logging_to(output_dir, "Its runs are as they were.") as client:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        for run_id in run_ids:
            for run in client.search_runs(experiments, f"tags.`{RUN_TAG}` = '{run_id}'"):
                if not (server_uri() and is_from_elsewhere(run, output_dir)):
                    client.delete_run(run.info.run_id)


@contextmanager
def logging_to(output_dir: Path, consequence: str) -> Iterator["MlflowClient"]:
    try:
        with connect(output_dir) as client:
            yield client
    # MLflow passes on the errors of requests, SQLAlchemy and every artifact backend, which share no base class.
    except Exception as error:
        where, traceback = public_uri() or output_dir / DATABASE_FILE, without_secrets(trace(error))
        raise KvexpError(f"Could not log to MLflow at {where}: {_cause(error)}. {consequence}{traceback}") from None


def _cause(error: BaseException) -> str:
    """The system's own error says "Connection refused" where the ones wrapped around it fill a screen."""
    text = str(error) or type(error).__name__
    link: BaseException | None = error
    while link:
        if isinstance(link, OSError | sqlite3.Error):
            text = getattr(link, "strerror", None) or str(link)
        link = link.__cause__ or link.__context__
    return " ".join(without_secrets(text).split())[:300].rstrip(".")


def experiment_named(client: "MlflowClient", name: str, output_dir: Path, view: bool = True) -> "Experiment":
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
    tags = {"mlflow.experimentKind": "custom_model_development"} | ({VIEW_TAG: saved_view()} if view else {})
    if location:
        tags[LOCAL_TAG] = "yes"
    for key, value in tags.items():
        if experiment.tags.get(key) != value:
            client.set_experiment_tag(experiment.experiment_id, key, value)
    if location and experiment.artifact_location != location:  # "Default", or one made in the UI
        repair_artifact_paths(output_dir)
    return experiment


def _runs(client: "MlflowClient", experiment: "Experiment", analyses: Sequence[Analysis]) -> list[LoggedRun]:
    runs, count = [], int(experiment.tags.get(_COUNT_TAG, 0))
    for analysis in analyses:
        # One search a run: the cost then follows the grid, not all that the experiment has gathered.
        found = client.search_runs([experiment.experiment_id], f"tags.`{RUN_TAG}` = '{analysis.run.id}'", max_results=1)
        tags = {RUN_TAG: analysis.run.id, "mlflow.runColor": run_colour(count)}
        run = found[0] if found else client.create_run(experiment.experiment_id, run_name=analysis.name, tags=tags)
        runs.append(LoggedRun(client, run, analysis))
        count += not found
    if str(count) != experiment.tags.get(_COUNT_TAG):
        client.set_experiment_tag(experiment.experiment_id, _COUNT_TAG, str(count))
    return runs


def _report_holder(runs: Sequence[LoggedRun], grid: Grid) -> tuple[LoggedRun, str]:
    """A report grows with its grid, so one run holds it, under the name returned, and the others link there."""
    tag = _REPORT_TAG + grid.id

    def holds_any(run: LoggedRun) -> bool:
        return any(key.startswith(_REPORT_TAG) for key in run.tags)

    holder = min(runs, key=lambda run: (tag not in run.tags, holds_any(run)))
    vacant = f"report-{grid.id}.html" if holds_any(holder) else "report.html"
    return holder, holder.tags.get(tag, vacant).split()[0]
