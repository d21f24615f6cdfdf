"""A transform alters the cache that an allocator has masked."""

from kvexp.engine.cache import Cache
from kvexp.presses.budget import Budget
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled


class Transform(Component):
    @property
    def uses_ratio(self) -> bool:
        return False

    @property
    def acts_at_ratio_0(self) -> bool:
        return False

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        """Never write to the tensors, which other cells share. Cells that return the same tensors share them too."""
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
