"""What a policy kept of one context, and the one place that counts its bytes."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.models.model import Model
from kvexp.presses.compression import Compression


@dataclass(frozen=True, eq=False, kw_only=True)
class Footprint:
    """On the CPU, and with no hold on the cache."""

    model: Model
    keep: Tensor  # [layer, head, context token]
    counts: Tensor  # [layer, head], with pairs that are not the context's
    pair_bytes: Tensor  # [layer], of one kept pair
    n_seen: int  # tokens that an uncompressed cache would hold
    floors: Counter[str]
    demoted: Tensor | None
    pair_share: float  # of each pair's channels
    prefill_pairs: int | None  # the most that a chunked prefill held

    @staticmethod
    def of(model: Model, compression: Compression) -> "Footprint":
        return Footprint(
            model=model,
            keep=compression.keep.cpu(),
            counts=compression.counts.cpu(),
            pair_bytes=_pair_bytes(model, compression.cache, compression.pair_share),
            n_seen=compression.keep.shape[2],
            floors=compression.floors,
            demoted=None if compression.demoted is None else compression.demoted.cpu(),
            pair_share=compression.pair_share,
            prefill_pairs=compression.peak_pairs,
        )

    @property
    def achieved_ratio(self) -> float:
        possible = self.counts.numel() * self.n_seen
        return 1 - int(self.counts.sum()) * self.pair_share / possible if possible else 0.0

    @cached_property
    def share(self) -> Tensor:
        """`[layer, token]`: the share of heads that keep it."""
        return self.keep.sum(1, dtype=torch.float32) / self.keep.shape[1]

    @cached_property
    def nbytes(self) -> int:
        return self._bytes(self.counts.sum(1), self.n_seen)

    @property
    def full_bytes(self) -> int:
        """Of an uncompressed 16-bit cache of the same tokens."""
        return self.model.architecture.cache_bytes(self.n_seen, 2)

    def peak_bytes(self, n_fed: int, peak_pairs: int | None) -> int:
        """The most that was held from the prefill until `n_fed` more tokens. An evictor counts `peak_pairs`."""
        pairs = (self.counts + n_fed).sum(1)
        if peak_pairs is not None:
            pairs = torch.full(pairs.shape, peak_pairs / len(pairs), dtype=torch.float64)
        architecture, itemsize = self.model.architecture, self.model.dtype.itemsize
        prefill = architecture.cache_bytes(self.n_seen, itemsize)
        if self.prefill_pairs is not None:
            prefill -= (self.counts.numel() * self.n_seen - self.prefill_pairs) * 2 * architecture.head_dim * itemsize
        return max(prefill, self._bytes(pairs, self.n_seen + n_fed))

    def after(self, kept: list[Tensor], n_fed: int, floors: Counter[str]) -> "Footprint":
        """When eviction has gone on for `n_fed` more tokens. `kept[layer]` is `[head, slot]` origins, or -1."""
        keep = torch.zeros_like(self.keep)
        for layer, origins in enumerate(kept):
            heads, slots = ((origins >= 0) & (origins < keep.shape[2])).nonzero().T
            keep[layer, heads, origins[heads, slots]] = True
        counts = torch.stack([(origins >= 0).sum(1) for origins in kept])
        return replace(self, keep=keep, counts=counts, n_seen=self.n_seen + n_fed, floors=self.floors + floors)

    def _bytes(self, pairs: Tensor, n_tokens: int) -> int:
        """With `pairs[layer]` in the compressible layers, and the others whole."""
        architecture, itemsize = self.model.architecture, self.model.dtype.itemsize
        others = [number for number in range(len(architecture.layers)) if number not in architecture.compressible]
        return round(float((pairs * self.pair_bytes).sum())) + architecture.cache_bytes(n_tokens, itemsize, others)


def _pair_bytes(model: Model, cache: Cache, share: float) -> Tensor:
    layers = (cache.layers[number] for number in model.architecture.compressible)
    sizes = [
        share * sum(x.shape[2] * x.itemsize for x in (pairs.keys, pairs.values))
        + (0 if pairs.bias is None else pairs.bias.itemsize)
        for pairs in layers
    ]
    return torch.tensor(sizes, dtype=torch.float64)
