import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from kvexp import load_predictions, load_runs
from kvexp.errors import KvexpError
from kvexp.results.store.answers import Score
from kvexp.results.store.records import TokenView
from kvexp.results.store.store import Store
from tests.results.stand_ins import VERSIONS, fill, make_cell, make_result, make_rows

ROOT = Path(__file__).parents[2]


def finished(store, cell_key, rows):
    return [row for row, _ in store.results(cell_key, rows)]


def test_a_result_comes_back_as_it_went_in(tmp_path):
    view = TokenView(texts=("数", " b\x00"), heads=np.array([6, 0]), demoted=(1,))
    result = make_result(
        np.float32(12.5),
        kept=[[0, 1_000_000], [70_000, 3]],
        prediction='a "b"\n\x00हिन्दी',
        keep="oA==",
        kl=0.125,
        top1=0.5,
        floors={"empty_layer": np.int64(2)},
        view=view,
        vote="b",
        reasoning="hm",
        nll=0.75,
        cut_off=False,
        peak_cache_bytes=2**40,
        full_cache_bytes=2**41,
    )
    rows = make_rows()
    with Store(tmp_path) as store:
        store.put([("cell", rows[1], result)])
    with Store(tmp_path) as store:
        [(row, found)] = store.results("cell", rows, masks=True)
        assert finished(store, "cell", rows) == [row] == [rows[1]]
        assert not finished(store, "another cell", rows)
    expected, actual = asdict(result), asdict(found)
    usage = actual.pop("usage")
    for name, value in expected.pop("usage").items():
        np.testing.assert_allclose(usage[name], value, rtol=1e-6)
    np.testing.assert_equal(actual, expected)


def test_results_stream_in_the_order_asked_for(tmp_path):
    rows = make_rows(per_task=250)
    with Store(tmp_path) as store:
        store.put(("cell", row, make_result(row.index % 101)) for row in rows)
        asked = [*rows[::-1], rows[3]]
        assert [result.score for _, result in store.results("cell", asked)] == [row.index % 101 for row in asked]


def test_a_grid_is_its_runs(tmp_path):
    cells, rows = [make_cell("no_press"), make_cell()], make_rows()
    with Store(tmp_path) as store:
        first = store.add_grid("one", [(cell, rows) for cell in cells], VERSIONS)
        wider = store.add_grid("two", [(cells[1], rows), (cells[1], rows[:2])], VERSIONS)
        assert store.add_grid("again", [(cell, list(rows)) for cell in cells[::-1]], VERSIONS) == first != wider
        latest = store.grid()
        assert (latest.id, latest.command) == (first, "again")
        assert [(run.cell, run.rows) for run in latest.runs] == [(cells[1], rows), (cells[0], rows)]
        assert len(store.latest_grids()) == 3


def test_a_failure_stands_until_the_row_has_a_result(tmp_path):
    cell, rows = make_cell(), make_rows(["needle"], 2)
    with Store(tmp_path) as store:
        [run] = store.grid(store.add_grid("", [(cell, rows)], VERSIONS)).runs
        store.put([(cell.key, rows[0], make_result())])
        assert store.progress(run).status == "incomplete"
        store.fail(cell.key, rows[1], "out of memory")
        assert store.progress(run).status == "failed"
        assert store.progress(run).message == "1 of 2 rows have no result: out of memory"
        store.put([(cell.key, rows[1], make_result())])
        assert (store.progress(run).status, store.progress(run).failures) == ("complete", [])


def test_a_score_never_stands_beside_another_prediction(tmp_path):
    cell, [row] = make_cell(), make_rows(["needle"], 1)
    other_metric = replace(row, key="other", metric="f1")
    with Store(tmp_path) as store:
        run, other = store.grid(store.add_grid("", [(cell, [row]), (cell, [other_metric])], VERSIONS)).runs
        store.put([(cell.key, row, make_result(100, prediction="old"))])
        assert store.stored(cell.key, [row, other_metric]) == ([True, True], [True, False])
        store.put_scores([Score(cell.key, other_metric, "old", 40, None)])
        assert (store.scores(run), store.scores(other), store.column(other, "prediction")) == ([100], [40], ["old"])
        store.put([(cell.key, row, make_result(0, prediction="new", nll=1.5))])
        assert (store.scores(run), store.scores(other), store.column(other, "prediction")) == ([0], [None], [None])
        assert store.progress(other).status == "incomplete" and not finished(store, cell.key, other.rows)
        assert store.column(run, "nll") == [1.5]


def test_identical_rows_share_a_result_and_both_count(tmp_path):
    cell, (right, wrong) = make_cell(), make_rows(["needle"], 2)
    with Store(tmp_path) as store:
        fill(store, [cell], [right, wrong, replace(right, index=2)], lambda _, row: make_result(90 * (row != wrong)))
    [line] = load_runs(tmp_path).to_dict("records")
    assert (line["rows"], line["score/mean"], line["seconds/decode"]) == (3, 60, 1.0)
    assert list(load_predictions(line["run"], tmp_path)["row"]) == [0, 1, 2]


def test_processes_open_a_new_store_at_once_and_lose_nothing(tmp_path):
    script = """
import sys
from kvexp.results.store.store import Store
from tests.results.stand_ins import make_result, make_rows
print(flush=True)
sys.stdin.read()
with Store(sys.argv[1]) as store:
    for row in make_rows([sys.argv[2]], 20):
        store.put([("cell", row, make_result())])
"""
    command = [sys.executable, "-c", script, str(tmp_path / "new")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([*command, str(i)], cwd=ROOT, **pipes) for i in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0] * 4
    with Store(tmp_path / "new") as store:
        assert len(finished(store, "cell", make_rows("0123", 20))) == 80


def test_a_full_disk_refuses_the_whole_batch_and_keeps_the_rest(tmp_path):
    early, *later = rows = make_rows(per_task=250)
    with Store(tmp_path) as store:
        store.put([("cell", early, make_result())])
        store.database.query("PRAGMA max_page_count = 1")  # SQLite then fails just as it does on ENOSPC
        with pytest.raises(KvexpError, match="disk is full"):
            store.put(("cell", row, make_result()) for row in later)
    with Store(tmp_path) as store:
        assert finished(store, "cell", rows) == [early]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KvexpError, match=r"Cannot write to .*file/outputs: Not a directory"):
        Store(tmp_path / "file" / "outputs")


@pytest.mark.parametrize("damage", [lambda data: b"not a database" * 99, lambda data: data[: len(data) // 2]])
def test_a_damaged_store(tmp_path, damage):
    with Store(tmp_path) as store:
        fill(store, [make_cell()], make_rows(per_task=50))
    path = tmp_path / "results.db"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(KvexpError, match=r"results\.db: it is damaged"):
        load_runs(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [("PRAGMA user_version = 3", "has format 3.*Upgrade kvexp"), ("PRAGMA application_id = 0", "not a kvexp store")],
)
def test_a_newer_or_foreign_store_is_refused_untouched(tmp_path, change, message):
    Store(tmp_path).close()
    path = tmp_path / "results.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(change)
    before = path.read_bytes()
    with pytest.raises(KvexpError, match=message):
        Store(tmp_path)
    assert path.read_bytes() == before


def test_importing_loads_nothing_heavy():
    script = "import sys, kvexp.results.console, kvexp.cli.commands; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    heavy = {"torch", "transformers", "hydra", "mlflow", "matplotlib", "pandas", "scipy"}
    assert not heavy & set(loaded.stdout.split())
