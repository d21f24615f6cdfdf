import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvexp.data.catalog import SHORT_TASKS, SYNTHETIC_TASKS
from kvexp.data.load import load_rows
from kvexp.data.metrics import score
from kvexp.data.synthetic.words import ADJECTIVES, NOUNS
from kvexp.errors import KvexpError


def count(text):
    """A stand-in tokenizer: up to five letters, or any other character but a space."""
    return len(re.findall(r"[A-Za-z]{1,5}|[^ ]", text))


def total(row):
    return count(row.context + row.question + row.answer_prefix) + 40 + row.max_new_tokens


def most_common(words, number):
    ranked = [*Counter(words).most_common(number + 1), ("", 0)]
    assert ranked[number - 1][1] > ranked[number][1], "a tie makes the answer ambiguous"
    return [word for word, _ in ranked[:number]]


def solve(row):
    """Answer from the text alone, as a careful reader would."""
    body = row.context.split("\n\n", 1)[1]
    if row.task == "cwe":
        return most_common(re.findall(r"\d+\. (\w+)", body), 10)
    if row.task == "fwe":
        return most_common(re.findall("[a-z]+", body), 3)
    if row.task == "vt":
        values = {}
        for name, source in re.findall(r"Variable (\w+) = (\w+)", body):
            values[name] = values.get(source, source)
        return [name for name, value in values.items() if re.search(rf"\b{value}\b", row.question)]
    return [code for key, code in re.findall(r"access code for (.+) is (\S+)\.", body) if key in row.question]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(320, 6000))
def test_rows_fill_their_length_and_have_exactly_the_stated_answers(load, seed, length):
    rows = load("synthetic", seed=seed, length=length, limit=1, count_tokens=count)
    assert tuple(row.task for row in rows) == SYNTHETIC_TASKS
    for row in rows:
        assert length - max(80, 0.01 * length) <= total(row) <= length
        assert sorted(solve(row)) == sorted(row.answers)
        assert score(row, ", ".join(row.answers)) == 100
        assert score(row, row.question + row.answer_prefix) == 0


def test_no_word_hides_inside_another():
    assert [(noun, word) for noun in NOUNS for word in {*NOUNS, *ADJECTIVES} - {noun} if noun in word] == []
    assert len({*NOUNS, *ADJECTIVES}) == len(NOUNS) + len(ADJECTIVES)


def test_a_row_does_not_depend_on_the_selection(load):
    def keys(**options):
        return {row.index: row.key for row in load("synthetic", count_tokens=count, **options)}

    everything = keys(limit=4)
    assert len(set(everything.values())) == 32
    assert keys(limit=2, tasks="fwe,vt") == {index: everything[index] for index in (5, 7, 13, 15)}
    assert keys(limit=4, fraction=0.25) == {index: everything[index] for index in range(8)}
    assert not set(keys(seed=1).values()) & set(everything.values())


@pytest.mark.parametrize("length", [1024, 32768])
def test_a_row_takes_few_tokenizer_calls(load, length):
    calls = []
    rows = load("synthetic", length=length, limit=1, count_tokens=lambda text: calls.append(1) or count(text))
    assert len(calls) <= 6 * len(rows)
    assert all(0.9 * length < total(row) <= length for row in rows)


@pytest.mark.parametrize("task", SYNTHETIC_TASKS)
def test_a_length_too_small_is_an_error_that_gives_the_minimum(load, task):
    with pytest.raises(KvexpError, match=f"dataset.length=20 is too small for the task {task}") as error:
        load("synthetic", tasks=task, length=20, count_tokens=count)
    minimum = int(re.search(r"about (\d+)", str(error.value))[1])
    (row,) = load("synthetic", tasks=task, length=minimum, limit=1, count_tokens=count)
    assert sorted(solve(row)) == sorted(row.answers)


def test_a_tokenizer_that_ignores_the_filler_cannot_hang_the_search(load):
    (row,) = load("synthetic", tasks="vt", limit=1, length=200, count_tokens=lambda text: 10)
    assert sorted(solve(row)) == sorted(row.answers)


def test_depths_move_one_needle_through_the_same_haystack(load):
    rows = load("synthetic", tasks="niah_multikey_1,cwe", limit=1, length=4000, depths=[0, 0.5, 1], count_tokens=count)
    assert [row.buckets for row in rows] == [("depth/0",), ("depth/0.5",), ("depth/1",), ()]
    assert len({row.index for row in rows}) == 4
    assert len({row.answers for row in rows[:3]}) == 1
    places = [row.context.index(row.answers[0]) / len(row.context) for row in rows[:3]]
    assert places == pytest.approx([0, 0.5, 1], abs=0.03)


@pytest.mark.parametrize("text", ["Zoë walks home. It rains!\r\n\r\nShe runs.", "北京是首都。上海是港口。", "x" * 5000])
def test_the_users_text_is_the_haystack(load, tmp_path, text):
    (tmp_path / "book.txt").write_bytes(text.encode("utf-8-sig"))
    rows = load("synthetic", tasks="niah_single_1", haystack=tmp_path / "book.txt", count_tokens=count)
    for row in rows:
        filler = re.sub(r"The access code.*", "", row.context.split("\n\n", 1)[1])
        assert "".join(filler.split()) in "".join(text.split()) * 200
        assert solve(row) == list(row.answers)
        assert 980 < total(row) <= 1024


def test_an_empty_haystack_is_an_error(load, tmp_path):
    (tmp_path / "book.txt").write_text(" \n")
    with pytest.raises(KvexpError, match="holds no text"):
        load("synthetic", haystack=tmp_path / "book.txt", count_tokens=count)


def test_short_contexts_hold_their_answers_and_have_their_stated_size(load):
    rows = load("short")
    assert Counter(row.task for row in rows) == dict.fromkeys(SHORT_TASKS, 2)
    for row in rows:
        assert (score(row, row.context), score(row, row.question + row.answer_prefix)) == (100, 0)
        # Nearly every word is one token.
        assert len(re.findall(r"\w+|\S", row.context)) == pytest.approx(int(row.task.split("_")[1]), rel=0.04)
    assert [row.task for row in load("short", tasks="tokens_5", limit=1)] == ["tokens_5"]


def test_a_conversation_asks_for_one_code_a_turn(load):
    rows = load("synthetic", tasks="niah_turns,vt", count_tokens=count)
    turns = [row for row in rows if row.task == "niah_turns"][:4]
    assert ([row.turn for row in turns], len({row.context for row in turns})) == ([0, 1, 2, 3], 1)
    assert len({(row.index, row.turn) for row in rows}) == len(rows) == 10
    assert [row.previous.prompt_key for row in turns[1:]] == [row.prompt_key for row in turns[:-1]]
    assert [solve(row) for row in turns] == [list(row.answers) for row in turns]
    assert [score(row, reply) for row, (_, reply) in zip(turns, turns[-1].history, strict=False)] == [100] * 3
    assert total(turns[-1]) + count("".join(map("".join, turns[-1].history))) <= 1024


def test_a_length_past_the_window_is_refused_before_anything_is_generated(dataset_settings):
    with pytest.raises(KvexpError, match=r"dataset\.length=1000000 is past the model's window of 8192"):
        load_rows(dataset_settings("synthetic", length=10**6), seed=0, count_tokens=None, window=8192)
