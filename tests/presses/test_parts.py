"""Users' parts, and how the options of a press reach its parts."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from kvexp.config import PressSettings
from kvexp.errors import KvexpError
from kvexp.presses import Budget, Scorer, Transform
from kvexp.presses.catalog import build_press
from kvexp.presses.scorers import Knorm, KVzip, SnapKV
from kvexp.presses.scoring import score_context
from tests.support.prompts import context_tokens
from tests.support.runs import assert_same, make_row, mask_of, settings_for, text

ROW = make_row(text(90))
HERE = __name__


class Rounds(Transform):
    def apply(self, cache, prefilled, budget):
        return replace(cache, layers=tuple(replace(pairs, values=pairs.values.round()) for pairs in cache.layers))


class RoundsInPlace(Transform):
    def apply(self, cache, prefilled, budget):
        for pairs in cache.layers:
            pairs.values.round_()
        return cache


class Mirrors(Transform):
    def apply(self, cache, prefilled, budget):
        return replace(cache, layers=tuple(pairs.masked(pairs.keep.flip(1)) for pairs in cache.layers))


class NormsInPlace(Scorer):
    layers: list[int] = []  # noqa: RUF012 (pydantic copies it)
    weights: dict[str, float] = {}  # noqa: RUF012

    def score(self, layer):
        return layer.keys.square_().sum(-1) * (1 if layer.number in self.layers else -1)


def built(spec):
    return build_press(settings_for(*spec.split()).press)


@pytest.mark.parametrize("transform", ["Rounds", "RoundsInPlace"])
def test_a_users_transform_runs_at_ratio_0_and_alters_no_other_cell(tiny, transform):
    specs = [f"knorm ratio=0 press.transform={HERE}.{transform}", f"no_press press.transform={HERE}.Rounds", "no_press"]
    [rounded], [alone], [plain] = tiny.grid(specs, [ROW])
    assert_same(rounded, alone)
    assert_same(plain, tiny.one("no_press", ROW))
    assert rounded.first_token_logprobs != pytest.approx(plain.first_token_logprobs, abs=0.01)


def test_a_transform_that_changes_the_mask_alone_reports_it_and_is_answered_from_it(tiny):
    spec = f"knorm press.transform={HERE}.Mirrors"
    [plain], [mirrored] = tiny.grid(["knorm", spec], [ROW])
    assert (mask_of(mirrored) == mask_of(plain)[..., ::-1]).all()
    assert_same(mirrored, tiny.one(spec, ROW))
    assert mirrored.first_token_logprobs != pytest.approx(plain.first_token_logprobs, abs=0.01)


def test_a_scorer_may_have_lists_for_options_and_write_to_its_layer(tiny):
    own = f"knorm press.scorer={HERE}.NormsInPlace press.weights.a=1"
    [none], [second], [plain] = tiny.grid([own, f"{own} press.layers=[1]", "knorm"], [ROW])
    assert_same(plain, tiny.one("knorm", ROW))
    assert (mask_of(none) == mask_of(plain))[1:].all()  # equal tokens tie in the first layer
    assert (mask_of(second) == mask_of(none)).all((1, 2)).tolist() == [True, False, True]


def test_transforms_apply_in_turn(tiny):
    model, prompt = tiny.model, context_tokens(tiny, ROW)
    prefilled = score_context(model, prompt)
    merged, rotated, both = (
        built(f"knorm press.transform=[{names}]").compress(prefilled, Budget(0.5)).cache.layers[1]
        for names in ("Merging", "KeyRerotation", "Merging,KeyRerotation")
    )
    assert torch.equal(both.values, merged.values) and torch.equal(both.keys, rotated.keys)
    assert not torch.equal(both.values, rotated.values) and not torch.equal(both.keys, merged.keys)
    with pytest.raises(KvexpError, match="Merging reads the evicted pairs"):
        built("knorm press.transform=[KeyRerotation,Merging]")


def test_a_presets_default_does_not_reach_a_part_that_is_added():
    press = built("fastkvzip press.transform=ThinK")
    assert (press.scorer.window_size, press.transforms[0].window_size) == (4096, 32)
    assert built("cap press.allocator=CriticalKV").allocator.epsilon == 1e-4


@pytest.mark.parametrize(
    "spec",
    [
        "fastkvzip press.transform=ThinK press.window_size=16",
        "think press.scorer=SnapKV",
        "expected_attention press.allocator=CriticalAdaKV",
        "fastkvzip press.transform=RestoreKV press.checkpoint=somewhere",
    ],
)
def test_an_option_that_two_parts_have_must_be_addressed(spec):
    with pytest.raises(KvexpError, match=r"could be meant for \w+ or for \w+\. .* '\+\+press\.\w+=\{name:"):
        built(spec)


def test_an_option_that_is_addressed_or_means_one_thing_is_taken():
    press = built("snap_think press.window_size=8")
    assert (press.scorer.window_size, press.transforms[0].window_size) == (8, 32)
    press = built("pyramidkv press.window_size=8")
    assert press.scorer.window_size == press.allocator.window_size == 8
    press = built("prefill_decoding press.while_decoding.scorer=SnapKV press.window_size=8")
    assert press.scorer.window_size == press.decoding.scorer.window_size == 8


@pytest.mark.parametrize(("preset", "word"), [("keydiff", "Block"), ("kvcompose", "Composite")])
def test_an_allocators_other_name_is_the_same_allocator(preset, word):
    assert built(f"{preset} press.allocator={word}") == built("block_keydiff" if word == "Block" else preset)
    assert built("composed press.allocator.name=Composed") == built("composed")


def test_a_part_may_be_a_class_or_an_instance():
    def scorer(**given):
        return build_press(PressSettings(**given)).scorer

    own = SnapKV(window_size=8)
    assert scorer(scorer=own) is own
    assert scorer(scorer=own, kernel_size=3) == scorer(scorer=SnapKV, window_size=8, kernel_size=3)
    with pytest.raises(KvexpError, match="is not a Scorer"):
        scorer(scorer=object())


@pytest.mark.parametrize(("held", "passes"), [(True, [0, 0, 0, 1, 0, 0]), (False, [0, 1, 0, 1, 0, 1])])
def test_scorers_added_later_give_the_same_scores_and_run_once(tiny, held, passes):
    model, prompt = tiny.model, context_tokens(tiny, ROW)
    early, late = (
        score_context(model, prompt, [Knorm(), SnapKV(), KVzip()], True),
        score_context(model, prompt, (), held, held),
    )
    counted = []
    for spec in ("knorm", "snapkv", "adakv_snapkv", "kvzip", "kvzip", "snapkv press.allocator=Block"):
        before = model.forward_passes
        compression = built(spec).compress(late, Budget(0.2))
        counted.append(model.forward_passes - before)
        expected = built(spec).compress(early, Budget(0.2))
        assert torch.equal(compression.scores, expected.scores) and torch.equal(compression.keep, expected.keep)
    assert counted == passes


def test_dropping_a_prefill_frees_its_cache_at_once(tiny):
    prefilled = score_context(tiny.model, context_tokens(tiny, ROW), (), True, True)
    keys = weakref.ref(prefilled.context.cache.layers[0].keys)
    gc.disable()
    try:
        for spec in ("kvzip press.structure_demotion=0.1", "critical_snapkv"):
            built(spec).compress(prefilled, Budget(0.5))
        del prefilled
        assert keys() is None
    finally:
        gc.enable()
