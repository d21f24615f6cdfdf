"""The parts of running on several workers that need no Ray."""

import importlib
import sys

import pytest

from kvexp.errors import KvexpError
from kvexp.runner.ledger import MOST_DEATHS_WITHOUT_RESULT, Ledger
from kvexp.runner.remote import install
from kvexp.runner.tasks import Outcome, Task
from kvexp.sources import Code
from tests.support.runs import make_row


def make_jobs(n_jobs):
    return [[Task(cell, row) for cell in "ab"] for row in (make_row(f"text {i}", index=i) for i in range(n_jobs))]


def done(tasks):
    return [Outcome(task.cell_key, task.row.key, None) for task in tasks]


def test_only_unfinished_tasks_are_redone_and_each_context_alone():
    first, second, third, fourth = jobs = make_jobs(4)
    ledger = Ledger(iter(jobs))
    assert [ledger.lend("x"), ledger.lend("x"), ledger.lend("y")] == [first, second, third]
    ledger.settle("x", done(first[:1]))
    assert ledger.bury("x", "killed") == []

    assert ledger.lend("y") is None  # until it has finished its own
    assert [ledger.lend("x"), ledger.lend("x")] == [first[1:], None]
    ledger.settle("y", done(third))
    assert [ledger.lend("y"), ledger.lend("y")] == [second, None]
    ledger.settle("y", done(second))
    assert ledger.lend("y") == fourth
    ledger.settle("y", done(fourth))
    assert not ledger.is_done
    ledger.settle("x", done(first[1:]))
    assert ledger.is_done


def test_a_dead_workers_samples_go_on_from_their_last_report():
    row = make_row("text")
    ledger = Ledger(iter([[Task("a", row, sample=sample) for sample in range(3)]]))
    ledger.lend("x")
    ledger.settle("x", [Outcome("a", row.key, None, sample=sample, partial=(7,)) for sample in (0, 1)])
    ledger.settle("x", [Outcome("a", row.key, None, "failed"), Outcome("a", row.key, None, sample=1, partial=(7, 8))])
    ledger.bury("x", "killed")
    assert [(task.sample, task.partial) for task in ledger.lend("y")] == [(1, (7, 8)), (2, ())]


def test_workers_that_always_die_end_the_command():
    ledger, failures = Ledger(iter(make_jobs(100))), []
    with pytest.raises(KvexpError, match="keep dying without a result; the last one: a fault"):
        for _ in range(MOST_DEATHS_WITHOUT_RESULT):
            ledger.lend("x")
            failures += ledger.bury("x", "a fault")
    assert [outcome.error[:5] for outcome in failures] == ["row 0", "row 0", "row 1", "row 1"]


@pytest.mark.parametrize("on_disk", [None, "VALUE = 'edited since'", "VALUE = 'hashed'"])
def test_a_worker_imports_the_code_that_the_driver_hashed(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    root = tmp_path / "presets"
    if on_disk:
        root.mkdir()
        (root / "shipped.py").write_text(on_disk)
    install([Code(root, {"shipped.py": b"VALUE = 'hashed'"})])
    importlib.import_module("shipped")
    module = sys.modules.pop("shipped")
    assert module.VALUE == "hashed"
    assert (module.__file__ == str(root / "shipped.py")) == (on_disk == "VALUE = 'hashed'")
