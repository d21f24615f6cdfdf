"""From scores to a mask that keeps the budget contract: allocate, check, apply the floors."""

from dataclasses import replace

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
    if scores.factors is not None and allocator.fixed_count:
        unadjusted = allocator.allocate(replace(scores, factors=None), Budget(budget.ratio)).keep
        guards.check_demotion(keep, unadjusted if scores.valid is None else unadjusted & scores.valid, numbers)
    if quota is not None:
        is_final = scores.valid is None if scores.progress is None else scores.progress.n_read == scores.n_tokens
        if allocator.uses_ratio and allocation.slack is not None and is_final:
            guards.check_ratio(keep.sum(2), scores.n_tokens, budget, allocation.slack, numbers)
        if not scores.scorer.core.by_position:
            _count_unscored(keep, (scores.protected > 0) | (protected > 0), quota.ndim, scores, budget)
    return _with_floors(keep, scores, allocation.at_least, budget)


def _count_unscored(keep: Tensor, protected: Tensor, level: int, scores: Scores, budget: Budget) -> None:
    """Layers in which protected tokens have taken the whole of a budget, so that no score has mattered."""
    evicted = ~keep if scores.valid is None else ~keep & scores.valid
    kept, scored, lost = (guards.grouped(x.sum(2), level) > 0 for x in (keep, keep & ~protected, evicted))
    filled = kept & lost & ~scored
    if n_layers := int((filled.any(1) if level == 2 else filled.expand(len(keep))).sum()):
        budget.floors["protected_only"] += n_layers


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
