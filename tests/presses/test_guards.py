"""Each guard fires on a press that is broken on purpose, and fails that cell alone."""

from dataclasses import replace

import pytest
import torch

from kvexp.presses import Allocation, Allocator, Scorer, Transform
from kvexp.presses.ranking import top
from tests.support.runs import assert_same, make_row, text

ROW = make_row(text(90), index=7)


class NaNScores(Scorer):
    def score(self, layer):
        return layer.positions * (torch.nan if layer.number == 1 else 1.0)


class WrongShape(Scorer):
    def score(self, layer):
        return layer.positions[:, 1:].float()


class Raises(Scorer):
    def score(self, layer):
        return 1 / 0


class OneTooMany(Allocator):
    def allocate(self, scores, budget):
        return Allocation(scores.best(torch.tensor([[10], [10], [11]])), torch.full((3, 2), 10))


class NotAMask(Allocator):
    def allocate(self, scores, budget):
        return Allocation(scores.best(10).float(), None)


class DropsTheSinks(Allocator):
    def allocate(self, scores, budget):
        return Allocation(top(-scores.priority, 10), torch.full((3, 2), 10))


class KeepsTheLastSink(Allocator):
    def allocate(self, scores, budget):
        return Allocation((torch.arange(scores.shape[2]) == 3).expand(scores.shape), torch.full((3, 2), 1))


class CountFollowsDemotion(Allocator):
    def allocate(self, scores, budget):
        return Allocation(scores.values >= scores.raw.median(), None)


class IgnoresTheRatio(Allocator):
    def allocate(self, scores, budget):
        return Allocation(scores.best(48), torch.full((3, 2), 48))


class RaisesIn(Scorer):
    method: str

    def __getattribute__(self, name):
        if name == object.__getattribute__(self, "__dict__").get("method"):
            raise SystemExit(name)
        return super().__getattribute__(name)

    def score(self, layer):
        return layer.positions.float()


class RaisesOnHiddenStates(Raises):
    reads = "hidden"


class ReturnsNothing(Scorer):
    def score(self, layer):
        pass


class _OnLayer2(Transform):
    def apply(self, cache, prefilled, budget):
        return cache.replacing({2: self.alter(cache.layers[2])})


class EmptiesALayer(_OnLayer2):
    def alter(self, pairs):
        return pairs.masked(torch.zeros_like(pairs.keep))


class RestoresEverything(_OnLayer2):
    def alter(self, pairs):
        return pairs.masked(torch.ones_like(pairs.keep))


class InfiniteKeys(_OnLayer2):
    def alter(self, pairs):
        return replace(pairs, keys=pairs.keys / 0)


class HalfPrecision(_OnLayer2):
    def alter(self, pairs):
        return replace(pairs, keys=pairs.keys.half())


class FewerValues(_OnLayer2):
    def alter(self, pairs):
        return replace(pairs, values=pairs.values[:, 1:])


class NaNValues(_OnLayer2):
    def alter(self, pairs):
        return replace(pairs, values=pairs.values * torch.nan)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("knorm press.scorer=@NaNScores", "layer 1: a score is NaN"),
        ("knorm press.scorer=@WrongShape", "layer 0: scores must be [head, token] = [2, 92], not [2, 91]"),
        ("knorm press.scorer=@Raises", "Raises raised ZeroDivisionError at "),
        ("knorm press.allocator=@OneTooMany", "layer 2: keeps 11 pairs where its budget is 10"),
        ("knorm press.allocator=@NotAMask", "layer 0: the mask must be boolean"),
        ("streaming_llm press.allocator=@DropsTheSinks", "layer 0: a protected token that fits is evicted"),
        ("streaming_llm press.allocator=@KeepsTheLastSink", "layer 0: protected tokens are evicted out of order"),
        ("knorm press.allocator=@CountFollowsDemotion press.structure_demotion=0.1", "demotion changed the count"),
        ("knorm press.allocator=@IgnoresTheRatio", "0.478 of the pairs are removed, where 0.5 was asked for"),
        ("knorm press.scorer=@ReturnsNothing", "must return a tensor, not NoneType"),
        *(
            (f"knorm press.scorer=@RaisesIn press.method={method}", "raised SystemExit at ")
            for method in ("bind", "at", "score", "protects")
        ),
        ("decoding_knorm press.while_decoding.scorer=@RaisesOnHiddenStates", "raised ZeroDivisionError at "),
        ("knorm press.transform=@HalfPrecision", "layer 2: a transform made the keys torch.float16"),
        ("knorm press.transform=@FewerValues", "layer 2: a transform made the values torch.float32 [2, 91, 8]"),
        ("knorm press.transform=@EmptiesALayer", "layer 2: no pair is left"),
        ("knorm press.transform=@RestoresEverything", "layer 2: a transform changed the number of pairs"),
        ("knorm press.transform=@InfiniteKeys", "layer 2: a kept key or value is not finite"),
        ("knorm press.transform=@NaNValues", "layer 2: a kept key or value is not finite"),
        ("decoding_knorm press.while_decoding.scorer=@NaNScores press.target_size=4", "layer 1: a score is NaN"),
    ],
)
def test_a_broken_press_fails_alone(tiny, spec, message):
    [broken], [sound] = tiny.outcomes([spec.replace("@", f"{__name__}."), "keydiff"], [ROW])
    assert broken.result is None and message in broken.error
    assert broken.error.startswith(f"press={spec.split()[0]}") and "row 7 (task test)" in broken.error
    assert_same(sound.result, tiny.one("keydiff", ROW))


def test_an_empty_layer_is_caught_if_the_floor_is_lost(tiny, monkeypatch):
    monkeypatch.setattr("kvexp.presses.selection._with_floors", lambda keep, *_: keep)
    [[outcome]] = tiny.outcomes(["knorm press.allocator=Global ratio=0.999"], [ROW])
    assert "no pair is left" in outcome.error


def test_an_overflow_in_the_prefill_is_caught(tiny):
    projection = tiny.model.decoder.layers[2].self_attn.v_proj
    with projection.register_forward_hook(lambda _, __, output: output * torch.inf):
        [[outcome]] = tiny.outcomes(["knorm"], [ROW])
    assert "layer 2: a kept key or value is not finite" in outcome.error
