"""DMS while decoding: a token is tested once, as it leaves the window."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from kvexp.engine.editor import CacheEditor
from kvexp.engine.layer import Layer
from kvexp.models.model import QKV
from kvexp.presses import guards
from kvexp.presses.component import Natural
from kvexp.presses.decoding.base import DecodingRule, Eviction
from kvexp.presses.decoding.scoring import blank_layers, pass_layer
from kvexp.presses.scorers.base import Protected, Scorer, refuse_replay
from kvexp.presses.scoring import Prefilled
from kvexp.presses.structure import scaled


class Threshold(DecodingRule):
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

    def start(self, prefilled: Prefilled, structural: Tensor | None, demotion: float) -> Eviction:
        scores = prefilled.values(self.scorer)
        if structural is not None:
            scores = torch.where(structural, scaled(scores, demotion), scores)
        low = scores[..., -self.sliding_window_size :] < self.threshold
        return ThresholdEviction(self, blank_layers(prefilled.context), low, scores.shape[2])


@dataclass(eq=False)
class ThresholdEviction(Eviction):
    rule: Threshold
    blanks: dict[int, Layer]
    low: Tensor  # [layer, head, token], for the tokens still in the window
    end: int  # the position after them

    def evict(self, qkvs: list[QKV], end: int, cache: CacheEditor) -> None:
        layers = (pass_layer(blank, qkvs[number], end) for number, blank in self.blanks.items())
        scores = torch.stack([self.rule.scorer.score(layer).to(self.low.device) for layer in layers])
        guards.check_scores(scores, (*self.low.shape[:2], qkvs[0].keys.shape[2]), list(self.blanks))
        # Pairs that a transform appended have no score, and stay.
        unscored = self.low.new_zeros(*self.low.shape[:2], end - scores.shape[2] - self.end)
        low = torch.cat([self.low, unscored, scores < self.rule.threshold], 2)
        n_leaving = max(0, low.shape[2] - self.rule.sliding_window_size)
        self.low, self.end = low[..., n_leaving:], end
        if low[..., :n_leaving].any():
            cache.hide(end - low.shape[2], dict(zip(self.blanks, low[..., :n_leaving], strict=True)))
