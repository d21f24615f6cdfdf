"""The budgets that reached zero in kvpress (its pull requests 264 and 277), through the real presses."""

import numpy as np
import pytest

from kvexp.presses.scorers import FastKVzip
from tests.support.checkpoints import N_RESTORE
from tests.support.runs import BARE, PRESETS, make_row, mask_of, spy_on_compressions, text


def row_of(n_tokens, seed=0):
    return make_row(text(n_tokens, seed), max_new_tokens=2)


@pytest.mark.parametrize("press", PRESETS)
def test_the_shortest_contexts_leave_finite_keys_and_values_in_every_layer(tiny, needs, press, monkeypatch):
    compressions = spy_on_compressions(monkeypatch)
    tiny.grid([f"{press} {needs[press]} {BARE} ratio={ratio}" for ratio in (0.5, 0.95)], [row_of(n) for n in (1, 2, 8)])
    assert len(compressions) == (6 if tiny.cell(f"{press} {needs[press]}").press.uses_ratio else 3)
    for compression in compressions:
        assert compression.keep.flatten(1).any(1).all()
        for pairs in compression.cache.layers:
            for kept in (pairs.keys[pairs.keep], pairs.values[pairs.keep]):
                assert kept.numel() and kept.isfinite().all()


def test_ratio_1_is_the_closed_book(tiny, needs):
    specs = [f"{press} {needs[press]} ratio=1" for press in PRESETS]
    specs = [spec for spec in specs if (cell := tiny.cell(spec)).press.uses_ratio and not cell.press.decoding]
    assert len(specs) > 45
    for spec, (first, second) in zip(specs, tiny.grid(specs, [row_of(30, 1), row_of(30, 2)]), strict=True):
        assert first.kept_per_head.sum() == 0 and first.achieved_ratio == 1 and not first.floors, spec
        assert first.first_token_logprobs == pytest.approx(second.first_token_logprobs, abs=1e-4), spec


@pytest.mark.parametrize("ratio", [0.95, 0.99])
def test_structured_kvcompose_keeps_every_layer_of_each_row_in_a_batch(tiny, ratio):
    for result in tiny.grid([f"kvcompose {BARE} ratio={ratio}"], [row_of(8, 1), row_of(8, 2)])[0]:
        assert result.kept_per_head.tolist() == [[1, 1]] * 3
        assert result.floors["layer_minimum"] == 2


@pytest.mark.parametrize("press", ["kvcompose", "kvcompose_unstructured"])
def test_kvcomposes_lower_bound_survives(tiny, press):
    result = tiny.one(f"{press} {BARE} ratio=0.99 press.keep_token_lower_bound=3", row_of(8))
    assert result.kept_per_head.tolist() == [[3, 3]] * 3


def test_unstructured_kvcompose_keeps_a_token_and_no_second_copy(tiny, monkeypatch):
    compressions = spy_on_compressions(monkeypatch)
    result = tiny.one(f"kvcompose_unstructured {BARE} ratio=0.98", row_of(8))
    assert result.kept_per_head.sum(1).tolist() == [1, 1, 1]
    assert result.floors == {"budget": 1, "empty_layer": 2}
    assert [pairs.keys.shape[1] for pairs in compressions[0].cache.layers] == [8] * 3


@pytest.mark.parametrize("allocator", ["CriticalKV", "CriticalAdaKV press.alpha_safeguard=0"])
def test_criticalkv_protects_one_token_unless_its_first_stage_is_off(tiny, allocator):
    """With one pair a head, the first stage alone decides: it keeps what the base press keeps."""
    common = f"keydiff {BARE} ratio=0.95"
    base = allocator.replace("CriticalKV", "TopK").replace("Critical", "")
    specs = [f"{common} press.allocator={tail}" for tail in (base, allocator, f"{allocator} press.first_stage_ratio=0")]
    grid = tiny.grid(specs, [row_of(24, seed) for seed in range(8)])
    assert all(("first_stage" in result.floors) == (result.kept_per_head == 1).any() for result in grid[1])
    assert not any("first_stage" in result.floors for result in grid[2])
    plain, first, none = (np.stack([mask_of(result) for result in results]) for results in grid)
    single = plain.sum(-1) == 1
    assert (first[single] == plain[single]).all()
    assert (none[single] != plain[single]).any()


