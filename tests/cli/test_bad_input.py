"""A mistake gives one line, and no traceback, before the model loads."""

import subprocess
import sys

import pytest

import kvexp
from kvexp.errors import KvexpError
from tests.runner.commands import finish
from tests.support.runs import text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("press=snapvk", "press=snapvk is unknown. Did you mean snapkv?"),
        ("model=gpt2", "For any other model, set model.name"),
        ("ration=0.5", "ration is not a setting of kvexp. Did you mean ratio?"),
        ("+ration=0.5", "ration is not a setting"),
        ("press=knorm press.window_size=3", "press.window_size is not a setting of press=knorm"),
        ("press=snapkv +press.foo=1", "press.foo is not an option"),
        ("press=snapkv press.window_size=-1", "press.window_size=-1"),
        ("ratio=50", "ratio=50: must be from 0 to 1"),
        ("ratio=0.5,-0.1", "ratio=-0.1: must be from 0 to 1"),
        ("ratio=half", "ratio=half"),
        ("ratio=nan", "ratio=nan"),
        ("ratio=true", "ratio=True"),
        ("ratio=", "ratio="),
        ("ratio=${nothing}", "nothing"),
        ("ratio=0.5)", "cannot read ratio=0.5)"),
        ("budget=0", "budget=0"),
        ("dataset=null", "dataset"),
        ("~dataset", "dataset"),
        ("~press", "press"),
        ("press.structure_demotion=1", "press.structure_demotion=1: input should be less than 1"),
        ("press=streaming_llm demotion=structure", "streaming_llm: it ranks by position alone"),
        ("dataset.path=missing.jsonl", "dataset.path=missing.jsonl: no such file"),
        ("dataset.columns.context=passage", "passage"),
        ("model.name=./missing", "./missing is not a folder"),
        ("model.name=.", "model . has no config.json"),
        ("model.device=cuda:99", "model.device=cuda:99"),
        ("output_dir=a,b", "output_dir must be the same"),
        ("output_dir=rows.jsonl", "Cannot write to"),
        ("snapkv", "'snapkv' is neither a command nor key=value"),
        ("--config-dir=missing", "no such folder"),
        ("hydra/launcher=nothing", "hydra/launcher/nothing"),
    ],
)
def test_a_mistake(command, job, loads, monkeypatch, line, message):
    monkeypatch.chdir(job.folder)
    if line.startswith(("~dataset", "dataset=")):
        del job.settings["dataset"], job.settings["dataset.path"]
    if line == "~press":
        del job.settings["press"]
    status, out, err = command(*job.command(*line.split()))
    assert status == 1 and not out and not loads
    assert err.startswith("Error: ") and message in err
    assert err.count("\n") == 1 or line.startswith("hydra")


def test_several_values_need_the_flag(command):
    status, _, err = command("ratio=0.1,0.2")
    assert status == 1 and "Add -m for a grid" in err


def test_a_launcher_does_not_get_an_absurd_grid(command):
    status, _, err = command("-m", "hydra/launcher=joblib", "ratio=range(0,1,0.00001)")
    assert status == 1 and "a grid may have 10,000" in err


@pytest.mark.parametrize("launcher", [[], ["hydra.job.name=mine"]])
@pytest.mark.parametrize(
    ("error", "message"), [(KvexpError("no good"), "Error: no good"), (KeyError(7), "Unexpected KeyError: 7")]
)
def test_a_traceback_is_shown_on_request_alone(command, monkeypatch, tmp_path, launcher, error, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("kvexp.runner.grid.run_grid", fail)
    for wanted in (False, True):
        monkeypatch.setenv("HYDRA_FULL_ERROR", str(int(wanted)))
        status, _, err = command(f"output_dir={tmp_path}", *launcher)
        assert status == 1 and message in err.splitlines()
        assert ("Traceback" in err) == ("in fail\n" in err) == wanted


def test_control_characters_stay_text(command, job, no_mlflow):
    hostile = "a\x1b[2J\x9b\r\u202eb"
    job.rows[4] |= {"context": text(5000), "task": hostile}
    job.write_rows()
    for arguments in (job.command(), [f"press='{hostile}'"], [hostile]):
        status, _, err = command(*arguments)
        assert status == 1 and r"a\x1b[2J\x9b\r\u202eb" in err and err.rstrip("\n").isprintable()


def test_a_row_that_is_too_long(command, job, loads):
    job.rows[4]["context"] = text(5000)
    job.write_rows()
    status, _, err = command(*job.command())
    assert status == 1 and not loads
    assert err.startswith("Error: row 4 (task default) has a context of 5002 tokens") and "truncate=" in err


def test_a_grid_skips_demotion_on_streaming_llm(command, job, no_mlflow):
    status, out, err = command(*job.command("press=streaming_llm,knorm", "ratio=0.5", "demotion=none,structure"))
    assert status == 0 and "Skipped: press=streaming_llm" in err and "Report: " in out
    names = ["streaming_llm ratio=0.5", "knorm ratio=0.5", "knorm ratio=0.5 demotion=0.25"]
    assert list(kvexp.load_runs(job.output)["name"]) == names


BROKEN = """\
import torch
from kvexp.presses import Scorer

class Broken(Scorer):
    def score(self, layer):
        return torch.full(layer.keys.shape[:2], torch.nan if layer.number == 1 else 0.0)
"""


def test_a_guard_fails_its_cell_alone_even_with_asserts_off(job):
    job.add_press("broken", "scorer: broken_press.Broken", broken_press=BROKEN)
    process = job.start("press=broken,knorm", "ratio=0.5", python=["-O"])
    output = finish(process)
    assert process.returncode == 1 and "Traceback" not in output
    assert "press=broken ratio=0.5, row 0 (task default), layer 1: a score is NaN" in output
    assert list(kvexp.load_runs(job.output)["status"]) == ["failed", "complete"]
    assert sorted(job.statuses()) == ["FAILED", "FINISHED"]


@pytest.mark.parametrize(
    ("argument", "shown", "unwanted"),
    [
        ("--help", "adakv_snapkv", {"torch", "hydra"}),
        ("ratio=50", "must be from 0 to 1", {"torch"}),
        ("+press.foo=1", "is not an option", set()),
    ],
)
def test_help_and_mistakes_wait_for_no_heavy_import(argument, shown, unwanted):
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "kvexp", argument], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert shown in ran.stdout + ran.stderr and "kvexp.errors" in imported
    assert not imported & {"transformers", "mlflow", "pandas", "datasets", *unwanted}
