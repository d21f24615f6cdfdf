"""Against real MLflow servers on 127.0.0.1."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
from rich.console import Console

from kvexp.results.console import print_summary
from kvexp.results.publish import publish
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, logged_runs, make_cell, make_rows

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read()


@contextmanager
def serving(arguments, port, **options):
    with subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options) as server:
        try:
            deadline = time.monotonic() + 90
            while True:
                with suppress(OSError):
                    get(f"http://127.0.0.1:{port}/health")
                    break
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.1)
            yield server
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_results_reach_a_server_once_it_is_up(tmp_path, empty_mlflow_database, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://someone:secret@127.0.0.1:{port}")
    (tmp_path / "server.db").write_bytes(empty_mlflow_database.read_bytes())
    with Store(tmp_path / "outputs") as store:
        grid_id = fill(store, [make_cell("no_press"), make_cell()], make_rows())
        start = time.monotonic()
        down = publish(store, grid_id)
        assert time.monotonic() - start < 15
        assert f"MLflow at http://127.0.0.1:{port}: Connection refused" in down.problem
        console = Console(file=io.StringIO())
        print_summary(down, console)
        assert down.problem in console.file.getvalue()
        assert down.report.exists() and list(down.table["status"]) == ["complete", "complete"]

        arguments = (
            f"-m mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///server.db"
        )
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with serving(arguments.split(), port, cwd=tmp_path, env=os.environ | quiet):
            assert publish(store, grid_id).problem is None
            assert publish(store, grid_id).link.startswith(f"http://127.0.0.1:{port}/#/experiments/1/runs")
            client, runs = logged_runs(store.output_dir)
            assert [run.data.metrics["score/mean"] for run in runs] == list(down.table["score/mean"])
            report = client.download_artifacts(runs[0].info.run_id, "report.html", str(tmp_path))
            assert Path(report).read_bytes() == down.report.read_bytes()
    assert sorted(path.name for path in store.output_dir.glob("[!.]*")) == ["reports", "results.db"]


def test_ui_serves_a_moved_folder(store, tmp_path):
    publish(store, fill(store, [make_cell()], make_rows()))
    _, [run] = logged_runs(store.output_dir)
    moved, port = store.output_dir.rename(tmp_path / "moved here"), free_port()
    script = "import sys; from kvexp.cli.commands import run_command; run_command(sys.argv[1:])"
    arguments = ["-c", script, "ui", "--output-dir", str(moved), "--port", str(port)]
    untouched = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    with serving(arguments, port, cwd=ROOT, env=untouched, stdout=subprocess.PIPE, text=True) as server:
        base, experiment, view = re.search(
            r"(http\S+)/#/experiments/(\d+)/runs\S+=(\w+)", server.stdout.readline()
        ).groups()
        assert (base, experiment) == (f"http://127.0.0.1:{port}", run.info.experiment_id)
        lines = get(f"{base}/get-artifact?run_uuid={run.info.run_id}&path=predictions.jsonl").splitlines()
        assert [json.loads(line)["row"] for line in lines] == list(range(6))
        tags = json.loads(get(f"{base}/api/2.0/mlflow/experiments/get?experiment_id={experiment}"))["experiment"][
            "tags"
        ]
        assert "score/mean" in {tag["key"]: tag["value"] for tag in tags}[f"mlflow.sharedViewState.{view}"]
        assert psutil.Process(server.pid).environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
