"""Real processes: stopped at several points, or run side by side."""

import signal
import time

import kvexp
from kvexp.engine.decode import Decoder
from tests.runner.commands import finish, wait_for

BATCH_SIZE = 4
# Time runs 100 times faster here, and a step takes "2 s" at least.
DYING = """\
import itertools
import os
import signal
import time

from kvexp.engine.decode import Decoder
from kvexp.presses.scorers import Knorm
from kvexp.runner import worker


def slow_step(self, step=Decoder.step, numbers=itertools.count(1)):
    if next(numbers) == int(os.environ["DIE_AT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.02)
    return step(self)


if "DIE_AT" in os.environ:
    worker.PROGRESS_SECONDS /= 100
    Decoder.step = slow_step
"""
STEPS_IN_30_SECONDS = 15


def test_a_grid_stopped_again_and_again_equals_an_unbroken_one(job, tmp_path):
    job.write_rows(24)

    def finished_rows():
        done = [row for (_, _, row) in job.answers()]
        return {row for row in done if done.count(row) == 4}

    def stop(number, condition):
        process = job.start(f"batch_size={BATCH_SIZE}", SPY_SECONDS="0.2")
        wait_for(condition, process)
        process.send_signal(number)
        began = time.monotonic()
        output = finish(process)
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number and time.monotonic() - began < 10
            assert "to resume" in output and f"dataset.path={job.data}" in output and "Traceback" not in output

    stop(signal.SIGKILL, (job.output / "results.db").exists)
    finished = set()
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        job.log.write_text("")
        stop(number, lambda: len(job.seen()) >= 6)
        begun = {row for _, row in job.seen()}
        assert not begun & finished
        finished = finished_rows()
        assert len(begun - finished) <= BATCH_SIZE + 1
    assert len(finished) < 24

    stop(signal.SIGKILL, lambda: "RUNNING" in job.statuses())
    assert job.statuses() != ["FINISHED"] * 4
    resumed = job.run()
    assert job.statuses() == ["FINISHED"] * 4

    unbroken = job.run(f"output_dir={tmp_path / 'unbroken'}")
    assert len(job.answers()) == 4 * 24 and job.answers() == job.answers(tmp_path / "unbroken")
    columns = ["run", "score/mean", "score/mean_low", "ratio/achieved"]
    assert resumed[columns].equals(unbroken[columns]) and resumed["score/mean"].nunique() > 1


def test_a_kill_late_in_one_batch_of_long_answers_resumes_near_there(job, no_mlflow, tmp_path, monkeypatch):
    job.write_rows(2)
    job.add_press("dying", "scorer: dying.Knorm", dying=DYING)
    grid = "press=dying,decoding_knorm", "press.compression_interval=8", "press.target_size=32", "ratio=0.5"
    grid += "max_new_tokens=120", "sampling.temperature=1", "samples=3", "model.check=false"
    process = job.start(*grid, DIE_AT="100")
    output = finish(process)
    assert process.returncode == -signal.SIGKILL, output

    steps, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self: steps.append(len(self.live)) or step(self))
    resumed = job.run(*grid)
    assert 0 < len(steps) <= 20 + STEPS_IN_30_SECONDS and steps[0] >= 6
    steps.clear()
    job.run(*grid, f"output_dir={tmp_path / 'unbroken'}")
    assert len(steps) == 119
    for run in resumed["run"]:
        found, unbroken = (kvexp.load_predictions(run, folder) for folder in (job.output, tmp_path / "unbroken"))
        columns = ["row", "sample", "prediction", "generated_tokens"]
        assert len(found) == 6 and found[columns].equals(unbroken[columns])


def test_two_commands_share_a_new_output_dir(job, loads):
    processes = [job.start(ratios, SPY_SECONDS="0.1") for ratios in ("ratio=0.25,0.5", "ratio=0.5,0.75")]
    outputs = [finish(process) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert job.statuses() == ["FINISHED"] * 6
    assert list(job.run("ratio=0.25,0.5,0.75")["status"]) == ["complete"] * 6
    assert not loads
