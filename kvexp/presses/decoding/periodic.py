"""kvpress's DecodingPress: every so many passes, cut the cache back to a target."""

from dataclasses import dataclass, replace
from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from kvexp.engine.cache import Pairs
from kvexp.engine.editor import CacheEditor
from kvexp.models.model import QKV
from kvexp.presses import guards
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.allocators.ranked import AdaKV, TopK
from kvexp.presses.budget import Budget
from kvexp.presses.component import Natural, Positive
from kvexp.presses.decoding.base import DecodingRule, Eviction
from kvexp.presses.decoding.scoring import RunningScorer
from kvexp.presses.scorers.base import refuse_replay
from kvexp.presses.scores import Scores
from kvexp.presses.scoring import Prefilled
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

    def start(self, prefilled: Prefilled, structural: Tensor | None, demotion: float) -> Eviction:
        return PeriodicEviction(self, self._running(prefilled, structural, demotion))

    def _running(self, prefilled: Prefilled, structural: Tensor | None, demotion: float) -> RunningScorer:
        return RunningScorer(self.scorer, prefilled, structural, demotion, self.hidden_states_buffer_size + 1)


@dataclass(eq=False)
class PeriodicEviction(Eviction):
    rule: Decoding
    running: RunningScorer
    passes: int = 0  # since the last compression
    n_evicted: int = 0  # from each head so far, where heads are of equal length

    def evict(self, qkvs: list[QKV], end: int, cache: CacheEditor) -> None:
        self.observe(qkvs, end)
        ratio = self.rule.target_compression_ratio
        target = self.rule.target_size if ratio is None else Budget(ratio, self.floors).kept(end)
        if not self.is_due(qkvs[0].keys.shape[2], end, target):
            return
        if end > target:
            whole = cache.read()
            layers = {n: self._compress(n, whole.layers[n].compacted(), target, end) for n in self.running.blanks}
            cache.write(whole.replacing(layers))
            self.n_evicted = end - target
        self.restart()

    def observe(self, qkvs: list[QKV], end: int) -> None:
        self.running.observe(qkvs, end)
        self.passes += 1

    def is_due(self, n_fed: int, end: int, target: int) -> bool:
        return self.passes >= self.rule.compression_interval or n_fed >= target

    def restart(self) -> None:
        self.passes = 0
        self.running.recent.clear()

    def scores(self, number: int, pairs: Pairs, end: int) -> Scores:
        return self.running.scores(number, pairs, end)

    def transform(self, number: int, pairs: Pairs, scores: Scores, end: int) -> Pairs:
        """Alter `pairs`, which have just been masked."""
        return pairs

    def _compress(self, number: int, pairs: Pairs, target: int, end: int) -> Pairs:
        n_slots = pairs.keep.shape[1]
        if n_slots <= target:
            return pairs
        budget = replace(Budget.of_pairs(target, n_slots), floors=self.floors)
        self.running.scorer = self.rule.scorer.at(budget.ratio)
        scores = self.scores(number, pairs, end)
        kept = self.transform(number, pairs.masked(select(scores, self.rule.allocator, budget)[0]), scores, end)
        guards.check_finite((kept.unsound() & kept.keep).any()[None], (number,))
        return kept
