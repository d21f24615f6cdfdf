"""Samples, turns, fed rows and partial answers, from the command to the store."""

import json

import pandas as pd
import pytest

import kvexp
from kvexp.results.export import export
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


def test_raising_samples_computes_only_the_new_ones(job, tasks):
    sampled = *ONE_CELL, "sampling.temperature=1", "dataset.metric=contains"
    first, second = lines(job, *sampled, "samples=2"), lines(job, *sampled, "samples=3")
    assert sorted(task.sample for task in tasks) == [0, 0, 1, 1, 2, 2] and second["prediction"].nunique() == 6
    assert list(second.query("sample < 2")["prediction"]) == list(first["prediction"])
    assert list(lines(job, *sampled, "samples=3", "recompute=true")["prediction"]) == list(second["prediction"])
    assert list(second["vote"].fillna("")) == [" ".join(text.casefold().split()) for text in second["prediction"]]


@pytest.mark.parametrize(
    ("history", "metric", "references"),
    [("model", "contains", "abc"), ("model", "perplexity", "abc"), ("reference", "contains", ["a", "", "c"])],
)
def test_a_conversation_that_grows_equals_one_asked_whole(job, tasks, history, metric, references):
    def ask(n_turns, *changes):
        questions = ["Who?", "Why?", "When?"][:n_turns]
        job.rows = [job.rows[0] | {"question": questions, "answer": [[text] for text in references[:n_turns]]}]
        job.write_rows()
        found = lines(job, *ONE_CELL, f"history={history}", f"dataset.metric={metric}", *changes)
        return list(found["turn"]), [
            logprobs[max(logprobs, key=logprobs.get)] for logprobs in found["first_token_logprobs"]
        ]

    ask(2)
    turns, logprobs = ask(3)
    assert turns == [0, 1, 2] and len(tasks) == 3 and len(tasks[-1].replies) == (0 if metric == "perplexity" else 2)
    assert ask(3, "recompute=true")[1] == pytest.approx(logprobs, abs=1e-4)


def test_the_models_own_history_does_not_depend_on_references(job, tasks):
    for references in ["a", "b"], ["c", "d"]:
        job.rows = [job.rows[0] | {"question": ["Who?", "Why?"], "answer": references}]
        job.write_rows()
        job.run(*ONE_CELL, "history=model,reference")
    assert [task.row.turn for task in tasks[4:]] == [1]  # under history=reference


def test_a_fed_row_has_an_nll_and_its_reference_is_its_prompt(job, tasks):
    def fed(reference):
        job.rows = [job.rows[0] | {"answer": reference}]
        job.write_rows()
        return job.run(*ONE_CELL, "dataset.metric=perplexity", "sampling.temperature=1", "samples=2")["run"][0]

    runs = fed("a rope"), fed("some tar")
    first, second = (kvexp.load_predictions(run, job.output) for run in runs)
    assert len(tasks) == 2 and first["score"].isna().all() and 0 < first["nll"][0] != second["nll"][0]
    with job.store() as store:
        [folder] = export(store, runs[0], job.folder / "exports")
    assert json.loads((folder / "metrics.json").read_text()) == {"default": {"nll": first["nll"][0]}}
    assert list(pd.read_csv(folder / "predictions.csv")["sample"]) == [0, 1]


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
