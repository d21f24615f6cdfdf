"""Against real MLflow servers on 127.0.0.1."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from rich.console import Console

from kvexp.cli.ui import _listener
from kvexp.errors import KvexpError
from kvexp.results.console import print_summary
from kvexp.results.mlflow.tracking import forget
from kvexp.results.publish import publish
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, logged_runs, make_cell, make_rows
from tests.results.test_report import OFFLINE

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
            six_digits = [float(f"{score:.6g}") for score in down.table["score/mean"]]
            assert [run.data.metrics["score/mean"] for run in runs] == six_digits
            report = client.download_artifacts(runs[0].info.run_id, "report.html", str(tmp_path))
            assert Path(report).read_bytes() == down.report.read_bytes()

            with Store(tmp_path / "elsewhere") as other:  # the same runs, of which it has no row
                assert publish(other, other.add_grid("", [(make_cell(), make_rows())], {})).problem is None
                forget(other.output_dir, list(down.table["run"]))
            kept = {(run.info.status, run.info.lifecycle_stage) for run in logged_runs(store.output_dir)[1]}
            assert kept == {("FINISHED", "active")}
    assert sorted(path.name for path in store.output_dir.glob("[!.]*")) == ["reports", "results.db"]


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    """The command on a folder that has moved, at the moment that it prints its link."""
    with Store(tmp_path_factory.mktemp("ui") / "outputs") as store:
        publish(store, fill(store, [make_cell("no_press"), make_cell(), make_cell("snapkv", 0.9)], make_rows()))
    _, runs = logged_runs(store.output_dir)
    moved = store.output_dir.rename(store.output_dir.with_name("moved here"))
    command = [sys.executable, "-m", "kvexp", "ui", "--output-dir", str(moved), "--port", "0"]
    untouched = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    with subprocess.Popen(command, cwd=ROOT, env=untouched, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line for line in server.stdout if "http" in line).split()[-1]
            yield link, link.partition("/#")[0], runs
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_ui_answers_once_it_has_printed_its_link(ui):
    link, base, (run, *_) = ui
    assert re.fullmatch(rf"http://127\.0\.0\.1:\d+/#/experiments/{run.info.experiment_id}/runs\S*", link)
    lines = get(f"{base}/get-artifact?run_uuid={run.info.run_id}&path=predictions.jsonl").splitlines()
    assert [json.loads(line)["row"] for line in lines] == list(range(6))
    assert json.loads(get(f"{base}/ajax-api/3.0/mlflow/ui-telemetry"))["disable_ui_telemetry"]
    with pytest.raises(HTTPError, match="403"):  # a page elsewhere whose name has been pointed at this machine
        get(Request(f"{base}/api/2.0/mlflow/experiments/get?experiment_id=1", headers={"Host": "evil.example"}))


def test_two_commands_never_get_one_port(monkeypatch):
    monkeypatch.setattr("kvexp.cli.ui.FIRST_PORT", free_port())
    with _listener(None) as first, _listener(None) as second:
        assert first.getsockname() != second.getsockname()
        with pytest.raises(KvexpError, match="Choose another with --port"):
            _listener(first.getsockname()[1])


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_the_view_outlasts_back_and_the_reports_links_work(ui):
    from playwright.sync_api import expect, sync_playwright

    link, base, _ = ui
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        window, outside = browser.new_context(viewport={"width": 1600, "height": 700}), []
        window.route(lambda url: not url.startswith(base), lambda route: (outside.append(route), route.abort()))
        page = window.new_page()
        page.goto(link)
        page.get_by_role("link", name="snapkv ratio=0.9").click()
        expect(page.get_by_role("link", name="Model registry")).to_be_visible()  # which the GenAI pages lack
        report_link = page.get_by_role("link", name="The grid's report").get_attribute("href")
        for step in (page.go_back, page.reload):
            step()
            for column in ("press", "ratio", "score/mean"):
                expect(page.get_by_role("columnheader").get_by_text(column, exact=True)).to_be_visible()
            expect(page.get_by_text("Group: grid:")).to_be_visible()

        page.goto(f"{base}/{report_link}")
        report = page.frame_locator("iframe.mlflow-html-iframe")
        sections = report.locator("nav a[href^='#']")
        for place in (-1, 1):
            target = report.locator(sections.nth(place).get_attribute("href"))
            expect(target).not_to_be_in_viewport()
            sections.nth(place).click()
            expect(target).to_be_in_viewport()
        assert not outside
