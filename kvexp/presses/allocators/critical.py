"""CriticalKV: part of the budget goes by score, the rest by score times the value's effect on the output.

https://arxiv.org/abs/2502.03805
"""

import torch
from pydantic import Field
from torch import Tensor

from kvexp.presses.adjusters.base import scaled
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.allocators.ranked import AdaKV
from kvexp.presses.budget import Budget, Ratio
from kvexp.presses.component import Share
from kvexp.presses.ranking import FIRST, priorities, top
from kvexp.presses.scores import Scores


class CriticalKV(Allocator):
    epsilon: float = Field(1e-4, ge=0)
    first_stage_ratio: Share = 0.5

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_tokens = scores.shape[2]
        count = budget.kept(n_tokens)
        keep = self._two_stages(scores, min(count, self._first_stage(budget.exact(n_tokens), budget)), count)
        return Allocation(keep, torch.full(scores.shape[:2], count))

    def _first_stage(self, kept: Ratio, budget: Budget) -> int:
        """What the base score chooses."""
        return budget.part(kept, self.first_stage_ratio, "first_stage")

    def _two_stages(self, scores: Scores, first: int | Tensor, total: int | Tensor) -> Tensor:
        context = scores.prefilled.context
        effect = context.once(
            CriticalKV, lambda: context.stack([layer.output_norms(1).mean(1) for layer in context.layers])
        )
        second = priorities(scaled(scores.values + self.epsilon, effect), scores.protected)
        return top(second.masked_fill(scores.best(first), FIRST), total)


class CriticalAdaKV(CriticalKV, AdaKV):
    """AdaKV sets each head's count, from the base scores."""

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        shared, safe = self._share(scores, budget)
        counts = shared.keep.sum(2)
        first = [max(safe, self._first_stage(count, budget)) for count in counts.flatten().tolist()]
        return Allocation(self._two_stages(scores, torch.tensor(first).view_as(counts), counts), shared.quota)
