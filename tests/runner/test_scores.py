"""Answers are stored apart from scores."""

import sys

import pytest

import kvexp

ONE_CELL = "press=knorm", "ratio=0.5"
pytestmark = pytest.mark.usefixtures("no_mlflow")


def lines(job, table):
    return kvexp.load_predictions(table["run"][0], job.output)


def test_another_metric_reference_or_task_computes_nothing(job, loads, tmp_path):
    first = lines(job, job.run(*ONE_CELL, "dataset.metric=contains"))
    for row, prediction in zip(job.rows[:3], first["prediction"], strict=False):
        row |= {"answer": [prediction, "a"]}
    job.rows = [row | {"task": "renamed"} for row in job.rows]
    job.write_rows()
    second = lines(job, job.run(*ONE_CELL, "dataset.metric=contains_all"))
    assert len(loads) == 1 and list(second["prediction"]) == list(first["prediction"])
    assert list(second["score"]) != list(first["score"]) and set(second["metric"]) == {"contains_all"}
    fresh = job.run(*ONE_CELL, "dataset.metric=contains_all", f"output_dir={tmp_path / 'fresh'}")
    assert list(second["score"]) == list(kvexp.load_predictions(fresh["run"][0], tmp_path / "fresh")["score"])
    assert list(kvexp.load_runs(job.output)["status"]) == ["complete"] * 2


def test_rows_with_one_prompt_share_its_answer(job, computed):
    job.rows = [job.rows[0] | {"answer": answer} for answer in ("a", "b", "c")]
    job.write_rows()
    table = job.run(*ONE_CELL, "dataset.metric=contains,f1")
    assert len(computed()) == 1 and list(table["rows/finished"]) == [3, 3]


def test_the_keep_rate_of_one_reference_is_never_shown_for_another(job):
    def keep_rate(answer):
        job.rows = [{"context": "the mill keeps a rope and tar", "question": "Who?", "answer": answer}]
        job.write_rows()
        return job.run("press=streaming_llm", "ratio=0.5").iloc[0].get("keep_rate/answer")

    assert (keep_rate("tar"), keep_rate("mill"), keep_rate("tar")) == (1, None, 1)


def test_a_users_metric_is_stored_scored_anew_when_edited_and_fails_alone(job, loads, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(body):
        (job.presets / "own_metric.py").write_text(f"def measure(prediction, references):\n    {body}\n")
        sys.modules.pop("own_metric", None)
        return job.run(*ONE_CELL, "dataset.metric=own_metric.measure,contains")

    broken = run("return 1 / 0")
    assert list(broken["status"]) == ["failed", "complete"] and "ZeroDivisionError" in broken["message"][0]
    half, same, quarter = run("return 0.5"), run("return 0.5  # a comment"), run("return 0.25")
    assert (half["score/mean"][0], quarter["score/mean"][0], len(loads)) == (50, 25, 1)
    assert half["run"][0] == same["run"][0] != quarter["run"][0]
    with job.store() as store:
        assert b"return 0.25" in store.source(store.run(quarter["run"][0]))["own_metric.py"]
