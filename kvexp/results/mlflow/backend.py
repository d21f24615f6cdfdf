"""Where MLflow keeps its runs: a server, or `<output_dir>/mlflow.db`, which this module creates, repairs and serves."""

import logging
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from kvexp.errors import KvexpError
from kvexp.results.store.database import writing_to

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE_FILE = "mlflow.db"
# Marks the experiments whose artifacts lie in the output folder, and so move with it.
LOCAL_TAG = "kvexp.local_artifacts"

# Defaults: a variable that the user has set wins.
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_DISABLE_AGENT_HINT": "true"}
_SERVER = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "PYTHONWARNINGS": "ignore",
}
# MLflow's own defaults keep trying a dead server for minutes.
_FIRST_CONTACT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}
_LOGGING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def server_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def local_uri(output_dir: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(output_dir / DATABASE_FILE)).render_as_string()


def artifact_root(output_dir: Path) -> str:
    # MLflow reads even a plain path as a URL.
    return re.sub(r"[%?#;]", lambda found: quote(found[0]), str(output_dir / "artifacts"))


def publishing_lock(output_dir: Path) -> FileLock:
    """Held around every change to MLflow and the reports. The system frees it when its holder dies."""
    return FileLock(output_dir / ".publish.lock")


@contextmanager
def scratch_folder(output_dir: Path) -> Iterator[Path]:
    """Call with `publishing_lock` held. It is on the output's disk, which has room where /tmp may not."""
    for left_by_a_kill in output_dir.glob(".scratch-*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=output_dir) as name:
        yield Path(name)


@contextmanager
def connect(output_dir: Path) -> Iterator["MlflowClient"]:
    """Call with `publishing_lock` held."""
    uri = server_uri()
    if uri is None:
        _create_if_missing(output_dir)
        repair_artifact_paths(output_dir)
    client = _client(uri or local_uri(output_dir))
    with _environment(_FIRST_CONTACT):
        client.search_experiments(max_results=1)
    with _environment(_LOGGING):
        yield client


def repair_artifact_paths(output_dir: Path) -> None:
    """Point experiments and runs at where the folder is now. MLflow has no call that changes these two columns."""
    root = artifact_root(output_dir)
    with closing(sqlite3.connect(output_dir / DATABASE_FILE, timeout=60)) as connection, connection:
        moved = connection.execute(
            "SELECT experiment_id FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND artifact_location != ?",
            (LOCAL_TAG, root),
        ).fetchall()
        for (experiment_id,) in moved:
            values = (root, experiment_id)
            connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", values)
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE experiment_id = ?", values
            )


def open_local(output_dir: Path) -> str:
    """Make the database ready for the UI, and return the id of the experiment that has the newest run."""
    database = output_dir / DATABASE_FILE
    if not database.exists():
        raise KvexpError(
            f"{output_dir} has no {DATABASE_FILE}: its runs went to an MLflow server, or were never logged. "
            "With MLFLOW_TRACKING_URI unset, `python -m kvexp report` logs the last grid here."
        )
    try:
        with writing_to(output_dir), publishing_lock(output_dir):
            repair_artifact_paths(output_dir)
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            found = connection.execute("SELECT experiment_id FROM runs ORDER BY start_time DESC LIMIT 1").fetchone()
    except sqlite3.DatabaseError as error:
        raise KvexpError(f"Cannot open {database}: {error}.") from error
    return str(found[0]) if found else "0"


def become_server(output_dir: Path, port: int) -> None:
    """Replace this process with MLflow's UI, so that Ctrl-C and signals reach it directly."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", local_uri(output_dir), "--default-artifact-root", artifact_root(output_dir)]
    # Any lower level fills the terminal with harmless tracebacks from MLflow's assistant panel.
    command += ["--no-serve-artifacts", "--uvicorn-opts", "--log-level critical"]
    os.execve(sys.executable, command, _QUIET | _SERVER | dict(os.environ))


def _create_if_missing(output_dir: Path) -> None:
    database = output_dir / DATABASE_FILE
    if not database.exists():
        # Built aside, because a process killed amid MLflow's migrations leaves a file that never opens again.
        with scratch_folder(output_dir) as scratch:
            _client(local_uri(scratch)).search_experiments(max_results=1)
            (scratch / DATABASE_FILE).replace(database)


def _client(uri: str) -> "MlflowClient":
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)  # read when MLflow is imported, and on later calls
    from mlflow import MlflowClient

    logging.getLogger("mlflow.store").setLevel(logging.WARNING)
    # A pooled connection would outlive an output folder that a notebook deletes and makes again.
    with _environment({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}):
        return MlflowClient(tracking_uri=uri)


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