def test_adakv_leaves_no_head_empty_unless_its_safeguard_is_off(tiny):
    common = f"keydiff {BARE} ratio=0.95 press.allocator=AdaKV"
    safe, unsafe = tiny.grid([common, f"{common} press.alpha_safeguard=0"], [row_of(24, seed) for seed in range(4)])
    assert all(result.kept_per_head.min() == 1 and result.floors["safeguard"] for result in safe)
    assert min(result.kept_per_head.min() for result in unsafe) == 0


def test_fastkvzip_ranks_a_short_context_by_its_scores(tiny, needs, monkeypatch):
    scores, score = [], FastKVzip.score
    monkeypatch.setattr(FastKVzip, "score", lambda *given: scores.append(score(*given)) or scores[-1])
    result = tiny.one(f"fastkvzip {needs['fastkvzip']} {BARE} ratio=0.5", row_of(40))
    keep, middle = mask_of(result), np.stack(scores)[..., 4:-1]
    assert result.floors == {"window": 1} and keep[..., :4].all() and keep[..., -1].all()
    assert middle[keep[..., 4:-1]].min() >= middle[~keep[..., 4:-1]].max() and middle.std() > 0


@pytest.mark.parametrize("press", ["restorekv", "restorekv_plus"])
@pytest.mark.parametrize(("n_tokens", "ratio"), [(16, 0.5), (128, 0.9375)])
def test_restorekv_keeps_context_in_every_layer(tiny, needs, press, n_tokens, ratio):
    result = tiny.one(f"{press} {needs[press]} {BARE} ratio={ratio}", row_of(n_tokens))
    assert mask_of(result).sum((1, 2)).tolist() == [1, 1, 1] and result.floors["empty_layer"] == 3
    assert (result.kept_per_head - mask_of(result).sum(2) == N_RESTORE).all()


def test_a_layer_that_would_be_empty_costs_the_others_nothing(tiny):
    result = tiny.one(f"knorm {BARE} press.allocator=Global ratio=0.97", row_of(10))
    assert result.kept_per_head.sum(1).min() == 1
    assert result.kept_per_head.sum() == 60 - int(60 * 0.97) + result.floors["empty_layer"] > 2


@pytest.mark.parametrize(
    ("spec", "n_tokens", "kept"),
    [
        ("snapkv ratio=0.5 press.window_size=8", 10, [5, 6, 7, 8, 9]),
        ("streaming_llm ratio=0.5", 5, [0, 1]),
        ("streaming_llm ratio=0.5", 12, [0, 1, 2, 3, 10, 11]),
        ("compactor ratio=0.3", 13, [0, 1, 2, 3, 4, 5, 6, 7, 12]),
        ("tova ratio=0.99", 9, [8]),
    ],
)
def test_protected_tokens_that_outnumber_the_budget_go_in_a_fixed_order(tiny, spec, n_tokens, kept):
    keep = mask_of(tiny.one(f"{spec} {BARE}", row_of(n_tokens)))
    assert (keep == np.isin(range(n_tokens), kept)).all()


def test_a_shrunk_window_and_a_flat_pyramid_are_counted(tiny):
    assert tiny.one(f"pyramidkv {BARE}", row_of(10)).floors == {"short_context": 1, "pyramid_flat": 1}


def test_finch_without_a_question_reads_the_last_token(tiny):
    result = tiny.one(f"finch {BARE} ratio=0.9", make_row(text(10), question=""))
    assert result.floors["window"] == 1 and mask_of(result)[..., -1].all()


@pytest.mark.parametrize("press", ["knorm", "adakv_snapkv", "kvzip", "kvcompose", "restorekv", "block_keydiff"])
def test_a_budget_in_pairs(tiny, needs, press):
    longer, shorter = tiny.grid([f"{press} {needs[press]} {BARE} budget=27"], [row_of(90), row_of(12)])[0]
    assert longer.kept_per_head.mean() == 27 and (shorter.kept_per_head == 12).all()
