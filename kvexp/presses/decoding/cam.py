"""CAM: periodic eviction that adds evicted values to the survivors after them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.cache import Pairs
from kvexp.engine.editor import Fed
from kvexp.engine.sequence import Sequence
from kvexp.errors import KvexpError
from kvexp.presses.allocators.ranked import TopK
from kvexp.presses.component import Natural, Positive
from kvexp.presses.decoding import passes
from kvexp.presses.decoding.base import Eviction, blank_layers
from kvexp.presses.decoding.cut import Cut, Member
from kvexp.presses.decoding.passes import Buffer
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

    @property
    def most_queries(self) -> int:
        return super().most_queries + max(self.target_size, self.compression_interval)

    def start(self, prefilled: Prefilled, factors: Tensor | None) -> Eviction:
        return MergingEviction(self, blank_layers(prefilled), factors, self._known(prefilled))


@dataclass(eq=False)
class MergingEviction(PeriodicEviction):
    rule: CAM
    # Each pass's last query since the last cut. The cache only grows until the next, so their attention can wait.
    last_queries: Buffer = field(default_factory=Buffer, init=False)
    received: dict[int, Tensor] = field(default_factory=dict, init=False)  # [head, survivor], attention before that
    n_evicted: int = field(default=0, init=False)  # from each head

    def observe(self, evictions: list[Self], fed: Fed, sequences: list[Sequence]) -> None:
        super().observe(evictions, fed, sequences)
        queries = passes.queries(fed, list(self.blanks))
        for eviction, rows in zip(evictions, passes.packed(fed), strict=True):
            eviction.last_queries.add(queries, rows)

    def count(self, sequence: Sequence, n_tokens: int) -> bool:
        """Unlike plain periodic eviction, it goes on counting until there is something to evict."""
        is_due = super().count(sequence, n_tokens) and sequence.position - self.n_evicted > self.target
        self.last_queries.keep_last(self.n_passes)
        if is_due:
            self.n_evicted = sequence.position - self.target
        return is_due

    @property
    def cut_key(self) -> tuple:
        return (self,)

    def new_cut(self, members: list[Member], queries: Tensor | None) -> Cut:
        plain = vars(super().new_cut(members, queries))
        return MergingCut(**plain, rule=self.rule, last=Buffer.stack([self.last_queries])[:, 0], received=self.received)


@dataclass(frozen=True, eq=False)
class MergingCut(Cut):
    """Of one sequence."""

    rule: CAM
    last: Tensor  # [layer, pass, head, group, channel]
    received: dict[int, Tensor]

    def scores(self, number: int, pairs: Pairs, counts: np.ndarray) -> Scores:
        if not (pairs.keep.all() and (pairs.origins == pairs.origins[:1]).all()):
            raise KvexpError("CAM keeps the same tokens in all heads, so it cannot follow a press that does not")
        scores = super().scores(number, pairs, counts)
        return replace(scores, raw=scores.raw.mean(1, keepdim=True).expand(scores.shape))

    def transform(self, number: int, pairs: Pairs, scores: Scores) -> Pairs:
        [member], n_passes, device = self.members, self.last.shape[1], pairs.keys.device
        layer = replace(
            self.layer(member, number, pairs),
            queries=self.last[list(member.blanks).index(number)].to(device).movedim(0, 2),
            query_positions=torch.arange(member.end - n_passes, member.end, device=device)[None],
        )
        received = layer.received_attention()
        if number in self.received:
            received += pad(self.received[number], (0, layer.n_tokens - self.received[number].shape[1]))
        keep = pairs.keep[0]
        self.received[number] = received[:, keep]
        # The best of the evicted, one for each pass; here the later token wins a tie.
        evicted = (~keep).nonzero()[:, 0].flip(0)
        sources = evicted[top(priorities(scores.values[:, :1, evicted])[0, 0], n_passes)]
        rank = keep.cumsum(0)
        after = torch.arange(self.received[number].shape[1], device=keep.device) - rank[sources, None]
        targets = ((after >= 0) & (after < self.rule.merge_budget)).float()  # [source, survivor]
        targets /= targets.sum(1, keepdim=True).clamp(min=1)
        chance = (received[:, sources] / (self.received[number] @ targets.T)).nan_to_num(0, 1)
        drawn = torch.rand(chance.shape, generator=layer.generator(self.rule.seed)).to(chance.device) < chance
        kept = pairs.compacted()
        added = targets.T @ (pairs.values[:, sources].float() * drawn[..., None])
        return replace(kept, values=(kept.values + added).to(kept.values.dtype))
