"""A transform alters the cache that an allocator has masked."""

from typing import ClassVar

from kvexp.engine.cache import Cache
from kvexp.presses.budget import Budget, Ratio
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled


class Transform(Component):
    reads_evicted: ClassVar[bool] = False  # needs the whole context under the mask, so it must come first
    follows_eviction: ClassVar[bool] = False  # has nothing to do unless some pairs go and some stay

    @property
    def uses_ratio(self) -> bool:
        return False

    def acts_at(self, ratio: Ratio) -> bool:
        """Ratio 0 evicts nothing, and ratio 1 everything."""
        return 0 < ratio < 1 or not self.follows_eviction

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        """Each head must keep its count. Built-in transforms get tensors that other cells share; others get copies."""
        raise NotImplementedError

    def appends(self, prefilled: Prefilled) -> int:
        """How many pairs it adds to each head. They are paid from the budget."""
        return 0

    def pair_share(self, prefilled: Prefilled, budget: Budget) -> float:
        """The share of a pair's channels that it leaves, which counts towards the achieved ratio."""
        return 1.0

    def probes(self) -> tuple[Scorer, ...]:
        """What it needs measured during the prefill; `prefilled.values(probe)` has it, in any shape."""
        return ()
