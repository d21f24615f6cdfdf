"""Real processes: stopped at several points, or run side by side."""

import signal
import time

from tests.runner.commands import finish, wait_for

# Time runs 50 times faster here: a context takes "10 s", and a stop may lose "30 s".
FAST = {"SPY_SPEEDUP": "50", "SPY_SECONDS": "0.2"}
CONTEXTS_IN_30_SECONDS = 3


def test_a_grid_stopped_again_and_again_equals_an_unbroken_one(job, tmp_path):
    job.write_rows(24)

    def finished_rows():
        done = [row for (_, _, row) in job.answers()]
        return {row for row in done if done.count(row) == 4}

    def stop(number, condition):
        process = job.start(**FAST)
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
        assert len(begun - finished) <= CONTEXTS_IN_30_SECONDS
    assert len(finished) < 24

    stop(signal.SIGKILL, lambda: "RUNNING" in job.statuses())
    assert job.statuses() != ["FINISHED"] * 4
    resumed = job.run()
    assert job.statuses() == ["FINISHED"] * 4

    unbroken = job.run(f"output_dir={tmp_path / 'unbroken'}")
    assert len(job.answers()) == 4 * 24 and job.answers() == job.answers(tmp_path / "unbroken")
    columns = ["run", "score/mean", "score/mean_low", "ratio/achieved"]
    assert resumed[columns].equals(unbroken[columns]) and resumed["score/mean"].nunique() > 1


def test_two_commands_share_a_new_output_dir(job, loads):
    processes = [job.start(ratios, SPY_SECONDS="0.1") for ratios in ("ratio=0.25,0.5", "ratio=0.5,0.75")]
    outputs = [finish(process) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert job.statuses() == ["FINISHED"] * 6
    assert list(job.run("ratio=0.25,0.5,0.75")["status"]) == ["complete"] * 6
    assert not loads
