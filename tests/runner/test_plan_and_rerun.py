"""`plan` and `rerun`, on real runs."""

import io
import re
import sys

import pytest

import kvexp
from kvexp.cli.commands import run_command
from kvexp.cli.sweep import compose_grid
from kvexp.errors import KvexpError
from kvexp.runner import estimate
from tests.runner.commands import PREFIX_TOKENS, length_of
from tests.support.models import save_model

pytestmark = pytest.mark.usefixtures("no_mlflow")


def test_plan_counts_the_work_that_the_command_then_does(job, computed, loads, capsys, monkeypatch):
    def plan(*changes):
        runs, models = estimate.estimate(compose_grid(job.arguments(*changes), [job.presets], multirun=True))
        return runs, models and models[0]

    job.rows.append(job.rows[0] | {"question": "Why?"})
    job.write_rows()
    grid = "press=knorm,kvzip", "ratio=0.5"
    runs, model = plan(*grid)
    tokens = sum(PREFIX_TOKENS + length_of(row) for row in range(6))
    assert (model.answers, model.prefills, model.replays, model.context_tokens) == (14, 6, 6, tokens)
    assert (model.new_tokens, model.seconds, model.is_sampled) == (14 * 8, None, False)
    assert model.weight_bytes == pytest.approx((job.settings["model.name"] / "model.safetensors").stat().st_size, 0.05)
    assert not job.output.exists() and not loads

    job.run("press=knorm", "ratio=0.5", "dataset.limit=2")
    before = (job.output / "results.db").read_bytes()
    _, model = plan("press=knorm", "ratio=0.5")
    assert (model.answers, model.replays) == (5, 0) and 0 < model.seconds < 60
    assert plan(*grid)[1].seconds is None  # no replay has been timed
    assert [(run.stored, run.to_score) for run in plan(*grid, "dataset.metric=f1")[0]] == [(0, 2), (0, 0)]
    run_command(["plan", *job.command(*grid)])
    assert re.search(rf"{runs[0].id} +knorm ratio=0.5 +7 +2 +0 +5\s.*answers +12,", capsys.readouterr().out, re.S)
    assert (job.output / "results.db").read_bytes() == before

    monkeypatch.setattr(estimate, "MOST_CONTEXTS", 3)
    _, model = plan(*grid, "recompute=true")
    assert model.is_sampled and model.prefills == 6 and model.context_tokens == pytest.approx(tokens, 0.05)

    computed()
    assert list(job.run(*grid)["run"]) == [run.id for run in runs] and len(computed()) == 12
    assert not plan(*grid)[1]


def test_rerun_needs_only_the_record_and_asks_before_it_runs_stored_code(job, computed, capsys, monkeypatch):
    [run] = job.run("press=spy", "ratio=0.5")["run"]
    answers, _ = job.answers(), computed()
    (job.presets / f"{job.module}.py").write_text("raise SystemExit('edited since')")
    (job.presets / "press" / "spy.yaml").unlink()
    del sys.modules[job.module]
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["rerun", run, "--output-dir", str(job.output)]
    for reply in "", "n\n":
        monkeypatch.setattr(sys, "stdin", io.StringIO(reply))
        with pytest.raises(KvexpError, match="Nothing was run"):
            run_command(command)
    assert f"{job.module}.py" in capsys.readouterr().out and job.module not in sys.modules

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    run_command(command)
    assert "6 of 6 answers and 6 scores" in capsys.readouterr().out and len(computed()) == 6
    assert job.answers(job.output / "reruns") == answers == job.answers()
    assert list(kvexp.load_runs(job.output / "reruns")["run"]) == [run]


def test_rerun_finds_its_files_or_says_what_has_changed(job, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(job.folder)
    [run] = job.run("press=decoding_knorm", "dataset.path=rows.jsonl", "dataset.limit=2")["run"]
    monkeypatch.chdir(job.presets)
    command = ["rerun", run, f"output_dir={job.output}"]
    run_command(command)
    copy = job.data.rename(tmp_path / "moved, at last.jsonl")
    job.rows = [row | {"question": "Why?"} for row in job.rows]
    job.write_rows()
    other = save_model(tmp_path / "other", seed=1)
    for words, message in [
        ([], "no longer gives the rows.*dataset.path="),
        ([f"dataset.path={copy}", f"model.name={other}"], "no longer the model"),
        (["ratio=0.9"], "cannot change ratio"),
        (["--to", str(job.output)], "needs another folder"),
    ]:
        with pytest.raises(KvexpError, match=message):
            run_command([*command, *words])
    run_command([*command, f"dataset.path={copy}", "batch_size=1"])
    assert capsys.readouterr().out.count("2 of 2 answers") == 2
