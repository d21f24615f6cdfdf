"""CAM: periodic eviction that adds evicted values to the survivors after them."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.cache import Pairs
from kvexp.errors import KvexpError
from kvexp.models.model import QKV
from kvexp.presses.allocators.ranked import TopK
from kvexp.presses.component import Natural, Positive
from kvexp.presses.decoding.base import Eviction
from kvexp.presses.decoding.periodic import Decoding, PeriodicEviction
from kvexp.presses.ranking import priorities, top
from kvexp.presses.scores import Scores
from kvexp.presses.scoring import Prefilled


class CAM(Decoding):
    """https://openreview.net/forum?id=LCTmppB165"""

    merge_budget: Positive = 32
    seed: Natural = 0

    @model_validator(mode="after")
    def _keeps_heads_alike(self) -> Self:
        if self.allocator != TopK():
            raise ValueError("CAM keeps the same tokens in all heads, so its allocator is TopK")
        return self

    def start(self, prefilled: Prefilled, structural: Tensor | None, demotion: float) -> Eviction:
        return MergingEviction(self, self._running(prefilled, structural, demotion))


@dataclass(eq=False)
class MergingEviction(PeriodicEviction):
    rule: CAM
    # Each pass's last query since the last cut. The cache only grows until the next, so their attention can wait.
    queries: list[tuple[dict[int, Tensor], int]] = field(default_factory=list)
    received: dict[int, Tensor] = field(default_factory=dict)  # [head, survivor], attention before that

    def observe(self, qkvs: list[QKV], end: int) -> None:
        super().observe(qkvs, end)
        self.queries.append(({n: qkvs[n].queries[0, :, :, -1].clone() for n in self.running.blanks}, end - 1))

    def is_due(self, n_fed: int, end: int, target: int) -> bool:
        """Unlike plain periodic eviction, it goes on counting until there is something to evict."""
        return end - self.n_evicted > target and super().is_due(n_fed, end, target)

    def restart(self) -> None:
        super().restart()
        self.queries.clear()

    def scores(self, number: int, pairs: Pairs, end: int) -> Scores:
        if not (pairs.keep.all() and (pairs.origins == pairs.origins[:1]).all()):
            raise KvexpError("CAM keeps the same tokens in all heads, so it cannot follow a press that does not")
        scores = super().scores(number, pairs, end)
        return replace(scores, raw=scores.raw.mean(1, keepdim=True).expand(scores.shape))

    def transform(self, number: int, pairs: Pairs, scores: Scores, end: int) -> Pairs:
        layer = replace(
            self.running.layer(number, pairs, end),
            queries=torch.stack([by_layer[number] for by_layer, _ in self.queries], 2),
            query_positions=pairs.positions.new_tensor([[position for _, position in self.queries]]),
        )
        received = layer.received_attention()
        if number in self.received:
            received += pad(self.received[number], (0, layer.n_tokens - self.received[number].shape[1]))
        keep = pairs.keep[0]
        self.received[number] = received[:, keep]
        # The best of the evicted, one for each pass; here the later token wins a tie.
        evicted = (~keep).nonzero()[:, 0].flip(0)
        sources = evicted[top(priorities(scores.values[:, :1, evicted])[0, 0], self.passes)]
        rank = keep.cumsum(0)
        after = torch.arange(self.received[number].shape[1], device=keep.device) - rank[sources, None]
        targets = ((after >= 0) & (after < self.rule.merge_budget)).float()  # [source, survivor]
        targets /= targets.sum(1, keepdim=True).clamp(min=1)
        chance = (received[:, sources] / (self.received[number] @ targets.T)).nan_to_num(0, 1)
        drawn = torch.rand(chance.shape, generator=layer.generator(self.rule.seed)).to(chance.device) < chance
        kept = pairs.compacted()
        added = targets.T @ (pairs.values[:, sources].float() * drawn[..., None])
        return replace(kept, values=(kept.values + added).to(kept.values.dtype))
