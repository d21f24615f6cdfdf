"""ThinK: prune channels of the keys rather than tokens."""

from dataclasses import replace

from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.engine.layer import Layer
from kvexp.presses.budget import Budget, Ratio
from kvexp.presses.component import Positive, Share
from kvexp.presses.ranking import priorities, top
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled
from kvexp.presses.transforms.base import Transform


class QueryEnergy(Scorer):
    window_size: int

    def score(self, layer: Layer) -> Tensor:
        """`[head, channel]`"""
        return layer.queries[:, :, -self.window_size :].float().square().mean((1, 2))


class ThinK(Transform):
    """https://arxiv.org/abs/2407.21018. Pruned channels are set to zero; their memory is not freed."""

    key_channel_compression_ratio: Share | None = None  # None: the ratio
    window_size: Positive = 32

    @property
    def uses_ratio(self) -> bool:
        return self.key_channel_compression_ratio is None

    def acts_at(self, ratio: Ratio) -> bool:
        return ratio < 1 and (ratio > 0 or not self.uses_ratio)

    def probes(self) -> tuple[Scorer, ...]:
        return (QueryEnergy(window_size=self.window_size),)

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        architecture = prefilled.context.model.architecture
        count = budget.unless(self.key_channel_compression_ratio).kept_after_eviction(architecture.head_dim)
        layers = {}
        for number, energy in zip(architecture.compressible, prefilled.values(*self.probes()), strict=True):
            pairs = cache.layers[number].compacted()
            worth = (pairs.keys.float().square() * pairs.keep[..., None]).sum(1) * energy.to(pairs.keys.device)
            layers[number] = replace(pairs, keys=pairs.keys * top(priorities(worth[None])[0], count)[:, None])
        return cache.replacing(layers)

    def pair_share(self, prefilled: Prefilled, budget: Budget) -> float:
        head_dim = prefilled.context.model.architecture.head_dim
        count = Budget(budget.ratio).unless(self.key_channel_compression_ratio).kept_after_eviction(head_dim)
        return (count + head_dim) / (2 * head_dim)
