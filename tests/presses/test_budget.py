"""The integer budgets, against the contract's formulas written out."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvexp
from kvexp.presses.allocators import LUKV, Cascade, Pyramid
from kvexp.presses.budget import Budget, n_kept, recent_window
from kvexp.presses.scorers import Knorm


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 10**6), st.floats(0, 1, exclude_max=True))
def test_a_floor_acts_only_where_the_budget_would_be_0(n, ratio):
    budget, plain = Budget(ratio), int(n * (1 - ratio))
    assert budget.kept(n) == n_kept(n, ratio) == (plain or 1)
    assert budget.floors.total() == (plain == 0)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_a_budget_in_pairs_is_exact(pairs, n):
    budget = Budget.of_pairs(pairs, n)
    assert budget.kept(n) == min(pairs, n)
    assert budget.kept_after_eviction(90 * n) == 90 * min(pairs, n)


@pytest.mark.parametrize(("n", "ratio", "kept"), [(10, 0.8, 1), (20, 0.9, 1), (90, 0.3, 62), (7, 0, 7), (7, 1, 0)])
def test_floats_truncate_as_in_kvpress(n, ratio, kept):
    assert n_kept(n, ratio) == kept


def test_the_kvzip_family_truncates_the_evicted_count():
    assert Budget(0.7).kept_after_eviction(90) == 90 - 62
    assert Budget(1.0).kept_after_eviction(90) == 0
    assert {Budget(math.nextafter(1, 0)).kept_after_eviction(n) for n in range(1, 5000)} == {1}


def test_reserves_are_at_least_1_unless_switched_off():
    budget = Budget(0.9)
    assert [budget.part(amount, 0.2, "safeguard") for amount in (0.8, 3, 14)] == [1, 1, 2]
    assert [budget.part(3, 0, "safeguard"), budget.part(0, 0.2, "safeguard")] == [0, 0]
    assert budget.floors == {"safeguard": 2}


def test_a_window_is_never_0():
    assert [recent_window(n, 0.02) for n in (49, 50, 1000)] == [(1, True), (1, False), (20, False)]


def test_a_pyramid_and_its_flat_fallback():
    budget = Budget(0.5)
    assert Pyramid().counts(1000, 4, budget) == [936, 645, 355, 64] and not budget.floors
    budget = Budget(0.75)
    assert Pyramid().counts(4096, 2, budget) == [1024, 1024] and budget.floors == {"pyramid_flat": 1}
    assert Pyramid().counts(8, 2, Budget(0.99)) == [1, 1]


def test_stages_and_tables_keep_a_token():
    assert Cascade(then=(Knorm(),), compression_ratios=(0.9, 0.9)).counts(4, Budget(0.0)) == [1, 1]
    assert Cascade(then=(Knorm(),)).counts(100, Budget(0.75)) == [50, 25]
    assert LUKV.counts(np.tile(np.float32([0, 1, 1]), (99, 1)), 10, Budget(0.5)) == [10, 1, 1]


def test_no_other_module_multiplies_by_a_ratio():
    package = Path(kvexp.__file__).parent
    product = re.compile(r"\* \(1 - [\w.]*ratio\)|\* [\w.]*ratio\b|ratio\)? \*")
    files = [path for folder in ("presses", "engine", "runner") for path in (package / folder).rglob("*.py")]
    assert [path.name for path in files if product.search(path.read_text())] == ["budget.py"]
