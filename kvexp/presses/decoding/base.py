"""Eviction while an answer is generated."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from kvexp.engine.editor import CacheEditor
from kvexp.models.model import QKV
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled, as_failure


class DecodingRule(Component):
    scorer: Scorer

    @property
    def is_on(self) -> bool:
        return True

    def probes(self) -> tuple[Scorer, ...]:
        """What to compute with the prefill. Hidden states are gone afterwards."""
        return (self.scorer,) if self.scorer.reads == "hidden" else ()

    def start(self, prefilled: Prefilled, structural: Tensor | None, demotion: float) -> "Eviction":
        """The state of one sequence. `structural` marks the context's tokens."""
        raise NotImplementedError


@dataclass(eq=False)
class Eviction:
    """Base of one sequence's state."""

    floors: Counter[str] = field(default_factory=Counter, init=False)

    def evict(self, qkvs: list[QKV], end: int, cache: CacheEditor) -> None:
        """Called after every pass with that pass's inputs, and the next position."""
        raise NotImplementedError

    def after_pass(self, qkvs: list[QKV], end: int, cache: CacheEditor) -> None:
        try:
            self.evict(qkvs, end, cache)
        except Exception as error:
            raise as_failure(error, type(self).__name__) from error
