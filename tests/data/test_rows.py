import errno
import pickle
import tracemalloc
from dataclasses import fields, replace

import pytest

from kvexp.data.rows import Row, spool
from kvexp.errors import KvexpError

ROW = Row(
    index=3,
    task="t",
    context="abc",
    question="q",
    answer_prefix="p",
    answers=("x", "y"),
    max_new_tokens=5,
    metric="contains",
)
TURN = replace(ROW, history=(("q0", "a0"),), turn=1)
CHANGED = {"answers": ("xy",), "max_new_tokens": None, "buckets": ("b",), "classes": ("c",), "history": (), "turn": 2}


def deciding(row, key):
    """The fields on which a key depends."""
    others = {field.name: replace(row, **{field.name: CHANGED.get(field.name, "other")}) for field in fields(Row)}
    return {name for name, other in others.items() if getattr(other, key) != getattr(row, key)}


def test_the_key_covers_every_field_but_the_index():
    assert deciding(TURN, "key") == {field.name for field in fields(Row)} - {"index"}
    assert replace(ROW, question="qp", answer_prefix="").key != ROW.key


def test_the_prompt_key_covers_what_decides_the_answer():
    prompt = {"system", "context", "history", "question", "answer_prefix"}
    assert deciding(TURN, "prompt_key") == prompt | {"max_new_tokens"}
    assert deciding(replace(TURN, metric="perplexity"), "prompt_key") == prompt | {"answers", "metric"}
    assert (TURN.previous.prompt_key, ROW.previous) == (replace(ROW, question="q0").prompt_key, None)


def test_a_cluster_is_the_context_or_else_the_conversation():
    assert deciding(TURN, "cluster_key") == {"context"}
    bare = replace(TURN, context=" ")
    assert bare.cluster_key == bare.previous.cluster_key != replace(bare.previous, question="q1").cluster_key


def test_the_context_key_is_the_sha256_of_the_context():
    assert ROW.context_key == "ba7816bf8f01cfea414140de5dae2223"  # the "abc" vector of FIPS 180


def test_a_row_survives_pickling():
    copy = pickle.loads(pickle.dumps(ROW))
    assert (copy, copy.key) == (ROW, ROW.key)


def test_spooled_rows_behave_as_a_list():
    rows = [replace(ROW, index=index) for index in range(5)]
    spooled = spool(rows)
    assert (list(spooled), spooled[-1], spooled[2], list(spooled[1::2])) == (rows, rows[-1], rows[2], rows[1::2])
    assert list(spool(rows)[3:]) == rows[3:]  # the slice outlives its parent
    with pytest.raises(IndexError):
        spooled[5]


def test_a_full_disk_names_the_remedy(monkeypatch):
    def full(row, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pickle, "dump", full)
    with pytest.raises(KvexpError, match="set TMPDIR"):
        spool([ROW])


def test_memory_does_not_grow_with_the_number_of_rows(load, tmp_path):
    line = '{"context": "%s", "question": "q", "answer": "a"}\n' % ("word " * 20_000)
    (tmp_path / "rows.jsonl").write_text(line * 200)  # 20 MB
    tracemalloc.start()
    try:
        keys = [row.key for row in load("file", path=tmp_path / "rows.jsonl")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(keys) == 200
    assert peak < 3_000_000
