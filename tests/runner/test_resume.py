"""Repeating a command computes only what the store lacks."""

import sys

import kvexp
from tests.support.models import save_model


def test_only_what_is_new_is_computed(job, computed, loads):
    first = job.run("dataset.limit=3")
    old = computed()
    assert len(old) == 4 * 3 and len(loads) == 1

    again = job.run("dataset.limit=3", "press=random,spy", "batch_size=2")
    assert not computed() and len(loads) == 1
    assert sorted(again["run"]) == sorted(first["run"]) and job.statuses() == ["FINISHED"] * 4

    job.run("dataset.limit=3", "ratio=0.25,0.5,0.75")
    assert [ratio for _, ratio, _ in computed()] == [0.75] * 6 and job.statuses() == ["FINISHED"] * 6

    job.run("dataset.limit=5")
    new = computed()
    assert len(new) == 4 * 2 and not set(new) & set(old)

    answers = job.answers()
    job.run("dataset.limit=5", "recompute=true", "batch_size=1")
    assert sorted(computed()) == sorted(old + new)
    assert job.answers() == answers and job.statuses() == ["FINISHED"] * 10


def test_an_edited_row_alone_is_computed_again(job, computed, no_mlflow):
    job.run("press=random", "ratio=0.5")
    answers, _ = job.answers(), computed()
    job.rows[0]["question"] = "Why?"
    job.rows[1]["answer_prefix"] = "tar"
    job.rows[2]["context"] += "!"
    job.rows.reverse()
    job.write_rows()
    job.run("press=random", "ratio=0.5")
    assert len(computed()) == 3
    job.run("press=random", "ratio=0.5", "recompute=true")  # in another order, a random press draws the same
    assert [job.answers()["random", 0.5, row] for row in (0, 1, 2)] == [answers["random", 0.5, r] for r in (5, 4, 3)]


def test_new_weights_in_the_same_folder_are_a_new_model(job, computed, no_mlflow, tmp_path):
    changes = f"model.name={save_model(tmp_path / 'model')}", "press=knorm", "ratio=0.5"
    job.run(*changes)
    answers = job.answers()
    save_model(tmp_path / "model", seed=1)
    job.run(*changes)
    assert len(computed()) == 12 and job.answers() != answers


OWN = """\
from kvexp.presses import Scorer
from own_helpers.signs import SIGN

class Own(Scorer):
    def score(self, layer):
        return SIGN * layer.keys.norm(dim=-1)
"""


def test_editing_a_users_press_or_what_it_imports_serves_no_old_result(job, computed, no_mlflow, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (job.presets / "own_helpers").mkdir()

    def masks_with(**modules):
        job.add_press("own", "scorer: own_press.Own", **modules)
        for name in ("own_press", "own_helpers", "own_helpers.signs"):
            sys.modules.pop(name, None)  # as in a new process
        job.run("press=own", "ratio=0.5")
        return [keep for _, _, keep in job.answers().values()], len(computed())

    first, n_computed = masks_with(own_press=OWN, **{"own_helpers/signs": "SIGN = 1"})
    assert n_computed == 6
    assert masks_with(unrelated="x = 1") == (first, 0)
    second, n_computed = masks_with(**{"own_helpers/signs": "SIGN = -1"})
    assert n_computed == 6 and second != first
    assert masks_with(own_press=OWN.replace("return SIGN", "return -SIGN")) == (first, 6)

    with job.store() as store:
        sources = [store.source(run) for run in store.runs()]
    assert [files["own_helpers/signs.py"] for files in sources] == [b"SIGN = 1", b"SIGN = -1", b"SIGN = -1"]
    assert b"return -SIGN" in sources[2]["own_press.py"] and "unrelated.py" not in sources[2]
    assert kvexp.load_runs(job.output)["name"].nunique() == 3
