"""A small real job: in this process through the API, or as a process of its own."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil

import kvexp
from kvexp.results.store.store import Store
from tests.support.runs import text

# Knorm's scores. It notes each context that it sees, and misbehaves on those of a length named in the environment.
SPY = """\
import os
import time

from kvexp.presses import Scorer


class Spy(Scorer):
    reads = "cache"

    def score(self, layer):
        n_tokens = layer.keys.shape[1]
        if layer.number == 0 and "SPY_LOG" in os.environ:
            with open(os.environ["SPY_LOG"], "a") as log:
                print(os.getpid(), n_tokens, file=log)
            time.sleep(float(os.environ.get("SPY_SECONDS", 0)))
            if os.environ.get("SPY_CRASH") == str(n_tokens):
                os._exit(1)
        return -layer.keys.float().norm(dim=-1)
"""
PREFIX_TOKENS = 2


def length_of(row):
    """A row is known by the length of its context."""
    return 40 + row


class Job:
    def __init__(self, folder, model):
        self.folder, self.output, self.presets = folder, folder / "out", folder / "presets"
        self.data, self.log = folder / "rows.jsonl", folder / "spy.log"
        (self.presets / "press").mkdir(parents=True)
        self.module = f"spy_{abs(hash(folder))}"  # modules stay imported from one test to the next
        self.add_press("spy", f"scorer: {self.module}.Spy", **{self.module: SPY})
        self.write_rows(6)
        self.log.touch()
        self.settings = {
            "model.name": model,
            "model.check": "false",
            "dataset": "file",
            "dataset.path": self.data,
            "press": "spy,random",
            "ratio": "0.25,0.5",
            "max_new_tokens": 8,
            "save_masks": "true",
            "output_dir": self.output,
        }

    def add_press(self, name, preset, **modules):
        (self.presets / "press" / f"{name}.yaml").write_text(preset)
        for module, code in modules.items():
            (self.presets / f"{module}.py").write_text(code)

    def write_rows(self, n_rows=None):
        """New rows, or `self.rows` after an edit."""
        if n_rows:
            letters = list("aeiostn")  # answers that a random model sometimes gives, so that scores differ
            self.rows = [
                {"context": text(length_of(i), i), "question": "Who?", "answer": letters} for i in range(n_rows)
            ]
        self.data.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def arguments(self, *changes):
        changed = {change.partition("=")[0] for change in changes}
        return [*(f"{key}={value}" for key, value in self.settings.items() if key not in changed), *changes]

    def run(self, *changes):
        return kvexp.run(*self.arguments(*changes), config_dir=self.presets)

    def command(self, *changes):
        return ["-m", f"--config-dir={self.presets}", *self.arguments(*changes)]

    def start(self, *changes, python=(), **environment):
        return subprocess.Popen(
            [sys.executable, *python, "-m", "kvexp", *self.command(*changes)],
            cwd=self.folder,
            env=os.environ | {"SPY_LOG": str(self.log), "OMP_NUM_THREADS": "1"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )

    def seen(self):
        """(process id, row) for each time that the spy scored a context."""
        lines = [line.split() for line in self.log.read_text().split("\n")[:-1]]
        return [(int(pid), int(n_tokens) - PREFIX_TOKENS - length_of(0)) for pid, n_tokens in lines]

    def answers(self, output=None):
        """Of the last grid, by press, ratio and row."""
        with Store.existing(output or self.output) as store:
            return {
                (run.cell.press, run.cell.config["ratio"], row.index): (result.prediction, result.score, result.keep)
                for run in store.grid().runs
                for row, result in store.results(run.cell.key, run.rows, masks=True)
            }

    def store(self):
        return Store.existing(self.output)

    def n_stored(self):
        return len(query(self.output / "results.db", "SELECT 1 FROM scores"))

    def statuses(self):
        return [status for (status,) in query(self.output / "mlflow.db", "SELECT status FROM runs")]


def query(database, sql):
    """No lines while the database or the table is yet to be made."""
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"file:{database}?mode=rw", uri=True)) as db:
        return db.execute(sql).fetchall()
    return []


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(process, seconds=180):
    try:
        return process.communicate(timeout=seconds)[0]
    finally:
        process.kill()


def survivors(processes, seconds=10):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process for process in processes if is_alive(process)]
