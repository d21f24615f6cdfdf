from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvexp.data.sampling import select
from kvexp.data.settings import DatasetSettings
from kvexp.errors import KvexpError

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)
task_lists = st.lists(st.sampled_from("abc"), min_size=1, max_size=60)
fractions = st.floats(0.001, 1)


def pick(column, seed=0, **options):
    return select(column, DatasetSettings(name="file", **options), seed=seed, source="rows.csv")


@quick
@given(task_lists, st.integers(1, 20), st.integers(0, 20), st.integers(0, 99))
def test_limit_is_per_task_ordered_and_nested(tasks, limit, more, seed):
    small = pick(tasks, seed, limit=limit)
    assert Counter(tasks[place] for place in small) == {task: min(n, limit) for task, n in Counter(tasks).items()}
    assert small == sorted(set(small))
    assert set(small) <= set(pick(tasks, seed, limit=limit + more))


@quick
@given(task_lists, fractions, fractions)
def test_fractions_are_nested_and_drop_no_task(tasks, first, second):
    small, large = (pick(tasks, fraction=fraction) for fraction in sorted([first, second]))
    assert set(small) <= set(large)
    assert {tasks[place] for place in small} == set(tasks)


@quick
@given(task_lists)
def test_one_tasks_sample_ignores_the_others(tasks):
    assert pick(tasks, limit=3, tasks=tasks[0]) == [place for place in pick(tasks, limit=3) if tasks[place] == tasks[0]]


def test_a_fraction_is_taken_of_each_task_and_capped_by_the_limit():
    tasks = ["a"] * 30 + ["b"] * 100
    assert Counter(tasks[place] for place in pick(tasks, fraction=0.1)) == {"a": 3, "b": 10}
    assert Counter(tasks[place] for place in pick(tasks, fraction=0.1, limit=5)) == {"a": 3, "b": 5}


def test_over_many_seeds_every_row_is_about_equally_likely():
    counts = Counter(place for seed in range(1000) for place in pick(["a"] * 10, seed, limit=2))
    assert all(150 < counts[place] < 250 for place in range(10))  # 200 expected, within 4 standard deviations


def test_an_unknown_task_is_named_with_the_known_ones():
    with pytest.raises(KvexpError, match=r"rows\.csv has no task 'c'\. Its tasks are a, b"):
        pick(["a", "b"], tasks="c")
