"""Allocators that give no head a share of the ratio: each keeps what passes a test."""

import torch

from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.component import Natural, Share
from kvexp.presses.ranking import priorities, top
from kvexp.presses.scores import Scores


class Threshold(Allocator):
    """The inference rule of DMS, https://arxiv.org/abs/2506.05345: outside a window, low scores go."""

    fixed_count = False
    cuts_in_chunks = True
    threshold: float
    sliding_window_size: Natural = 128

    @property
    def uses_ratio(self) -> bool:
        return False

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        sure = (scores.ages <= self.sliding_window_size) | (scores.protected > 0)
        return Allocation((scores.values >= self.threshold) | sure, None)


class StreamingHeads(Allocator):
    """DuoAttention's: the heads with the lowest mean score keep their protected tokens alone."""

    cuts_in_chunks = True
    head_compression_ratio: Share | None = None  # the share of such heads; None: the ratio

    @property
    def uses_ratio(self) -> bool:
        return self.head_compression_ratio is None

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_layers, n_heads, n_tokens = scores.shape
        n_whole = n_layers * n_heads - budget.unless(self.head_compression_ratio).nearest_removed(n_layers * n_heads)
        values = scores.values if scores.valid is None else scores.values.where(scores.valid, torch.nan)
        whole = top(priorities(values.nanmean(2, keepdim=True)).flatten(), n_whole).view(n_layers, n_heads)
        protected = scores.protected > 0
        return Allocation(whole[..., None] | protected, torch.where(whole, n_tokens, protected.sum(-1)), slack=None)
