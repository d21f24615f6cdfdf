"""From scores to a mask that keeps the budget contract: allocate, check, apply the floors."""

from torch import Tensor

from kvexp.presses import guards
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.ranking import top
from kvexp.presses.scores import Scores


def select(scores: Scores, allocator: Allocator, budget: Budget) -> Tensor:
    """`[layer, head, token]`, with no empty layer."""
    budget.floors.update(scores.floors)
    allocation = allocator.allocate(scores, budget)
    keep, numbers = allocation.keep, scores.numbers
    quota = None if allocation.quota is None else allocation.quota.to(keep.device)
    if scores.valid is not None:
        keep = keep & scores.valid
        if quota is not None:
            quota = quota.minimum(scores.valid.sum(tuple(range(quota.ndim, 3))))
    guards.check_count(keep, quota, scores.shape, numbers)
    protected = scores.protected if allocation.protected is None else allocation.protected
    guards.check_protected(keep, protected, quota, numbers)
    if scores.demotion and allocator.fixed_count:
        undemoted = allocator.allocate(scores.undemoted(), Budget(budget.ratio)).keep
        guards.check_demotion(keep, undemoted if scores.valid is None else undemoted & scores.valid, numbers)
    return _with_floors(keep, scores, allocation.at_least, budget)


def _with_floors(keep: Tensor, scores: Scores, at_least: int, budget: Budget) -> Tensor:
    """Floors add pairs, at no cost to any other layer."""
    short = keep.sum(2) < at_least
    if n_short := int(short.any(1).sum()):
        budget.floors["layer_minimum"] += n_short
        keep = keep | (scores.best(at_least) & short[..., None])
    empty = ~keep.flatten(1).any(1)
    if n_empty := int(empty.sum()):
        budget.floors["empty_layer"] += n_empty
        keep = keep | (top(scores.priority.flatten(1), 1) & empty[:, None]).view(scores.shape)
    return keep
