"""Where MLflow keeps its runs: a server, or `<output_dir>/mlflow.db`, which this module creates and repairs."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from kvexp.environment import environment, unless_set
from kvexp.results.mlflow.address import check_uri, server_uri
from kvexp.results.mlflow.internals import move_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE_FILE = "mlflow.db"
# Marks the experiments whose artifacts lie in the output folder, and so move with it.
LOCAL_TAG = "kvexp.local_artifacts"

# Defaults: a variable that the user has set wins.
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_DISABLE_AGENT_HINT": "true"}
# MLflow's own defaults keep trying a dead server for minutes.
_FIRST_CONTACT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}
_LOGGING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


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
    check_uri()
    uri = server_uri()
    client = _client(uri) if uri else open_local(output_dir)
    with environment(unless_set(_FIRST_CONTACT)):
        client.search_experiments(max_results=1)
    with environment(unless_set(_LOGGING)):
        yield client


def open_local(output_dir: Path) -> "MlflowClient":
    """Call with `publishing_lock` held."""
    database = output_dir / DATABASE_FILE
    if not database.exists():
        with scratch_folder(output_dir) as scratch:  # a kill must not leave half a file
            (scratch / DATABASE_FILE).write_bytes(_empty_database())
            (scratch / DATABASE_FILE).replace(database)
    repair_artifact_paths(output_dir)
    return _client(local_uri(output_dir))


def repair_artifact_paths(output_dir: Path) -> None:
    """Point experiments and runs at where the folder is now."""
    move_artifacts(output_dir / DATABASE_FILE, LOCAL_TAG, artifact_root(output_dir))


def warm_up(output_dir: Path) -> None:
    """The slow part of `connect`, which touches neither the folder nor a server."""
    _client_class()
    if not (server_uri() or (output_dir / DATABASE_FILE).exists()):
        _empty_database()


@cache
def _empty_database() -> bytes:
    """MLflow's migrations take seconds."""
    with tempfile.TemporaryDirectory() as name:
        _client(local_uri(Path(name))).search_experiments(max_results=1)
        return Path(name, DATABASE_FILE).read_bytes()


def _client(uri: str) -> "MlflowClient":
    # A pooled connection would outlive an output folder that a notebook deletes and makes again.
    with environment(unless_set({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"})):
        return _client_class()(tracking_uri=uri)


def _client_class() -> type["MlflowClient"]:
    os.environ.update(unless_set(_QUIET))  # read when MLflow is imported, and on later calls
    from mlflow import MlflowClient

    logging.getLogger("mlflow.store").setLevel(logging.CRITICAL)  # its warnings quote the address
    return MlflowClient
