"""Fold each evicted value into the survivor whose key is most alike."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from kvexp.engine.cache import Cache, Pairs
from kvexp.models.linear import product
from kvexp.presses.budget import Budget
from kvexp.presses.component import Share
from kvexp.presses.scoring import Prefilled
from kvexp.presses.transforms.base import Transform

EVICTED_AT_ONCE = 1024  # keeps memory linear in the context


class Merging(Transform):
    """After https://arxiv.org/abs/2210.09461 and https://arxiv.org/abs/2406.13035."""

    reads_evicted = follows_eviction = True
    similarity_threshold: Share = 0.0
    merge_fraction: float = Field(1.0, gt=0, le=1)

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        numbers = prefilled.context.model.architecture.compressible
        return cache.replacing({number: self._merge(cache.layers[number]) for number in numbers})

    def _merge(self, pairs: Pairs) -> Pairs:
        kept, evicted = pairs.compacted(), pairs.masked(~pairs.keep).compacted()
        if not evicted.keep.shape[1]:
            return kept
        similarity, target = _nearest(evicted, kept)
        qualifies = evicted.keep & kept.keep.any(1, keepdim=True) & (similarity >= self.similarity_threshold)
        if self.merge_fraction < 1:
            # Those under the threshold count as lowest; a finite stand-in keeps the interpolation a number.
            ranked = torch.where(qualifies, similarity, torch.where(evicted.keep, -1e30, torch.nan))
            qualifies &= similarity >= ranked.nanquantile(1 - self.merge_fraction, dim=1, keepdim=True)
        sources, targets = evicted.values.float(), kept.values.float()
        size, target_size = sources.norm(dim=-1), targets.norm(dim=-1).gather(1, target)
        weight = torch.where(qualifies, similarity.clamp(min=0) * size / (size + target_size + 1e-6), 0)[..., None]
        # Unlike scatter_add, this adds in the same order on every run, on CUDA too.
        where = torch.arange(len(target), device=target.device)[:, None], target
        sums = targets.index_put(where, weight * sources, accumulate=True)
        totals = torch.ones_like(targets[..., :1]).index_put(where, weight, accumulate=True)
        return replace(kept, values=(sums / totals).to(kept.values.dtype))


def _nearest(evicted: Pairs, kept: Pairs) -> tuple[Tensor, Tensor]:
    """`[head, evicted slot]`: the highest cosine to a kept key, and that key's slot."""
    sources, targets = (normalize(pairs.keys.float(), dim=-1, eps=1e-6) for pairs in (evicted, kept))
    absent = torch.where(kept.keep, 0.0, -4.0)[:, None]
    found = [product(some, targets).add_(absent).max(-1) for some in sources.split(EVICTED_AT_ONCE, 1)]
    return torch.cat([best.values for best in found], 1), torch.cat([best.indices for best in found], 1)
