"""Allocators that keep the best pairs of each head, each layer or the whole model."""

import torch
from pydantic import Field

from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.component import Positive, Share
from kvexp.presses.ranking import FIRST, top
from kvexp.presses.scores import Scores


class TopK(Allocator):
    cuts_in_chunks = True

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        count = budget.kept(scores.n_tokens)
        return Allocation(scores.best(count), torch.full(scores.shape[:2], count))


class AdaKV(Allocator):
    """https://arxiv.org/abs/2407.11550. The heads of a layer share its budget."""

    cuts_in_chunks = True
    alpha_safeguard: Share = 0.2

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        return self._share(scores, budget)[0]

    def _share(self, scores: Scores, budget: Budget) -> tuple[Allocation, int]:
        """Also returns what each head is sure of."""
        n_layers, n_heads, _ = scores.shape
        count = budget.kept(scores.n_tokens)
        safe = budget.part(count, self.alpha_safeguard, "safeguard")
        priority = scores.priority.masked_fill(scores.best(safe), FIRST)
        keep = top(priority.flatten(1), n_heads * count).view(scores.shape)
        return Allocation(keep, torch.full((n_layers,), n_heads * count)), safe


class Global(Allocator):
    """KVzip's: all layers share one budget or, with `layerwise`, the heads of each layer do."""

    cuts_in_chunks = True
    layerwise: bool = False

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        priority = scores.priority.flatten(1 if self.layerwise else 0)
        count = budget.kept_after_eviction(priority.shape[-1] // scores.shape[2] * scores.n_tokens)
        return Allocation(top(priority, count).view(scores.shape), torch.full(priority.shape[:-1], count))


class Pyramid(Allocator):
    """https://arxiv.org/abs/2406.02069. Early layers keep more."""

    cuts_in_chunks = True
    window_size: Positive = 64
    beta: float = Field(20, ge=1)

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        counts = torch.tensor(self.counts(scores.n_tokens, scores.shape[0], budget))[:, None]
        return Allocation(scores.best(counts), counts.expand(scores.shape[:2]))

    def counts(self, n_tokens: int, n_layers: int, budget: Budget) -> list[int]:
        """For each layer, falling linearly with depth."""
        window = self.window_size
        middle = (window + budget.exact(n_tokens)) - window  # which rounds as kvpress does
        low = middle / self.beta
        high = 2 * middle - low
        if high >= n_tokens - window:
            high = n_tokens - window
            low = 2 * middle - high
        if n_layers > 1 and n_tokens >= high >= low >= window:
            step = (high - low) / (n_layers - 1)
            return [round(high - layer * step) for layer in range(n_layers)]
        budget.floors["pyramid_flat"] += 1
        return [budget.floored(round(budget.exact(n_tokens)))] * n_layers
