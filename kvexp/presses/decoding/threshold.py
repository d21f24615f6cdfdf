"""DMS while decoding: a token is tested once, as it leaves the window."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.editor import CacheEditor, Fed
from kvexp.engine.pages import on
from kvexp.engine.tails import PAGE
from kvexp.presses.adjusters.base import scaled
from kvexp.presses.component import Natural
from kvexp.presses.decoding import passes
from kvexp.presses.decoding.base import DecodingRule, Eviction, blank_layers
from kvexp.presses.scorers.base import Protected, Scorer, refuse_replay
from kvexp.presses.scoring import Prefilled


class DMS(DecodingRule):
    """https://arxiv.org/abs/2506.05345"""

    threshold: float
    sliding_window_size: Natural = 128
    decoding: bool = True

    @property
    def is_on(self) -> bool:
        return self.decoding

    @model_validator(mode="after")
    def _can_score_one_token(self) -> Self:
        if self.decoding:
            refuse_replay(self.scorer, self)
            if self.scorer.protects(2**20, 0) != Protected() or not self.sliding_window_size:
                raise ValueError("press.decoding needs a sliding window, and a scorer with no sinks or window itself")
        return self

    def probes(self) -> tuple[Scorer, ...]:
        return (self.scorer,)

    def start(self, prefilled: Prefilled, factors: Tensor | None) -> Eviction:
        scores = prefilled.values(self.scorer)
        low = ((scores if factors is None else scaled(scores, factors)) < self.threshold) & (not self.protect_prompt)
        window = pad(low, (self.sliding_window_size, 0))[..., -self.sliding_window_size :]
        return DMSEviction(self, blank_layers(prefilled), window, scores.shape[2])


@dataclass(eq=False)
class DMSEviction(Eviction):
    rule: DMS
    low: Tensor  # [layer, head, token], for the tokens in the window
    end: int  # the position after them
    n_hidden: int = field(default=0, init=False)  # passes that have hidden pairs without freeing their slots

    def evict(self, evictions: list[Self], fed: Fed, caches: CacheEditor) -> None:
        rule, ends = self.rule, [sequence.position for sequence in caches.sequences]
        low = (
            passes.token_scores(rule.scorer, [eviction.blanks for eviction in evictions], fed, caches.sequences)
            < rule.threshold
        )
        rows = passes.packed(fed)
        if rule.protect_prompt:
            answering = [sequence.n_fed > len(sequence.question) for sequence in caches.sequences]
            low &= on(low.device, np.repeat(answering, list(map(len, rows))))[:, None]
        shapes = [
            (end - eviction.end, len(some), eviction.low.shape[2], sequence.n_fed < len(sequence.question))
            for eviction, sequence, some, end in zip(evictions, caches.sequences, rows, ends, strict=True)
        ]
        for indices, some in caches.split(shapes):
            steps, n_scored, _, is_asking = shapes[indices[0]]
            new = low[:, on(low.device, np.array([rows[index] for index in indices]))].mT
            # Pairs that a transform appended have no score, and stay.
            self._slide([evictions[index] for index in indices], pad(new, (steps - n_scored, 0)), is_asking, some)
        for indices, some in caches.split(eviction.n_hidden >= PAGE or None for eviction in evictions):
            some.rewrite(lambda _, pairs: pairs)
            for index in indices:
                evictions[index].n_hidden = 0

    def _slide(self, evictions: list[Self], new: Tensor, is_asking: bool, caches: CacheEditor) -> None:
        """`new` is `[layer, sequence, head, token]`. A question is one pass, however many pieces it is fed in."""
        old = torch.stack([eviction.low for eviction in evictions], 1)
        low = torch.cat([old, new.to(old.device)], 3)
        n_leaving = 0 if is_asking else low.shape[3] - self.rule.sliding_window_size
        hides = bool(low[..., :n_leaving].any())
        if hides:
            caches.hide([eviction.end - old.shape[3] for eviction in evictions], low[..., :n_leaving])
        for eviction, window in zip(evictions, low[..., n_leaving:].unbind(1), strict=True):
            eviction.low, eviction.end = window, eviction.end + new.shape[3]
            eviction.n_hidden += hides
