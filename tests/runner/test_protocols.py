"""Samples, turns, fed rows and partial answers, from the command to the store."""

import pytest

import kvexp
from kvexp.runner.tasks import Outcome
from kvexp.runner.worker import LocalExecutor

ONE_CELL = "press=knorm", "ratio=0.5", "dataset.limit=2"
pytestmark = pytest.mark.usefixtures("no_mlflow")


@pytest.fixture
def tasks(monkeypatch):
    """Every task that was handed out."""
    found, run = [], LocalExecutor.run
    monkeypatch.setattr(
        LocalExecutor,
        "run",
        lambda self, source, cells, jobs: run(self, source, cells, (found.extend(j) or j for j in jobs)),
    )
    return found


def lines(job, *changes):
    return kvexp.load_predictions(job.run(*changes)["run"][0], job.output)


def test_greedy_samples_are_one_answer(job, tasks):
    found = lines(job, *ONE_CELL, "samples=3")
    assert len(tasks) == 2 and list(found["sample"]) == [0, 1, 2] * 2
    assert list(found.groupby("row")["prediction"].nunique()) == [1, 1]


def test_a_partial_answer_is_handed_back_until_the_answer_is_done(job, tasks, monkeypatch):
    def stopping(self, source, cells, jobs):
        [task] = next(jobs)
        for partial in (70,), (70, 71, 72):
            yield [Outcome(task.cell_key, task.row.key, None, partial=partial)]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalExecutor, "run", stopping)
        job.run(*ONE_CELL)
    assert kvexp.load_runs(job.output)["rows/finished"][0] == 0
    job.run(*ONE_CELL)
    assert [task.partial for task in tasks] == [(70, 71, 72), ()]
    with job.store() as store:
        assert store.partials(tasks[0].cell_key) == {}
