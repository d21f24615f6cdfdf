"""MLflow's UI on an output folder, in this process."""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from pathlib import Path

from kvexp.environment import unless_set
from kvexp.errors import KvexpError
from kvexp.results.mlflow import internals
from kvexp.results.mlflow.backend import DATABASE_FILE, artifact_root, local_uri, open_local, publishing_lock
from kvexp.results.mlflow.view import VIEW_TAG, browser_defaults, runs_page
from kvexp.results.store.database import writing_to

_LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


def serve(output_dir: Path, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Until a signal. `announce` gets the link to the newest runs, once that link answers."""
    if not (output_dir / DATABASE_FILE).exists():
        raise KvexpError(
            f"{output_dir} has no {DATABASE_FILE}: its runs went to an MLflow server, or were never logged. "
            "With MLFLOW_TRACKING_URI unset, `python -m kvexp report` logs the last grid here."
        )
    os.environ.update(unless_set(_LEAN))
    try:
        with writing_to(output_dir), publishing_lock(output_dir):
            client = open_local(output_dir)
        ids = [experiment.experiment_id for experiment in client.search_experiments()]
        newest = client.search_runs(ids, max_results=1, order_by=["start_time DESC"])
    except KvexpError:
        raise
    except Exception as error:  # SQLite's, SQLAlchemy's and MLflow's share no base class
        raise KvexpError(f"Cannot open {output_dir / DATABASE_FILE}: {str(error).splitlines()[0]}") from error

    def script() -> str:
        return browser_defaults([each.experiment_id for each in client.search_experiments() if VIEW_TAG in each.tags])

    import uvicorn

    # MLflow's assistant panel would fill the terminal with harmless warnings and tracebacks.
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    app = internals.server_app(local_uri(output_dir), artifact_root(output_dir), script)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=2))
    host, port = listener.getsockname()
    announce(runs_page(f"http://{host}:{port}", newest[0].info.experiment_id if newest else "0", shared_view=False))
    server.run([listener])
