"""All that kvexp needs of MLflow's insides, where it has no public call. `pyproject.toml` bounds its version."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


def move_artifacts(database: Path, tag: str, root: str) -> None:
    """Point the experiments that have `tag`, and their runs, at `root`."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        moved = connection.execute(
            "SELECT experiment_id FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND artifact_location != ?",
            (tag, root),
        ).fetchall()
        for (experiment_id,) in moved:
            values = (root, experiment_id)
            connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", values)
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE experiment_id = ?", values
            )


def artifact_repository(artifact_uri: str, tracking_uri: str) -> "ArtifactRepository":
    """A client's own is cached by run id, and in a notebook would go on writing to where a folder used to be."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(artifact_uri, tracking_uri=tracking_uri)


def server_app(store_uri: str, artifact_root: str, script: Callable[[], str]) -> Any:
    """The application of `mlflow server`, with its checks of host and origin. Its page runs `script` first."""
    os.environ.update(_MLFLOW_SERVER_FILE_STORE=store_uri, _MLFLOW_SERVER_ARTIFACT_ROOT=artifact_root)
    from mlflow.server import app, fastapi_app

    page = Path(str(app.static_folder), "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: page.replace("<head>", f"<head><script>{script()}</script>", 1)
    return fastapi_app.app
