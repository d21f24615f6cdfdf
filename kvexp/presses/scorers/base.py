"""A scorer says how much each pair is worth, whatever the ratio."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context
from kvexp.errors import KvexpError
from kvexp.presses.budget import Ratio
from kvexp.presses.component import Component, is_built_in

SHRUNK = 4  # in a context that they would cover, sinks and window each take one token in so many


class Protected(NamedTuple):
    """Tokens that are kept before any other, as far as the budget goes: the sinks, then the most recent."""

    sinks: int = 0
    window: int = 0
    floors: tuple[str, ...] = ()  # names of floors that acted on these numbers

    def within(self, n_tokens: int) -> "Protected":
        """Shrunk, if they would leave no token to score."""
        if self.sinks + self.window < n_tokens:
            return self
        most = max(1, n_tokens // SHRUNK)
        return Protected(min(self.sinks, most), min(self.window, most), (*self.floors, "short_context"))

    def ranks(self, n_tokens: int, floors: Counter[str]) -> Tensor:
        """`[token]`: 0, or for a protected token a number that is larger the sooner it is kept."""
        floors.update(self.floors)
        if self.sinks + self.window > n_tokens and "short_context" not in self.floors:
            floors["short_context"] += 1
        place = torch.arange(n_tokens)
        recent = torch.where(place >= n_tokens - self.window, place + 1, 0)
        return torch.where(place < self.sinks, 2**30 - place, recent)


class Scorer(Component):
    # What `score` needs beyond keys and values. A prefill offers everything; this decides what is held afterwards
    # for wrappers that score again. A scorer that reads hidden states must score each token on its own.
    reads: ClassVar[Literal["cache", "queries", "hidden"]] = "queries"
    needs_own_queries: ClassVar[bool] = False  # reads the query of every token that it scores
    by_position: ClassVar[bool] = False  # ranks by position alone, so that demotion would mean nothing
    query_aware: ClassVar[bool] = False  # needs the question after the context

    def score(self, layer: Layer) -> Tensor:
        """`[head, token]`, higher to keep. Protected tokens may have any value but NaN."""
        raise NotImplementedError

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected()

    def at(self, ratio: Ratio) -> Self:
        """For the rare scorer that depends on the ratio: a copy with it filled in."""
        return self

    def for_chunk(self, is_first: bool, is_last: bool) -> Self:
        """For one that scores each chunk of a prefill alone: a copy that leaves out only the context's own ends."""
        return self

    @property
    def core(self) -> "Scorer":
        """The scorer whose `reads`, `by_position` and `query_aware` apply. A wrapper returns what it wraps."""
        return self

    def ends(self, n_tokens: int, n_question: int = 0) -> Protected:
        """What `protects` comes to in a context of this length."""
        asked = self.protects(n_tokens, n_question)
        return asked if self.core.by_position else asked.within(n_tokens)

    def protection(self, n_tokens: int, n_question: int, floors: Counter[str]) -> Tensor:
        return self.ends(n_tokens, n_question).ranks(n_tokens, floors)

    def run(self, layer: Layer) -> Tensor:
        """`score`, in float32. A user's scorer gets a copy, since it might write to what other cells share."""
        scores = self.score(layer if is_built_in(type(self)) else layer.copy())
        if not isinstance(scores, Tensor):
            raise KvexpError(f"{self.title}.score must return a tensor, not {type(scores).__name__}")
        return scores.float()


class ContextScorer(Scorer):
    """Scores after the prefill, from passes of its own over the whole context."""

    reads = "cache"

    def score_context(self, context: Context, peers: Sequence["ContextScorer"]) -> Tensor:
        """`[layer, head, token]`. `peers` are all such scorers on this context, for sharing a pass."""
        raise NotImplementedError


def refuse_replay(scorer: Scorer, wrapper: Component) -> None:
    """For wrappers that run their scorer on parts of the cache."""
    if isinstance(scorer, ContextScorer):
        raise KvexpError(
            f"{type(wrapper).__name__} scores parts of the cache again, so it cannot take {type(scorer).__name__}, "
            "which needs a replay of the whole context"
        )
