"""Eviction while an answer is generated."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvexp.engine.editor import CacheEditor, Fed
from kvexp.engine.layer import Layer
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled, as_failure


class DecodingRule(Component):
    scorer: Scorer
    protect_prompt: bool = False  # the context and the question stay, as far as the budget goes

    @property
    def is_on(self) -> bool:
        return True

    def probes(self) -> tuple[Scorer, ...]:
        """What to compute with the prefill. Hidden states are gone afterwards."""
        return (self.scorer,) if self.scorer.reads == "hidden" else ()

    def most_pairs(self, n_tokens: int) -> int:
        """What a head can hold, on average, of so many tokens; beside a prompt that is longer still."""
        return n_tokens

    @property
    def most_queries(self) -> int:
        """How many tokens' queries a sequence holds at most."""
        return 0

    def start(self, prefilled: Prefilled, factors: Tensor | None) -> "Eviction":
        """The state of one sequence. `factors[token]` adjust the scores of the context."""
        raise NotImplementedError


@dataclass(eq=False)
class Eviction:
    """One sequence's state. Fields with `init=False` are its own; the others are shared by its forks."""

    rule: Any
    blanks: dict[int, Layer]
    floors: Counter[str] = field(default_factory=Counter, init=False)

    @property
    def kind(self) -> DecodingRule:
        return self.rule

    @property
    def room(self) -> int:
        return 1

    def fork(self) -> Self:
        """For another sequence on the same context, from a state that has not been used."""
        return replace(self)

    def evict(self, evictions: list[Self], fed: Fed, caches: CacheEditor) -> None:
        """Called after every pass, on one of the evictions of this rule and for them all."""
        raise NotImplementedError

    def after_pass(self, evictors: list[Self], fed: Fed, caches: CacheEditor) -> None:
        try:
            self.evict(evictors, fed, caches)
        except Exception as error:
            raise as_failure(error, type(self.rule.scorer).__name__) from error


def blank_layers(prefilled: Prefilled) -> dict[int, Layer]:
    """Hollow copies by number, which let the uncompressed context be freed."""
    nothing = torch.empty(0)
    return {
        layer.number: replace(layer, keys=nothing, values=nothing, queries=None, hidden=None, n_question=0)
        for layer in prefilled.context.layers
    }
