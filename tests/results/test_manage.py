"""`delete` and `merge` lose nothing that was not named."""

import random
from dataclasses import replace

import pytest

from kvexp.cli.commands import run_command
from kvexp.errors import KvexpError
from kvexp.results.publish import publish
from kvexp.results.store.delete import delete
from kvexp.results.store.merge import merge
from kvexp.results.store.predictions import predictions
from kvexp.results.store.store import Store
from tests.results.stand_ins import VERSIONS, fill, logged_runs, make_cell, make_result, make_rows

ROWS = make_rows()
TABLES = "answers", "scores", "partials", "retired", "failures", "sources", "row_sets", "grids", "runs"


@pytest.fixture(autouse=True)
def plain_report(monkeypatch):
    monkeypatch.setattr("kvexp.results.report.page.write_report", lambda *arguments: arguments[-1].write_text("report"))


def contents(store):
    return {run.id: (repr(list(predictions(store, run))), store.source(run)) for run in store.runs()}


def fill_at_random(store, rng):
    """Grids that share cells, rows, answers and source files."""
    cells = [replace(make_cell(press), source=f"files of {press[0]}") for press in ("a1", "a2", "b")]
    sources = {cell.source: {"mine.py": cell.source.encode()} for cell in cells}
    for _ in range(4):
        rows = sorted(rng.sample(ROWS, 3), key=ROWS.index)
        if rng.random() < 0.5:
            rows = [replace(row, metric_code="other") for row in rows]
        chosen = rng.sample(cells, 2)
        store.add_grid("", [(cell, rows) for cell in chosen], VERSIONS, {c.source: sources[c.source] for c in chosen})
        fill(store, chosen, rows)


@pytest.mark.parametrize("seed", range(5))
def test_deleting_any_run_leaves_the_others_and_the_last_leaves_nothing(tmp_path, seed):
    rng = random.Random(seed)
    with Store(tmp_path) as store:
        fill_at_random(store, rng)
        store.put_partials([(store.runs()[0].cell.key, "unfinished", [1])])
        store.fail(store.runs()[0].cell.key, make_rows(["failed"])[0], "a fault")
        expected = contents(store)
        for run in rng.sample(store.runs(), len(expected)):
            delete(store, [run])
            del expected[run.id]
            assert contents(store) == expected
        assert not any(store.database.query(f"SELECT 1 FROM {table}") for table in TABLES)


@pytest.mark.parametrize("seed", range(5))
def test_a_merge_is_the_union_and_can_be_repeated(tmp_path, seed):
    rng = random.Random(seed)
    with Store(tmp_path / "source") as source, Store(tmp_path / "target") as target:
        for store in source, target:
            fill_at_random(store, rng)
        theirs, ours = contents(source), contents(target)
        merged = merge(source, target)
        assert (merged.new_runs, merged.conflicts) == (len(theirs.keys() - ours.keys()), 0)
        assert contents(target) == ours | theirs and contents(source) == theirs
        again = merge(source, target)
        assert (again.new_runs, again.new_answers) == (0, 0) and contents(target) == ours | theirs


def test_the_commands_keep_mlflow_in_step(store, tmp_path, capsys):
    def command(*words):
        run_command([*map(str, words), "--output-dir", str(store.output_dir)])
        return capsys.readouterr().out

    def active():
        runs = logged_runs(store.output_dir)[1]
        return sorted(run.data.tags["kvexp.run"] for run in runs if run.info.lifecycle_stage == "active")

    shared, unfinished = make_cell("shared"), make_cell("unfinished")
    publish(store, fill(store, [shared], ROWS, lambda *_: make_result(0, prediction="ours")))
    with Store(tmp_path / "other") as other:
        fill(other, [shared, make_cell()], ROWS, lambda *_: make_result(100, prediction="theirs"))
        other.add_grid("", [(unfinished, ROWS)], VERSIONS)
        other.put_partials([(unfinished.key, ROWS[0].answer_key, [7, 8])])
        other.fail(unfinished.key, ROWS[1], "a fault")
    with pytest.raises(KvexpError, match=r"no results in .*typo"):
        command("merge", tmp_path / "other", tmp_path / "typo")
    with pytest.raises(KvexpError, match="is the folder to merge into"):
        command("merge", store.output_dir)
    assert "6 answers are in both and differ" in command("merge", tmp_path / "other")
    runs = {run.cell.press: run for run in store.runs()}
    assert (store.scores(runs["shared"]), store.scores(runs["kvzip"])) == ([0] * 6, [100] * 6)
    assert store.progress(runs["unfinished"]).failures == ["a fault"]
    assert store.partials(unfinished.key) == {ROWS[0].answer_key: (7, 8)}
    assert active() == sorted(run.id for run in runs.values())

    doomed = runs.pop("kvzip").id
    for words, message in [((doomed, "0000"), "There is no run '0000'"), ((doomed, ""), "too short")]:
        with pytest.raises(KvexpError, match=message):
            command("delete", *words)
    assert f"Deleted {doomed}, and 6 answers" in command("delete", doomed[:4], doomed)
    assert active() == sorted(run.id for run in store.runs()) == sorted(run.id for run in runs.values())


def test_a_stored_file_is_never_written_outside_its_folder(store, tmp_path):
    cell = replace(make_cell(), source="files")
    store.add_grid("", [(cell, ROWS)], VERSIONS, {"files": {"../escaped.py": b""}})
    with pytest.raises(KvexpError, match="would lie outside"):
        store.write_source(store.runs()[0], tmp_path / "source")
    assert not (tmp_path / "escaped.py").exists()
