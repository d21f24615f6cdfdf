"""kvpress's DecodingPress: every so many passes, cut the cache back to a target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.model import Site
from kvexp.presses import guards
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.allocators.ranked import AdaKV, TopK
from kvexp.presses.budget import Budget
from kvexp.presses.component import Natural, Positive
from kvexp.presses.decoding.base import DecodingRule, Eviction
from kvexp.presses.decoding.scoring import RunningScorer
from kvexp.presses.scorers.base import refuse_replay
from kvexp.presses.scoring import Scored
from kvexp.presses.selection import select


class Decoding(DecodingRule):
    allocator: Allocator = TopK()
    compression_interval: Positive = 512
    target_size: Positive = 2048
    target_compression_ratio: float | None = Field(None, ge=0, lt=1)  # of all tokens seen; overrides `target_size`
    hidden_states_buffer_size: Natural = 256  # earlier passes whose queries the scorer sees

    @model_validator(mode="after")
    def _can_run_on_a_cache(self) -> Self:
        refuse_replay(self.scorer, self)
        if type(self.allocator) not in (TopK, AdaKV):
            raise ValueError(f"while decoding, the allocator is TopK or AdaKV, not {type(self.allocator).__name__}")
        return self

    def start(self, scored: Scored, structural: Tensor | None, demotion: float) -> Eviction:
        running = RunningScorer(self.scorer, scored, structural, demotion, self.hidden_states_buffer_size + 1)
        return PeriodicEviction(self, running)


@dataclass(eq=False)
class PeriodicEviction(Eviction):
    rule: Decoding
    running: RunningScorer
    passes: int = 0  # since the last compression

    def evict(self, sites: list[Site], end: int, cache: Callable[[], Cache]) -> Cache | None:
        self.running.observe(sites, end)
        self.passes += 1
        ratio = self.rule.target_compression_ratio
        target = self.rule.target_size if ratio is None else Budget(ratio, self.floors).kept(end)
        if self.passes < self.rule.compression_interval and sites[0].keys.shape[2] < target:
            return None
        smaller = None
        if end > target:
            whole = cache()
            layers = {
                number: self.cut(number, whole.layers[number].compacted(), target, end)
                for number in self.running.blanks
            }
            smaller = whole.replacing(layers)
        self.passes = 0
        self.running.recent.clear()
        return smaller

    def cut(self, number: int, pairs: Pairs, target: int, end: int) -> Pairs:
        n_slots = pairs.keep.shape[1]
        if n_slots <= target:
            return pairs
        budget = replace(Budget.of_pairs(target, n_slots), floors=self.floors)
        running = self.running
        running.scorer = self.rule.scorer.at(budget.ratio)
        kept = pairs.masked(select(running.scores(number, pairs, end), self.rule.allocator, budget)[0])
        guards.check_finite((kept.unsound() & kept.keep).any()[None], (number,))
        return kept
