"""The store never says what is not so."""

import time

import pytest

import kvexp
from kvexp.errors import KvexpError
from kvexp.models.prompts import Prompter
from kvexp.models.source import Source
from kvexp.presses.scorers import Knorm
from kvexp.runner import provenance
from kvexp.runner.recorder import Recorder

GRID = "press=knorm,random", "ratio=0.5"
pytestmark = pytest.mark.usefixtures("no_mlflow")


def raising(error):
    def function(*arguments):
        raise error

    return function


def test_a_recompute_that_fails_is_a_failure_and_loses_nothing(job, computed, monkeypatch, capsys):
    first = job.run(*GRID)
    answers = job.answers()
    with monkeypatch.context() as patch:
        patch.setattr(Knorm, "score", raising(ValueError("today it fails")))
        table = job.run(*GRID, "recompute=true")
    assert list(table["status"]) == list(kvexp.load_runs(job.output)["status"]) == ["failed", "complete"]
    assert table["rows/finished"][0] == 0 and kvexp.load_predictions(first["run"][0], job.output).empty

    assert "today it fails" in table["message"][0] and "brings the old ones back" in table["message"][0]

    computed(), capsys.readouterr()
    assert list(job.run(*GRID)["status"]) == ["complete"] * 2 and job.answers() == answers and not computed()
    assert "press=knorm ratio=0.5: its last recompute gave no answer" in capsys.readouterr().err


def test_an_interrupted_recompute_leaves_no_old_row_beside_a_new_one(job, computed, monkeypatch):
    job.run("press=knorm", "ratio=0.5")
    record = Recorder.record

    def stop_after_one(self, outcomes):
        record(self, [outcome for outcome in outcomes if outcome.is_final][:1])
        if any(outcome.is_final for outcome in outcomes):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "record", stop_after_one)
        job.run("press=knorm", "ratio=0.5", "recompute=true")
    [line] = kvexp.load_runs(job.output).to_dict("records")
    assert (line["status"], line["rows/finished"]) == ("incomplete", 1)
    computed()
    assert list(job.run("press=knorm", "ratio=0.5")["status"]) == ["complete"] and len(computed()) == 5


def test_a_recompute_stopped_before_its_first_answer_is_not_complete(job, monkeypatch):
    job.run(*GRID)
    monkeypatch.setattr(Knorm, "score", raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        job.run(*GRID, "recompute=true")
    assert list(kvexp.load_runs(job.output)["status"]) == ["incomplete"] * 2


def test_a_recompute_whose_model_does_not_load_changes_nothing(job, monkeypatch):
    job.run(*GRID)
    monkeypatch.setattr(Source, "load", raising(KvexpError("no weights")))
    with pytest.raises(KvexpError, match="no weights"):
        job.run(*GRID, "recompute=true")
    assert list(kvexp.load_runs(job.output)["status"]) == ["complete"] * 2


def test_each_result_keeps_the_versions_that_made_it(job, monkeypatch):
    def run(version, *changes):
        monkeypatch.setattr(provenance, "version", lambda name: version)
        provenance.made_with.cache_clear()
        job.run("press=knorm", "ratio=0.5", *changes)
        provenance.made_with.cache_clear()
        with job.store() as store:
            [run] = (grid := store.grid()).runs
            assert grid.versions["torch"] == store.progress(run).made_with["torch"]
            assert grid.versions["device"].startswith("cpu")
        by_row = kvexp.load_predictions(run.id, job.output)["made_with"]
        return grid.versions["torch"], "".join(sorted(made_with["torch"] for made_with in by_row))

    assert run("1", "dataset.limit=2") == run("2", "dataset.limit=2") == ("1", "11")
    assert run("2") == ("1, 2", "112222")
    assert run("3", "recompute=true") == ("3", "333333")


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        (["dataset.limit=5000", "samples=4096"], "rows x samples, and the limit is 2,000,000"),
        (["dataset.limit=20", "samples=4096", "ratio=range(0.01,0.5,0.01)"], "the limit is 20,000,000"),
    ],
)
def test_an_absurd_grid_is_refused_before_its_rows_are_made(job, changes, limit):
    del job.settings["dataset.path"]
    began = time.process_time()
    with pytest.raises(KvexpError, match=limit):
        job.run("dataset=synthetic", "press=knorm", *changes)
    assert time.process_time() - began < 10 and not job.output.exists()


def test_a_file_is_held_to_the_limit_too(job):
    job.rows *= 100
    job.write_rows()
    with pytest.raises(KvexpError, match="at least 2,457,600 rows x samples"):
        job.run("samples=4096")


def test_a_template_that_renders_otherwise_serves_no_old_answer(job, computed, monkeypatch):
    first = job.run("press=no_press,knorm", "ratio=0.5", "dataset.limit=1")
    monkeypatch.setattr(Prompter, "fingerprint", lambda *arguments: "as another transformers renders it")
    second = job.run("press=no_press,knorm", "ratio=0.5", "dataset.limit=1")
    assert len(computed()) == 4 and not set(first["run"]) & set(second["run"])
    assert second["vs_baseline/mean"].notna()[1]


def test_a_press_without_a_published_checkpoint_is_skipped_with_a_note(job, capsys):
    assert list(job.run("press=qfilter,knorm", "ratio=0.5", "dataset.limit=1")["press"]) == ["knorm"]
    assert "Skipped: press=qfilter: found no" in capsys.readouterr().err
