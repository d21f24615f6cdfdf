"""A store that 0.1.0 wrote opens whole: as it is, and after the first write has upgraded it."""

import gzip
import json
import multiprocessing
import os
import signal
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import kvexp
from kvexp.cli.commands import run_command
from kvexp.errors import KvexpError
from kvexp.results.store import formats
from kvexp.results.store.merge import merge
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, logged_runs, make_cell, make_rows

DATA = Path(__file__).parent / "data" / "format_1"
EXPECTED = json.loads((DATA / "expected.json").read_text())  # as 0.1.0 itself read them


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "results.db").write_bytes(gzip.decompress((DATA / "results.db.gz").read_bytes()))
    return tmp_path / "old"


def ask(folder, sql):
    with closing(sqlite3.connect(folder / "results.db")) as connection, connection:
        return connection.execute(sql).fetchall()


def add_a_run(folder, press="new"):
    with Store(folder) as store:
        fill(store, [make_cell(press)], make_rows())


def assert_whole(folder):
    runs = json.loads(kvexp.load_runs(folder).to_json(orient="records"))
    for expected, found in zip(EXPECTED, runs[: len(EXPECTED)], strict=True):
        assert all(found[name] == pytest.approx(value) for name, value in expected.items() if name != "rows")
        lines = kvexp.load_predictions(expected["run"], folder)[list(expected["rows"][0])]
        assert json.loads(lines.to_json(orient="records")) == expected["rows"]


def test_looking_leaves_format_1_and_writing_upgrades_it(old, tmp_path):
    assert_whole(old)
    assert ask(old, "PRAGMA user_version") == [(1,)]
    add_a_run(old)
    ask(old, "DELETE FROM derived")
    assert_whole(old)
    add_a_run(tmp_path / "new")
    layout = "SELECT m.name, c.* FROM sqlite_master AS m LEFT JOIN pragma_table_info(m.name) AS c ORDER BY 1, 2"
    assert ask(old, "PRAGMA user_version") == [(2,)] and ask(old, layout) == ask(tmp_path / "new", layout)
    made_with = kvexp.load_predictions(EXPECTED[0]["run"], old)["made_with"][0]
    assert (made_with["kvexp"], made_with["device"]) == ("0.1.0", "cpu")


def test_it_merges_into_a_new_store(old, tmp_path):
    before = (old / "results.db").read_bytes()
    with Store(old) as source, Store(tmp_path / "new") as target:
        merge(source, target)
    assert_whole(tmp_path / "new")
    assert (old / "results.db").read_bytes() == before


def test_every_command_reads_it(old, empty_mlflow_database, capsys):
    (old / "mlflow.db").write_bytes(empty_mlflow_database.read_bytes())
    demoted, plain = (line for line in EXPECTED[::-1] if line["press"] == "knorm" and line["score/mean"] is not None)
    for words in (
        ["runs"],
        ["report", plain["grid"]],
        ["compare", demoted["run"], plain["run"]],
        ["export", plain["run"]],
    ):
        run_command([*words, f"output_dir={old}"])
    shown = capsys.readouterr().out
    assert all(line["run"] in shown for line in EXPECTED) and "a fault" in shown
    exported = pd.read_csv(next(old.glob("exports/*/predictions.csv")))
    assert list(exported["score"]) == [row["score"] for row in plain["rows"]]
    logged = {run.data.tags["kvexp.run"]: run.data.metrics["score/mean"] for run in logged_runs(old)[1]}
    assert logged[plain["run"]] == pytest.approx(plain["score/mean"])


def test_a_read_only_one_is_read_and_left_alone(old, tmp_path, monkeypatch):
    before, connect = (old / "results.db").read_bytes(), sqlite3.connect
    # Permissions would not hold back a test that runs as root.
    monkeypatch.setattr(sqlite3, "connect", lambda path, **rest: connect(f"file:{path}?mode=ro", uri=True, **rest))
    assert_whole(old)
    run_command(["report", f"output_dir={old}", "--to", str(tmp_path / "mine")])
    assert EXPECTED[-1]["run"] in (tmp_path / "mine" / "report.html").read_text() and len(list(old.iterdir())) == 1
    with pytest.raises(KvexpError, match="it cannot be written"):
        add_a_run(old)
    assert (old / "results.db").read_bytes() == before


def test_a_full_disk_leaves_it_whole(old):
    with Store(old) as store:
        store.database.query("PRAGMA max_page_count = 1")
        with pytest.raises(KvexpError, match="disk is full"):
            fill(store, [make_cell()], make_rows())
        assert store.progress(store.run(EXPECTED[0]["run"])).complete
    assert_whole(old)


def die_while_upgrading(folder):
    def upgrade_and_die(connection, upgrade=formats.upgrade):
        connection.execute("PRAGMA cache_size = 1")  # so that changed pages reach the file
        upgrade(connection)
        os.kill(os.getpid(), signal.SIGKILL)

    formats.upgrade = upgrade_and_die
    add_a_run(folder)


def run_at_once(*functions):
    processes = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_a_kill_during_the_upgrade_loses_nothing(old):
    before = (old / "results.db").read_bytes()
    assert run_at_once(partial(die_while_upgrading, old)) == [-signal.SIGKILL]
    assert (old / "results.db").read_bytes() != before
    assert_whole(old)
    add_a_run(old)
    assert_whole(old)


def test_processes_upgrade_it_at_once(old):
    assert run_at_once(*(partial(add_a_run, old, f"press{i}") for i in range(4))) == [0] * 4
    assert len(kvexp.load_runs(old)) == len(EXPECTED) + 4
    assert_whole(old)


def test_those_who_have_it_open_follow_an_upgrade(old):
    with Store(old) as reader, Store(old) as writer:
        run = reader.run(EXPECTED[0]["run"])
        before = reader.progress(run)
        add_a_run(old)
        assert reader.progress(run) == before
        fill(writer, [make_cell("later")], make_rows())
        assert [reader.progress(run).complete for run in reader.runs()[-2:]] == [True, True]
