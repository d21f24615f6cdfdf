"""KVCompose's allocator."""

import torch

from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.component import Natural
from kvexp.presses.ranking import priorities, top
from kvexp.presses.scorers.kvcompose import Aggregate, aggregate
from kvexp.presses.scores import Scores


class CompositeTokens(Allocator):
    """https://arxiv.org/abs/2509.05165

    Structured, layers compete with composite tokens (each head's j-th best), so that the heads of a layer keep
    equal counts. Unstructured, all pairs compete.
    """

    structured: bool = True
    agg_head: Aggregate = "mean"
    keep_token_lower_bound: Natural = 0

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_layers, n_heads, n_tokens = scores.shape
        bound = min(self.keep_token_lower_bound, n_tokens)
        if not self.structured:
            count = budget.kept(n_layers * n_heads * n_tokens)
            first = torch.where(scores.protected > 0, scores.protected + 1, scores.best(bound))
            keep = top(priorities(scores.values, first).flatten(), count).view(scores.shape)
            return Allocation(keep, torch.tensor(count), at_least=bound)
        composite = aggregate(scores.values.gather(2, scores.priority.argsort(descending=True)), self.agg_head, 1)
        composite[0] = composite.amax(0)  # the method gives the first layer as much as any
        # Protected tokens and the lower bound come first, and go round the layers in turn.
        ranks = torch.arange(n_tokens, device=composite.device)
        reserved = (scores.protected > 0).sum().clamp(min=bound) - ranks
        count = budget.kept(n_layers * n_tokens)
        chosen = top(priorities(composite[:, None], reserved).flatten(), count)
        keep = scores.best(chosen.view(n_layers, n_tokens).sum(1, keepdim=True))
        return Allocation(keep, torch.tensor(n_heads * count), at_least=max(1, bound))
