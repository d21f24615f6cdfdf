"""Eviction while an answer is generated."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.engine.model import Site
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Scored, as_failure


class DecodingRule(Component):
    scorer: Scorer

    def start(self, scored: Scored, structural: Tensor | None, demotion: float) -> "Eviction":
        """The state of one sequence. `structural` marks the context's tokens."""
        raise NotImplementedError


@dataclass(eq=False)
class Eviction:
    """Base of one sequence's state. It remembers what its last eviction left, for the results."""

    floors: Counter[str] = field(default_factory=Counter, init=False)
    # Each layer's mask and origins after the last eviction, and the position then.
    last: tuple[list[tuple[Tensor, Tensor]], int] | None = field(default=None, init=False)

    def evict(self, sites: list[Site], end: int, cache: Callable[[], Cache]) -> Cache | None:
        """Called after every pass with that pass's inputs. `cache()` is a copy, so ask only when it is needed."""
        raise NotImplementedError

    def after_pass(self, sites: list[Site], end: int, cache: Callable[[], Cache]) -> Cache | None:
        try:
            smaller = self.evict(sites, end, cache)
        except Exception as error:
            raise as_failure(error, type(self).__name__) from error
        if smaller is not None:
            self.last = [(pairs.keep, pairs.origins) for pairs in smaller.layers], end
        return smaller
