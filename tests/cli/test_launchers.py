"""Hydra's own launchers, and the score that a job hands back."""

import os
from pathlib import Path

import pytest

import kvexp
from kvexp.results.store.store import Store
from tests.runner.commands import finish

CALLBACK = """\
from pathlib import Path
from hydra.experimental.callback import Callback

class Keep(Callback):
    def on_job_end(self, config, job_return, **_):
        number = job_return.hydra_cfg.hydra.job.num
        Path(__file__).with_name(f"returned_{number}").write_text(str(job_return.return_value))
"""


def launched(job, *changes):
    """The command's process, and what each of its jobs returned."""
    (job.presets / "keeping.py").write_text(CALLBACK)
    path = os.pathsep.join([str(job.presets), str(Path(kvexp.__file__).parents[1])])
    process = job.start(*changes, "+hydra.callbacks.keep._target_=keeping.Keep", PYTHONPATH=path)
    output = finish(process)
    assert process.returncode == 0, output
    assert "fontTools" not in output + "".join(log.read_text() for log in job.output.rglob("*.log"))
    return process, [float(path.read_text()) for path in sorted(job.presets.glob("returned_*"))]


def test_joblib_runs_a_cell_a_job(job):
    process, returned = launched(
        job, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "press=spy", "ratio=range(0.1,0.9,0.6)"
    )
    runs = kvexp.load_runs(job.output).sort_values("ratio")
    assert list(runs["ratio"]) == [0.1, 0.7]
    assert returned == list(runs["score/mean"]) and len(set(returned)) == 2
    assert process.pid not in {pid for pid, _ in job.seen()} and job.statuses() == ["FINISHED"] * 2


def test_submitit_runs_an_experiments_grid_as_one_job(job):
    (job.presets / "experiment").mkdir()
    (job.presets / "experiment" / "pair.yaml").write_text(
        "# @package _global_\ngrid: {common: {press: spy, ratio: '0.25,0.5'}}"
    )
    del job.settings["press"], job.settings["ratio"]
    job.settings["output_dir"] = "out"
    process, returned = launched(job, "hydra/launcher=submitit_local", "experiment=pair", "hydra.job.chdir=true")
    runs = kvexp.load_runs(job.output)
    assert list(runs["status"]) == ["complete"] * 2 and returned == [pytest.approx(runs["score/mean"].mean())]
    assert len(job.seen()) == 6 and process.pid not in {pid for pid, _ in job.seen()}


def test_under_hydras_sweeper_an_option_goes_to_the_presses_that_have_it(command, job, no_mlflow):
    sweep = "hydra.job.name=mine", "press=knorm,snapkv", "ratio=range(0.1,0.9,0.6)", "dataset.limit=1"
    status, _, err = command(*job.command(*sweep, "press.window_size=4"))
    assert status == 0, err
    with Store.existing(job.output) as store:
        cells = [store.run(run).cell for run in store.latest_grids()]
    assert sorted((cell.press, cell.config["ratio"], cell.config["press"].get("window_size")) for cell in cells) == [
        (press, ratio, window) for press, window in (("knorm", None), ("snapkv", 4)) for ratio in (0.1, 0.7)
    ]
    assert "press.window is not a setting of press=knorm,snapkv" in command(*job.command(*sweep, "press.window=4"))[2]


def test_cfg_shows_a_presss_options(command):
    status, out, _ = command("press=snapkv", "--cfg", "job")
    assert status == 0 and "window_size: 64" in out
