"""What MLflow holds across grids, and the second process that logs it."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from kvexp.results.mlflow import companion
from kvexp.results.mlflow.tracking import forget
from kvexp.results.publish import publish
from tests.results.stand_ins import fill, logged_runs, make_cell, make_result, make_rows
from tests.runner.commands import survivors

ROWS = make_rows(["needle", "words"], 3)
CELLS = [make_cell(ratio=ratio) for ratio in (0.25, 0.5, 0.75)]


@pytest.fixture(autouse=True)
def a_report_that_names_its_grid(monkeypatch):
    monkeypatch.setattr("kvexp.results.report.page.write_report", lambda _, grid, __, path: path.write_text(grid.id))


def linked_report(store, run):
    run_id, _, name = run.data.tags["mlflow.note.content"].partition(")")[0].split("/")[-3:]
    return Path(store.output_dir, "artifacts", run_id, "artifacts", name).read_text()


def test_each_grid_has_one_report_and_colours_of_its_own(store):
    for number, cells in enumerate((CELLS[:2], CELLS[1:], CELLS[:1]), start=1):
        assert publish(store, fill(store, cells, ROWS)).problem is None
        _, runs = logged_runs(store.output_dir)
        assert len(list(store.output_dir.glob("artifacts/*/*/*.html"))) == number
        assert [linked_report(store, run) for run in runs] == [run.data.tags["grid"] for run in runs]
    assert len({run.data.tags["mlflow.runColor"] for run in runs}) == 3


def test_a_run_names_its_metrics_and_shows_six_digits(store):
    rows = [replace(row, metric={"needle": "match", "words": "f1"}[row.task]) for row in ROWS]
    publish(store, fill(store, CELLS[:1], rows, lambda _, row: make_result(100 / 3, cache_bytes=123_456_789)))
    _, [run] = logged_runs(store.output_dir)
    assert {"metric": "match, f1", "metric.needle": "match", "metric.words": "f1"}.items() <= run.data.tags.items()
    expected = {"score/mean": 33.3333, "cache/bytes": 123_456_789, "budget/max_head": 600, "budget/kept_max_head": 500}
    assert expected.items() <= run.data.metrics.items()


def test_a_failed_recompute_leaves_no_old_score(store):
    grid_id = fill(store, CELLS[:1], ROWS)
    publish(store, grid_id)
    store.retire(CELLS[0].key, ROWS)
    store.fail(CELLS[0].key, ROWS[0], "no memory")
    assert publish(store, grid_id).problem is None
    _, [run] = logged_runs(store.output_dir)
    assert (run.info.status, run.data.metrics["rows/finished"]) == ("FAILED", 0)
    assert all(math.isnan(run.data.metrics[name]) for name in ("score/mean", "score/words_low"))

    publish(store, fill(store, CELLS[:1], ROWS, lambda cell, row: make_result(0)))
    assert logged_runs(store.output_dir)[1][0].data.metrics["score/mean"] == 0


def test_forgetting_touches_only_the_runs_named(store):
    table = publish(store, fill(store, CELLS[:2], ROWS)).table
    forget(store.output_dir, [table["run"][1]])
    assert [run.info.lifecycle_stage for run in logged_runs(store.output_dir)[1]] == ["active", "deleted"]


@pytest.mark.parametrize("dies", [False, True])
def test_the_companion_logs_or_is_stood_in_for(store, monkeypatch, dies):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    others = set(psutil.Process().children())
    with companion.started(store.output_dir):
        [process] = set(psutil.Process().children()) - others
        if dies:
            process.kill()
        else:
            monkeypatch.delattr("kvexp.results.mlflow.tracking.log_grid")
        published = publish(store, fill(store, CELLS[:2], ROWS))
    _, runs = logged_runs(store.output_dir)
    assert published.problem is None and not process.is_running()
    assert [(run.info.status, linked_report(store, run)) for run in runs] == [("FINISHED", published.grid_id)] * 2


def test_the_companion_ends_with_a_killed_command(tmp_path):
    script = """
import os, pathlib
from kvexp.results.mlflow import companion
os.cpu_count = lambda: 2
with companion.started(pathlib.Path("unused")):
    input("started\\n")
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment, **pipes) as command:
        command.stdout.readline()
        [child] = psutil.Process(command.pid).children()
        command.kill()
    assert not survivors([child]) and not list(tmp_path.iterdir())
