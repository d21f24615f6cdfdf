"""A compressed cache: a press's mask on the context's pairs, then its transforms, with the result checked."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvexp.engine.cache import Cache, Pairs
from kvexp.presses import guards
from kvexp.presses.budget import Budget
from kvexp.presses.component import is_built_in
from kvexp.presses.scoring import Prefilled, blaming
from kvexp.presses.transforms.base import Transform


@dataclass(frozen=True, eq=False, kw_only=True)
class Compression:
    cache: Cache
    keep: Tensor  # [layer, head, context token], after the transforms
    counts: Tensor  # [layer, head], with any pairs that a transform appended
    floors: Counter[str]
    scores: Tensor | None = None  # [layer, head, context token], adjusted; None where nothing was scored
    demoted: Tensor | None = None  # [context token]
    pair_share: float = 1.0  # of each pair's channels
    peak_pairs: int | None = None  # the most that all heads held together, where that was not the whole context


def transformed(before: Compression, transform: Transform, prefilled: Prefilled, budget: Budget) -> Compression:
    context, cache = prefilled.context, before.cache
    numbers = context.model.architecture.compressible
    if not is_built_in(type(transform)):  # it might write to the tensors, which other cells share
        cache = replace(cache, layers=tuple(_copy(pairs) for pairs in cache.layers))
    with blaming(transform.title):
        cache = transform.apply(cache, prefilled, budget)
        appended, share = transform.appends(prefilled), transform.pair_share(prefilled, budget)
    guards.check_cache(cache, before.cache)
    layers = [cache.layers[number] for number in numbers]
    counts = context.stack([pairs.keep.sum(1) for pairs in layers])
    if before.counts.any():
        guards.check_not_empty(counts - appended, numbers)
    guards.check_transformed(counts, before.counts + appended, numbers)
    guards.check_finite(context.stack([(pairs.unsound() & pairs.keep).any() for pairs in layers]), numbers)
    keep = context.stack([by_origin(pairs, context.n_tokens) for pairs in layers])
    return replace(before, cache=cache, keep=keep, counts=counts, pair_share=before.pair_share * share)


def by_origin(pairs: Pairs, n_tokens: int) -> Tensor:
    """`[head, token]`: which of the first tokens are kept."""
    places = torch.where(pairs.keep, pairs.origins.clamp(0, n_tokens), n_tokens)
    return pairs.keep.new_zeros(len(places), n_tokens + 1).scatter_(1, places, True)[:, :n_tokens]


def _copy(pairs: Pairs) -> Pairs:
    return replace(pairs, **{name: x.clone() for name, x in vars(pairs).items() if isinstance(x, Tensor)})
