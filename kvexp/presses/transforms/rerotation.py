"""Close the gaps that eviction leaves in the positions."""

from dataclasses import replace

import torch

from kvexp.engine.cache import Cache, Pairs
from kvexp.presses.budget import Budget
from kvexp.presses.scoring import Prefilled
from kvexp.presses.transforms.base import Transform


class KeyRerotation(Transform):
    """https://arxiv.org/abs/2309.17453

    Survivors move up to the question rather than the question down to them. RoPE sees only distances, so that is
    the same thing, and it stays right for sliding layers and for heads of unequal length.
    """

    follows_eviction = True
    rerotate_keys: bool = True

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        def close_up(number: int, pairs: Pairs) -> Pairs:
            slots = torch.arange(pairs.keep.shape[1], device=pairs.keep.device)
            positions = cache.position - pairs.keep.sum(1, keepdim=True) + slots
            keys = prefilled.context.model.rotation(number).shift(pairs.keys, positions - pairs.positions)
            return replace(pairs, keys=keys.to(pairs.keys.dtype), positions=positions)

        if not self.rerotate_keys:
            return cache
        numbers = prefilled.context.model.architecture.compressible
        return cache.replacing({number: close_up(number, cache.layers[number].compacted()) for number in numbers})
